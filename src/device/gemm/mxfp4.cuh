// The MXFP4 format trait. A code times a power of two is exact wherever it is in range.
//
// A unit is 128 x 16 bytes of codes (a word for each thread and step), then 32 x 4 bytes of powers
// (for each quad, two rows by two scale blocks).
#pragma once

#include "device/gemm/e2m1.cuh"
#include "device/gemm/layout.hpp"
#include "device/gemm/powers.cuh"
#include "device/vector.cuh"

namespace expertile::device {

template <class T>
class Mxfp4Unit {
 public:
  using Element = T;
  static constexpr Encoding kEncoding = Encoding::kMxfp4;
  static constexpr int kBytes = unit_bytes(kEncoding);
  static constexpr int kDepth = kBlockK;
  /// The matrix's largest power doubles its codes.
  static constexpr float kGain = 0.5F;

  Mxfp4Unit() = default;
  __device__ Mxfp4Unit(const uint8_t* unit, int thread)
      : codes_(reinterpret_cast<const Codes*>(unit)[thread]),
        powers_(reinterpret_cast<const uint32_t*>(unit + kCodeBytes)[thread / 4]) {}

  __device__ void decode(int step, uint32_t (&fragment)[4]) const {
    const uint32_t scales = powers::extract<T>(powers_, step / 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment[i] =
          multiply_pairs<T>(e2m1::extract<T>(codes_.values[step], i), repeat_half(scales, i % 2));
    }
  }

  /// Writes one thread's share. `Pair` gives its two rows: see pack.cuh.
  template <class Pair>
  __device__ static void pack(uint8_t* unit, int thread, int first_k, const Pair& pair) {
    Codes codes{};
    uint32_t packed_powers = 0;
#pragma unroll
    for (int step = 0; step < kStepsPerBlock; ++step) {
      const int k = first_k + step * kStepK;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto scale = pair.split_scale(half, k);
        packed_powers |= powers::place(scale.octaves_below_largest, step / 2, half);
#pragma unroll
        for (int i = half; i < 4; i += 2) {
          const uint32_t byte = pair.code_byte(half, k + fragment_k(thread, i));
          if ((byte & 0x77) != 0) scale.count();
          codes.values[step] |= e2m1::insert(byte, i);
        }
      }
    }
    reinterpret_cast<Codes*>(unit)[thread] = codes;
    if (thread % 4 == 0) reinterpret_cast<uint32_t*>(unit + kCodeBytes)[thread / 4] = packed_powers;
  }

 private:
  using Codes = Vector<uint32_t, kStepsPerBlock>;
  static constexpr int kCodeBytes = kWarpgroup * sizeof(Codes);

  Codes codes_;
  uint32_t powers_;
};

}  // namespace expertile::device
