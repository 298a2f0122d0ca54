// Highway compiles this file once for each instruction set, by including it again.
#include "cpu/kernels.hpp"

#include <cstring>

#include "cpu/elements.hpp"
#include "cpu/simd/targets.hpp"
#include "tile/functions.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels.cpp"
#include <hwy/foreach_target.h>
// The headers below must follow foreach_target.h.
#include "cpu/simd/amx-inl.hpp"
#include "cpu/simd/formats-inl.hpp"
#include "cpu/simd/functions-inl.hpp"
#include "cpu/simd/multiply-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace expertile::cpu::HWY_NAMESPACE {
namespace {

template <class To, class From>
HWY_INLINE void convert_elements(To* HWY_RESTRICT to, const From* HWY_RESTRICT from,
                                 std::int64_t count) {
  if constexpr (kIsSame<To, From>) {
    std::memcpy(to, from, count * sizeof(To));
  } else {
    std::int64_t i = 0;
    if constexpr (kIsSame<To, float> && kIsSame<From, Float16>) {  // No compiler vectorises this.
      for (; i + kLanes <= count; i += kLanes) {
        hn::StoreU(load_float16(reinterpret_cast<const std::byte*>(from + i), 0), kFloats, to + i);
      }
    }
    for (; i < count; ++i) to[i] = from_float<To>(to_float(from[i]));
  }
}

template <class Format, int... kColumn>
void widen_blocks(const Format& format, const std::byte* panel, std::int64_t blocks,
                  float* HWY_RESTRICT to, std::integer_sequence<int, kColumn...> /*columns*/) {
  constexpr int kLine = kPanelStrips * kLanes;
  for_each_block(format, panel, blocks,
                 [&](const std::byte* block, [[maybe_unused]] const std::byte* group) HWY_ATTR {
                   for (int strip = 0; strip < kPanelStrips; ++strip) {
                     Floats scales = hn::Set(kFloats, 1);
                     if constexpr (Format::kHasScales) scales = format.scales(group, strip);
                     const Floats columns[] = {format.template column<kColumn>(block, strip)...};
                     (hn::Store(hn::Mul(columns[kColumn], scales), kFloats,
                                to + kColumn * kLine + strip * kLanes),
                      ...);
                   }
                   to += kBlockColumns * kLine;
                 });
}

HWY_INLINE void store_as(Floats values, float* to) { hn::StoreU(values, kFloats, to); }

/// Rounds to nearest. Highway 1.0 would truncate.
HWY_INLINE void store_as(Floats values, BFloat16* to) {
  const hn::RebindToSigned<decltype(kWords)> integers;
  const hn::Rebind<std::uint16_t, decltype(kWords)> halves;
  const Words bits = hn::BitCast(kWords, values);
  const Words odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
  const Words rounded =
      hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(values)), hn::Set(kWords, 0x7FFF),
                     hn::ShiftRight<16>(hn::Add(bits, hn::Add(odd, hn::Set(kWords, 0x7FFF)))));
  hn::StoreU(hn::DemoteTo(halves, hn::BitCast(integers, rounded)), halves, &to->bits);
}

template <class Operand>
void scatter_rows(const float* from, int count, int width, std::byte* to, std::int64_t stride) {
  const auto inside = hn::FirstN(kFloats, width);
  for (int row = 0; row < count; ++row, from += kLanes, to += stride) {
    store_as(hn::IfThenElseZero(inside, hn::Load(kFloats, from)), reinterpret_cast<Operand*>(to));
  }
}

HWY_INLINE Floats biases_of(const Finish& how, int strip) {
  return how.biases == nullptr ? hn::Zero(kFloats)
                               : hn::LoadU(kFloats, how.biases + strip * kLanes);
}

HWY_INLINE Floats weight_of(const Finish& how, std::size_t row) {
  return hn::Set(kFloats, how.weights == nullptr ? 1 : how.weights[row]);
}

class TargetKernels final : public Kernels {
 public:
  std::string_view name() const override { return hwy::TargetName(HWY_TARGET); }
  int lanes() const override { return kLanes; }

  DType operand_type([[maybe_unused]] ops::Encoding encoding, [[maybe_unused]] DType tokens,
                     [[maybe_unused]] bool many_rows) const override {
#if EXPERTILE_AVX512
    const bool has_pairs =
        with_format(encoding, [](const auto& format) { return format.kHasPairs; });
    if (tokens == DType::kBFloat16 && has_pairs &&
        (has_fast_pair_products() || (many_rows && !is_int4(encoding) && amx::available()))) {
      return tokens;
    }
#endif
    return DType::kFloat32;
  }

  void convert(void* to, DType to_type, const void* from, DType from_type,
               std::int64_t count) const override {
    with_float_type(to_type, [&]<class To>(To /*type*/) HWY_ATTR {
      with_float_type(from_type, [&]<class From>(From /*type*/) HWY_ATTR {
        convert_elements(static_cast<To*>(to), static_cast<const From*>(from), count);
      });
    });
  }

  void multiply(ops::Packing packing, const std::byte* panel, std::int64_t blocks,
                [[maybe_unused]] DType operand, std::span<const void* const> rows,
                Sums& sums) const override {
    with_format(packing, [&]<class Format>(const Format& format) {
#if EXPERTILE_AVX512
      if constexpr (Format::kHasPairs) {
        if (operand == DType::kBFloat16) {
          return (has_fast_pair_products()
                      ? multiply_panel<Format, ByPair>
                      : AmxProduct<Format>::multiply)(format, panel, blocks, rows, sums.values);
        }
      }
#endif
      multiply_panel<Format, ByColumn>(format, panel, blocks, rows, sums.values);
    });
  }

  void widen(ops::Packing packing, const std::byte* panel, std::int64_t blocks,
             float* to) const override {
    with_format(packing, [&]<class Format>(const Format& format) {
      widen_blocks(format, panel, blocks, to, std::make_integer_sequence<int, kBlockColumns>());
    });
  }

  VectorFunction find(const tile::Function& function) const override {
    if (function.parameters.back() != tile::kFloat32) return nullptr;
    for (const auto& [name, vectorised] : functions::kAll) {
      if (name == function.name) return vectorised;
    }
    return nullptr;
  }

  void finish(const float* strip, int count, const Finish& how, float* to) const override {
    const Floats scale = hn::Set(kFloats, how.scale);
    const Floats biases = biases_of(how, 0);
    for (int row = 0; row < count; ++row, strip += kPanelStrips * kLanes, to += kLanes) {
      const Floats sums = hn::Mul(hn::Load(kFloats, strip), scale);
      hn::Store(hn::MulAdd(sums, weight_of(how, row), biases), kFloats, to);
    }
  }

  void scatter(const float* from, int count, int width, std::byte* to, std::int64_t stride,
               DType operand) const override {
    (operand == DType::kBFloat16 ? scatter_rows<BFloat16> : scatter_rows<float>)(from, count, width,
                                                                                 to, stride);
  }

  void accumulate(const Sums& sums, const Finish& how, std::span<const std::int32_t> tokens,
                  float* totals) const override {
    const Floats scale = hn::Set(kFloats, how.scale);
    const Floats biases[kPanelStrips]{biases_of(how, 0), biases_of(how, 1)};
    for (std::size_t row = 0; row < tokens.size(); ++row) {
      const Floats weight = weight_of(how, row);
      for (int strip = 0; strip < kPanelStrips; ++strip) {
        float* const total = totals + (tokens[row] * kPanelStrips + strip) * kLanes;
        const Floats sum = hn::Load(kFloats, sums.values + (row * kPanelStrips + strip) * kLanes);
        hn::Store(
            hn::MulAdd(hn::MulAdd(sum, scale, biases[strip]), weight, hn::Load(kFloats, total)),
            kFloats, total);
      }
    }
  }
};

const Kernels* target_kernels() {
  static constexpr TargetKernels kKernels;
  return &kKernels;
}

}  // namespace
}  // namespace expertile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace expertile::cpu {

HWY_EXPORT(target_kernels);

const Kernels& best_kernels() { return *HWY_DYNAMIC_DISPATCH(target_kernels)(); }

}  // namespace expertile::cpu
#endif
