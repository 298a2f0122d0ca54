// One trait for each encoding: how a block of layout.hpp becomes vectors. Each has
//
//   layout()                  of a panel
//   column<k>(block, strip)   column k of a strip, as float32
//   pair<k>(block, strip)     if kHasPairs: columns k and k + 1, as bfloat16
//   scales(group, strip)      if kHasScales: what the group's products must be multiplied by
#if defined(EXPERTILE_CPU_FORMATS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTILE_CPU_FORMATS_INL
#undef EXPERTILE_CPU_FORMATS_INL
#else
#define EXPERTILE_CPU_FORMATS_INL
#endif

#include <array>
#include <cstring>

#include "cpu/simd/instructions-inl.hpp"
#include "numeric/nvfp4.hpp"

HWY_BEFORE_NAMESPACE();
namespace expertile::cpu::HWY_NAMESPACE {

/// What the codes of four bits stand for, as whole numbers: e2m1 is doubled.
struct alignas(64) CodeTable {
  std::array<float, 16> floats;
  std::array<std::uint16_t, 32> halves;  ///< As bfloat16, twice over.
  std::array<std::int8_t, 16> bytes;

  template <int kColumn>
  HWY_INLINE Floats column(const std::byte* block, int strip) const {
    constexpr int kNibble = nibble_of_column(kColumn % 8);
    const Words word = load_units<std::uint32_t>(block, kColumn / 8 * kPanelStrips + strip);
#if EXPERTILE_AVX512
    return look_up_floats(floats.data(), hn::ShiftRight<4 * kNibble>(word));
#elif HWY_TARGET == HWY_SCALAR
    return hn::Set(kFloats, floats[hn::GetLane(word) >> (4 * kNibble) & 15]);
#else
    // Four columns share this shuffle, and the compiler does it once.
    const hn::Repartition<std::int8_t, decltype(kFloats)> narrow;
    const hn::RebindToSigned<decltype(kFloats)> integers;
    const Words codes = hn::And(hn::ShiftRight<kNibble % 2 * 4>(word), hn::Set(kWords, 0x0F0F0F0F));
    const auto four =
        hn::TableLookupBytes(hn::LoadDup128(narrow, bytes.data()), hn::BitCast(narrow, codes));
    const auto on_top = hn::ShiftLeft<24 - kNibble / 2 * 8>(hn::BitCast(integers, four));
    return hn::ConvertTo(kFloats, hn::ShiftRight<24>(on_top));
#endif
  }

#if EXPERTILE_AVX512
  template <int kColumn>
  HWY_INLINE Words pair(const std::byte* block, int strip) const {
    const Words word = load_units<std::uint32_t>(block, kColumn / 8 * kPanelStrips + strip);
    return look_up_halves(halves.data(), hn::ShiftRight<4 * nibble_of_column(kColumn % 8)>(word));
  }
#endif
};

constexpr CodeTable code_table(Encoding encoding) {
  CodeTable table{};
  for (int code = 0; code < 16; ++code) {
    const float value = (is_fp4(encoding) ? 2.0F : 1.0F) * nibble_value(encoding, code);
    table.floats[code] = value;
    table.halves[code] = table.halves[code + 16] = bit_cast<std::uint32_t>(value) >> 16;
    table.bytes[code] = static_cast<std::int8_t>(value);
  }
  return table;
}
inline constexpr CodeTable kE2m1Table = code_table(Encoding::kNvfp4);
inline constexpr CodeTable kInt4Table = code_table(Encoding::kInt4);

template <Encoding kEncoding>
struct BlocksOf {
  static constexpr bool kHasScales = is_quantized(kEncoding);
  static constexpr PanelLayout kLayout{kEncoding, kPanelStrips * kLanes};
  static constexpr int kBlockBytes = kLayout.block_bytes();

  static constexpr PanelLayout layout() { return kLayout; }
};

struct Nvfp4Format : BlocksOf<Encoding::kNvfp4>, CodeTable {
  static constexpr bool kHasPairs = true;

  constexpr Nvfp4Format() : CodeTable(kE2m1Table) {}

  static HWY_INLINE Floats scales(const std::byte* group, int strip) {
    const Words stored = hn::PromoteTo(kWords, load_units<std::uint8_t>(group, strip));
    return hn::BitCast(kFloats,
                       hn::Add(hn::ShiftLeft<kScaleShift>(stored), hn::Set(kWords, kScaleBias)));
  }
};

/// MXFP4, and INT4 with each type of scale. They share one main loop, for the library's size.
class GroupedFormat : public BlocksOf<Encoding::kMxfp4>, public CodeTable {
 public:
  static constexpr bool kHasPairs = true;

  explicit GroupedFormat(ops::Packing packing)
      : CodeTable(is_fp4(packing.encoding) ? kE2m1Table : kInt4Table), packing_(packing) {}

  PanelLayout layout() const { return {packing_, kPanelStrips * kLanes}; }

  HWY_INLINE Floats scales(const std::byte* group, int strip) const {
    if (packing_.encoding == Encoding::kMxfp4) {
      // Halved, as the codes are doubled. The lowest two are then subnormal.
      const Words stored = hn::PromoteTo(kWords, load_units<std::uint8_t>(group, strip));
      const Words normal = hn::ShiftLeft<23>(hn::Sub(stored, hn::Set(kWords, 1)));
      const Words subnormal = hn::ShiftLeft<21>(hn::Add(stored, hn::Set(kWords, 1)));
      const auto is_subnormal = hn::Eq(hn::ShiftRight<1>(stored), hn::Zero(kWords));
      return hn::BitCast(kFloats, hn::IfThenElse(is_subnormal, subnormal, normal));
    }
    if (packing_.encoding == Encoding::kInt4Float16) return load_float16(group, strip);
    if (packing_.encoding == Encoding::kInt4Float32) return load_units<float>(group, strip);
    const Words stored = hn::PromoteTo(kWords, load_units<std::uint16_t>(group, strip));
    return hn::BitCast(kFloats, hn::ShiftLeft<16>(stored));
  }

 private:
  ops::Packing packing_;
};

struct Fp8Format : BlocksOf<Encoding::kFp8> {
  static constexpr bool kHasPairs = false;

  /// With its other bits one place further from its sign, a code is the float16 code / kFp8Gain.
  template <int kColumn>
  static HWY_INLINE Floats column(const std::byte* block, int strip) {
    const hn::Rebind<std::int16_t, decltype(kFloats)> narrow;
    const auto both = load_units<std::int16_t>(block, kColumn / 2 * kPanelStrips + strip);
    const auto on_top = kColumn % 2 == 0 ? hn::ShiftLeft<8>(both) : both;
    const auto bits = hn::And(hn::ShiftRight<1>(on_top), hn::Set(narrow, ~0x407F));
    return hn::PromoteTo(kFloats,
                         hn::BitCast(hn::Rebind<hwy::float16_t, decltype(kFloats)>(), bits));
  }

  static HWY_INLINE Floats scales(const std::byte* group, int strip) {
    float scale = 0;
    std::memcpy(&scale, group + strip * sizeof(scale), sizeof(scale));
    return hn::Set(kFloats, scale);
  }
};

struct BFloat16Format : BlocksOf<Encoding::kBFloat16> {
  static constexpr bool kHasPairs = true;

  template <int kColumn>
  static HWY_INLINE Floats column(const std::byte* block, int strip) {
    const Words both = pair<kColumn>(block, strip);
    return hn::BitCast(kFloats, kColumn % 2 == 0 ? hn::ShiftLeft<16>(both)
                                                 : hn::And(both, hn::Set(kWords, 0xFFFF0000)));
  }

  template <int kColumn>
  static HWY_INLINE Words pair(const std::byte* block, int strip) {
    return load_units<std::uint32_t>(block, kColumn / 2 * kPanelStrips + strip);
  }
};

struct Float16Format : BlocksOf<Encoding::kFloat16> {
  static constexpr bool kHasPairs = false;

  template <int kColumn>
  static HWY_INLINE Floats column(const std::byte* block, int strip) {
    return load_float16(block, kColumn * kPanelStrips + strip);
  }
};

struct Float32Format : BlocksOf<Encoding::kFloat32> {
  static constexpr bool kHasPairs = false;

  template <int kColumn>
  static HWY_INLINE Floats column(const std::byte* block, int strip) {
    return load_units<float>(block, kColumn * kPanelStrips + strip);
  }
};

/// Calls `visit(block, group)` with each of the first `blocks` blocks of a panel, and its scales.
template <class Format, class Visit>
HWY_INLINE void for_each_block(const Format& format, const std::byte* panel, std::int64_t blocks,
                               Visit visit) {
  const std::byte* group = panel;
  const int within_group = format.layout().group_blocks() - 1;
  for (std::int64_t block = 0; block < blocks; ++block, panel += Format::kBlockBytes) {
    if ((block & within_group) == 0) {
      group = panel;
      panel += format.layout().scale_bytes();
    }
    visit(panel, group);
  }
}

/// Calls `body` with the trait of `packing`.
template <class Body>
auto with_format(ops::Packing packing, Body body) {
  switch (packing.encoding) {
    case ops::Encoding::kNvfp4:
      return body(Nvfp4Format{});
    case ops::Encoding::kMxfp4:
    case ops::Encoding::kInt4:
    case ops::Encoding::kInt4Float16:
    case ops::Encoding::kInt4Float32:
      return body(GroupedFormat(packing));
    case ops::Encoding::kFp8:
      return body(Fp8Format{});
    case ops::Encoding::kBFloat16:
      return body(BFloat16Format{});
    case ops::Encoding::kFloat16:
      return body(Float16Format{});
    case ops::Encoding::kFloat32:
      break;
  }
  return body(Float32Format{});
}

}  // namespace expertile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
