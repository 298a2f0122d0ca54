// The one main loop: a panel of any format times a few tokens, with weights decoded in registers.
#if defined(EXPERTILE_CPU_MULTIPLY_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTILE_CPU_MULTIPLY_INL
#undef EXPERTILE_CPU_MULTIPLY_INL
#else
#define EXPERTILE_CPU_MULTIPLY_INL
#endif

#include <hwy/cache_control.h>

#include <cstring>
#include <span>
#include <utility>

#include "cpu/simd/instructions-inl.hpp"
#include "numeric/half.hpp"

HWY_BEFORE_NAMESPACE();
namespace expertile::cpu::HWY_NAMESPACE {

/// A tile's sums take two registers for each token, and decoding needs the rest.
inline constexpr int kMaxTileRows = EXPERTILE_AVX512 || HWY_ARCH_ARM_A64 ? 12 : 5;

/// Multiplies one column at a time, in float32.
struct ByColumn {
  using Operand = float;
  static constexpr int kColumns = 1;

  template <int kColumn, class Format>
  static HWY_INLINE Floats weights(const Format& format, const std::byte* block, int strip) {
    return format.template column<kColumn>(block, strip);
  }
  static HWY_INLINE Floats broadcast(const float* token) { return hn::Set(kFloats, *token); }
  static HWY_INLINE Floats add_products(Floats a, Floats b, Floats sums) {
    return hn::MulAdd(a, b, sums);
  }
};

#if EXPERTILE_AVX512
/// Multiplies two columns at a time, in bfloat16, whose products are exact in float32.
struct ByPair {
  using Operand = BFloat16;
  static constexpr int kColumns = 2;

  template <int kColumn, class Format>
  static HWY_INLINE Words weights(const Format& format, const std::byte* block, int strip) {
    return format.template pair<kColumn>(block, strip);
  }
  static HWY_INLINE Words broadcast(const BFloat16* token) {
    std::uint32_t pair = 0;
    std::memcpy(&pair, token, sizeof(pair));
    return hn::Set(kWords, pair);
  }
  static HWY_INLINE Floats add_products(Words a, Words b, Floats sums) {
    return add_pair_products(a, b, sums);
  }
};
#endif

/// The sums of kRows tokens over a panel's two strips, in registers.
template <class Format, class Arithmetic, int kRows>
class Tile {
 public:
  static void multiply(const Format& HWY_RESTRICT format, const std::byte* panel,
                       std::int64_t blocks, const void* const* rows, float* HWY_RESTRICT sums) {
    constexpr int kBlockBytes = Format::kBlockBytes;
    const int scale_bytes = format.layout().scale_bytes();
    const int within_group = format.layout().group_blocks() - 1;
    Tile tile(rows);
    std::memset(sums, 0, sizeof(tile.partial_));
    [[maybe_unused]] const std::byte* group = nullptr;
    for (std::int64_t block = 0; block < blocks; panel += kBlockBytes) {
      if ((block & within_group) == 0) group = std::exchange(panel, panel + scale_bytes);
      for (int line = 0; line < kBlockBytes + int{Format::kHasScales}; line += kCacheLine) {
        hwy::Prefetch(panel + kPrefetchDistance + line);
      }
      tile.add_block(format, panel, block++ * kBlockColumns, Steps());
      // Scaling a group's sum costs less than scaling its weights.
      if constexpr (Format::kHasScales) {
        if ((block & within_group) != 0 && block < blocks) continue;
        tile.flush(format.scales(group, 0), format.scales(group, 1), sums);
      }
    }
    if constexpr (!Format::kHasScales) tile.flush(hn::Set(kFloats, 1), hn::Set(kFloats, 1), sums);
  }

 private:
  using Operand = typename Arithmetic::Operand;
  using Steps = std::make_integer_sequence<int, kBlockColumns / Arithmetic::kColumns>;
  static constexpr int kCacheLine = 64;
  static constexpr int kPrefetchDistance = 4096;

  HWY_INLINE explicit Tile(const void* const* rows) {
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      rows_[row] = static_cast<const Operand*>(rows[row]);
      partial_[row][0] = partial_[row][1] = hn::Zero(kFloats);
    }
  }

  template <int... kStep>
  HWY_INLINE void add_block(const Format& format, const std::byte* block, std::int64_t first_column,
                            std::integer_sequence<int, kStep...> /*steps*/) {
    (add_step<kStep * Arithmetic::kColumns>(format, block, first_column), ...);
  }

  template <int kColumn>
  HWY_INLINE void add_step(const Format& format, const std::byte* block,
                           std::int64_t first_column) {
    const auto first = Arithmetic::template weights<kColumn>(format, block, 0);
    const auto second = Arithmetic::template weights<kColumn>(format, block, 1);
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      const auto token = Arithmetic::broadcast(rows_[row] + first_column + kColumn);
      partial_[row][0] = Arithmetic::add_products(first, token, partial_[row][0]);
      partial_[row][1] = Arithmetic::add_products(second, token, partial_[row][1]);
    }
  }

  HWY_INLINE void flush(Floats first_scales, Floats second_scales, float* HWY_RESTRICT sums) {
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kPanelStrips; ++i, sums += kLanes) {
      Floats& partial = partial_[i / kPanelStrips][i % kPanelStrips];
      const Floats scales = i % kPanelStrips == 0 ? first_scales : second_scales;
      hn::Store(hn::MulAdd(partial, scales, hn::Load(kFloats, sums)), kFloats, sums);
      partial = hn::Zero(kFloats);
    }
  }

  const Operand* rows_[kRows];
  Floats partial_[kRows][kPanelStrips];
};

template <class Format, class Arithmetic, int... kIndex>
constexpr auto tiles_of_each_size(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{&Tile<Format, Arithmetic, kIndex + 1>::multiply...};
}

/// Cuts `rows` into tiles of nearly equal size, since a small one spends its time decoding.
template <class Format, class Arithmetic>
void multiply_panel(const Format& format, const std::byte* panel, std::int64_t blocks,
                    std::span<const void* const> rows, float* sums) {
  static constexpr auto kTiles =
      tiles_of_each_size<Format, Arithmetic>(std::make_integer_sequence<int, kMaxTileRows>());
  for (std::size_t left = ceil_div(rows.size(), kMaxTileRows); left > 0; --left) {
    const std::size_t count = ceil_div(rows.size(), left);
    kTiles[count - 1](format, panel, blocks, rows.data(), sums);
    rows = rows.subspan(count);
    sums += count * kPanelStrips * kLanes;
  }
}

}  // namespace expertile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
