// The format trait of e4m3 weights with a float32 scale for every 128 x 128.
//
// No 16-bit type holds such a product, so a scale is split. Its power of two goes into the weights,
// and its significand meets the sums in float32.
//
// A unit is 2 x 128 x 16 bytes of codes (for each half of K and thread, a word for each step and
// eight of its k), then one `Scales`: the first rows of all its pairs share one, as do the second.
#pragma once

#include "device/gemm/layout.hpp"
#include "device/gemm/powers.cuh"
#include "device/vector.cuh"

namespace expertile::device {

template <class T>
class Fp8Unit {
 public:
  using Element = T;
  static constexpr Encoding kEncoding = Encoding::kFp8;
  static constexpr int kBytes = unit_bytes(kEncoding);
  static constexpr int kDepth = kBlockK;
  /// The matrix's largest power multiplies its codes by 128.
  static constexpr float kGain = 0x1p-7F;
  static constexpr int kScaledSteps = scale_block(kEncoding).columns / kStepK;

  Fp8Unit() = default;
  __device__ Fp8Unit(const uint8_t* unit, int thread)
      : codes_{reinterpret_cast<const Codes*>(unit)[thread],
               reinterpret_cast<const Codes*>(unit)[kWarpgroup + thread]},
        scales_(*reinterpret_cast<const Scales*>(unit + kCodeBytes)) {}

  __device__ void decode(int step, uint32_t (&fragment)[4]) const {
    const uint32_t both = powers::extract<T>(scales_.powers, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = codes_[step / 2].values[step % 2 * 2 + i / 2];
      fragment[i] = multiply_pairs<T>(extract(word, i % 2), repeat_half(both, i % 2));
    }
  }

  __device__ float2 scales(int /*step*/) const { return scales_.significands; }

  /// Writes one thread's share. `Pair` gives its two rows: see pack.cuh.
  template <class Pair>
  __device__ static void pack(uint8_t* unit, int thread, int first_k, const Pair& pair) {
    Codes codes[2]{};
    const typename Pair::SplitScale scales[2] = {pair.split_scale(0, first_k),
                                                 pair.split_scale(1, first_k)};
#pragma unroll
    for (int step = 0; step < kStepsPerBlock; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int k = first_k + step * kStepK + fragment_k(thread, i);
        const uint32_t bytes = pair.e4m3_code(i % 2, k) | pair.e4m3_code(i % 2, k + 1) << 16;
        if (scales[i % 2].is_zero || (bytes & 0x007F007F) == 0) continue;
        scales[i % 2].count();
        codes[step / 2].values[step % 2 * 2 + i / 2] |= insert(bytes, i % 2);
      }
    }
    reinterpret_cast<Codes*>(unit)[thread] = codes[0];
    reinterpret_cast<Codes*>(unit)[kWarpgroup + thread] = codes[1];
    if (thread != 0) return;
    *reinterpret_cast<Scales*>(unit + kCodeBytes) = {
        {scales[0].significand, scales[1].significand},
        powers::place(scales[0].octaves_below_largest, 0, 0) |
            powers::place(scales[1].octaves_below_largest, 0, 1)};
  }

 private:
  using Codes = Vector<uint32_t, 4>;
  struct alignas(16) Scales {
    float2 significands;
    uint32_t powers;
  };
  static constexpr int kCodeBytes = 2 * kWarpgroup * sizeof(Codes);
  static_assert(kCodeBytes + sizeof(Scales) == kBytes);

  /// The first row's codes lie in a word as the bf16 numbers code * 2^-120, and the second row's
  /// in the gaps. For fp16 they become code * 2^-8.
  __device__ static uint32_t extract(uint32_t word, int half) {
    constexpr uint32_t kSigns = 0x80008000;
    if constexpr (kIsSame<T, BFloat16>) {
      if (half == 0) return word & (kSigns | 0x07F007F0);
      return and_or(word << 4, kSigns | 0x00F000F0, (word >> 4) & 0x07000700);
    } else {
      if (half == 0) return and_or(word, kSigns, (word << 3) & 0x3F803F80);
      return and_or(word << 4, kSigns, and_or(word << 7, 0x07800780, (word >> 1) & 0x38003800));
    }
  }

  /// `bytes` has a code at the bottom of each half.
  __device__ static uint32_t insert(uint32_t bytes, int half) {
    const uint32_t signs = bytes & 0x00800080;
    if (half == 0) return signs << 8 | (bytes & 0x007F007F) << 4;
    return signs << 4 | (bytes & 0x00700070) << 8 | (bytes & 0x000F000F);
  }

  Codes codes_[2];
  Scales scales_;
};

}  // namespace expertile::device
