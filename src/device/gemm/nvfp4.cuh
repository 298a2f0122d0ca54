// The NVFP4 format trait: how a unit is packed, and how it becomes wgmma fragments, exactly.
//
// A unit is 128 x 16 bytes of codes (a word for each thread and step), then 32 x 8 bytes of scales
// (for each quad, two rows by four steps).
//
// One multiplication of a bf16 code of e2m1.cuh by scale * 2^119 gives the weight * 2^-7, which has
// at most six significant bits and so is exact. fp16 gets the same product from scale * 2^7.
#pragma once

#include "device/gemm/e2m1.cuh"
#include "device/gemm/layout.hpp"

namespace expertile::device {

template <class T>
class Nvfp4Unit {
 public:
  using Element = T;
  static constexpr Encoding kEncoding = Encoding::kNvfp4;
  static constexpr int kBytes = kNvfp4UnitBytes;
  static constexpr int kDepth = kBlockK;  ///< The k in a K block.
  /// What the sums must be multiplied by.
  static constexpr float kGain = kNvfp4Gain;

  Nvfp4Unit() = default;
  __device__ Nvfp4Unit(const uint8_t* unit, int thread)
      : codes_(reinterpret_cast<const Codes*>(unit)[thread]),
        scales_(reinterpret_cast<const Scales*>(unit + kCodeBytes)[thread / 4]) {}

  __device__ void decode(int step, uint32_t (&fragment)[4]) const {
    const uint32_t scales = widen_scales(scales_.words[step / 2], step % 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes = e2m1::extract<T>(codes_.words[step], i);
      fragment[i] = multiply_pairs<T>(codes, repeat_half(scales, i % 2));
    }
  }

  /// Writes one thread's share. `Pair` gives its two rows: see pack.cuh.
  template <class Pair>
  __device__ static void pack(uint8_t* unit, int thread, int first_k, const Pair& pair) {
    Codes codes{};
    Scales scales{};
#pragma unroll
    for (int step = 0; step < kStepsPerBlock; ++step) {
      const int k = first_k + step * kStepK;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint8_t scale = pair.scale(half, k);
        // Packed scales are positive: a sign moves into the codes, and a zero clears them.
        if ((scale & 0x7F) == 0) continue;
        const uint32_t flip = (scale & 0x80) != 0 ? 0x88 : 0;
        scales.words[step / 2] |= place_scale(scale, step % 2, half);
#pragma unroll
        for (int i = half; i < 4; i += 2) {
          const uint32_t byte = pair.code_byte(half, k + fragment_k(thread, i)) ^ flip;
          codes.words[step] |= e2m1::insert(byte, i);
        }
      }
    }
    reinterpret_cast<Codes*>(unit)[thread] = codes;
    if (thread % 4 == 0) reinterpret_cast<Scales*>(unit + kCodeBytes)[thread / 4] = scales;
  }

 private:
  struct alignas(16) Codes {
    uint32_t words[4];
  };
  struct alignas(8) Scales {
    uint32_t words[2];
  };

  static constexpr int kCodeBytes = kWarpgroup * sizeof(Codes);
  static constexpr uint32_t kScaleBits = 0x0FF00FF0;

  /// A scale is kept as unsigned e5m3 with bias 22, in which no e4m3 number is subnormal.
  __device__ static uint32_t place_scale(uint8_t scale, int odd_step, int half) {
    const uint32_t e5m3 = (bit_cast<uint32_t>(nvfp4::scale_value(scale & 0x7F)) >> 20) - (105 << 3);
    return rotate_right((e5m3 & 0xFF) << (4 + 16 * half), odd_step * (32 - 8));
  }

  __device__ static uint32_t widen_scales(uint32_t word, int odd_step) {
    if constexpr (kIsSame<T, BFloat16>) {
      return and_or(odd_step ? rotate_right(word, 8) : word, kScaleBits, 0x70007000);
    } else {
      return (odd_step ? rotate_right(word, 8 - 3) : word << 3) & (kScaleBits << 3);
    }
  }

  Codes codes_;
  Scales scales_;
};

}  // namespace expertile::device
