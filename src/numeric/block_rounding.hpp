// Rounding weights to the formats in which a block's scale depends on nothing but the block. Each
// follows the compressed-tensors package, step by step. T is the type of the weights.
//
// A NaN or an infinity makes the scale of its block NaN.
#pragma once

#include "numeric/encoding.hpp"
#include "numeric/nvfp4_rounding.hpp"

namespace expertile {

inline constexpr int kRoundedColumns = 32;

template <class Scale>
struct RoundedBlock {
  uint32_t codes[kRoundedColumns / 8];  ///< The first in the lowest nibble.
  Scale scale;
};

/// `code_of` takes a weight in units of `step`.
template <class T, class Scale, class CodeOf>
EXPERTILE_SHARED RoundedBlock<Scale> round_block(const float* weights, Scale scale, float step,
                                                 CodeOf code_of) {
  uint32_t codes[kRoundedColumns];
#ifdef _OPENMP
#pragma omp simd
#endif
  for (int i = 0; i < kRoundedColumns; ++i) codes[i] = code_of(round_to<T>(weights[i] / step));
  RoundedBlock<Scale> block{{}, scale};
  for (int i = 0; i < kRoundedColumns; ++i) block.codes[i / 8] |= codes[i] << (i % 8 * 4);
  return block;
}

/// The scale is a quarter of the power of two under the block's largest weight, or of the one above
/// it from a significand of 1.75 up.
template <class T>
struct RoundToMxfp4 {
  EXPERTILE_SHARED RoundedBlock<uint8_t> operator()(const float* weights) const {
    const nvfp4::Magnitude largest = nvfp4::largest_magnitude(weights, kRoundedColumns);
    if (largest >= nvfp4::kInfinity) return {{}, kE8m0Nan};
    const uint8_t scale = scale_for(largest);
    return round_block<T>(weights, scale, e8m0_value(scale), [](float steps) {
      return nvfp4::round_to_minifloat<1, 0>(steps, nvfp4::kMaxCode) | (steps < 0 ? 8 : 0);
    });
  }

 private:
  /// Under a higher one, the larger codes would be past the end of float32.
  static constexpr int kLargestScale = 252;

  EXPERTILE_SHARED static uint8_t scale_for(nvfp4::Magnitude largest) {
    if (kIsSame<T, Float16> && largest < nvfp4::magnitude_of(0x1p-14F)) {
      // The package rounds the bits of a subnormal as it would any others, and takes 1 for zero.
      return largest < nvfp4::magnitude_of(0x1.8p-15F) ? kE8m0One : kE8m0One - 16;
    }
    const int scale = static_cast<int>((largest + (1 << 21)) >> 23) - 2;
    return scale < 0 ? 0 : (scale < kLargestScale ? scale : kLargestScale);
  }
};

/// The scale is bfloat16(largest / 7.5), or 2^-7 if that is zero.
template <class T>
struct RoundToInt4 {
  EXPERTILE_SHARED RoundedBlock<BFloat16> operator()(const float* weights) const {
    const nvfp4::Magnitude largest = nvfp4::largest_magnitude(weights, kRoundedColumns);
    if (largest >= nvfp4::kInfinity) return {{}, {0x7FC0}};
    const float rounded = round_to<BFloat16>(bit_cast<float>(largest) / 7.5F);
    const float step = rounded == 0 ? 0x1p-7F : rounded;
    return round_block<T>(weights, from_float<BFloat16>(step), step, [](float steps) {
      // The last place of this number is 1, so the addition does the rounding.
      constexpr float kAnchor = 0x1.8p23F;
      const int whole = bit_cast<int>(steps + kAnchor) - bit_cast<int>(kAnchor) + kInt4Zero;
      return static_cast<uint32_t>(whole < 0 ? 0 : (whole < 15 ? whole : 15));
    });
  }
};

/// The scale is the block's largest weight over 448, or 2^-23 if that is zero.
class RoundToFp8 {
 public:
  EXPERTILE_SHARED explicit RoundToFp8(nvfp4::Magnitude largest)
      : scale_(bit_cast<float>(largest < nvfp4::kInfinity ? largest : 0x7FC00000) /
               nvfp4::kMaxScale) {
    if (scale_ == 0) scale_ = 0x1p-23F;
  }

  EXPERTILE_SHARED float scale() const { return scale_; }

  EXPERTILE_SHARED uint8_t operator()(float weight) const {
    const float steps = weight / scale_;
    return nvfp4::round_to_minifloat<3, -6>(steps, nvfp4::kMaxScale) | (steps < 0 ? 0x80 : 0);
  }

 private:
  float scale_;
};

}  // namespace expertile
