// The format trait of 16-bit weights: a unit is its fragments, [step][thread][4 registers].
#pragma once

#include "device/gemm/layout.hpp"
#include "device/vector.cuh"

namespace expertile::device {

template <class T>
class DenseUnit {
 public:
  using Element = T;
  static constexpr Encoding kEncoding =
      kIsSame<T, BFloat16> ? Encoding::kBFloat16 : Encoding::kFloat16;
  static constexpr int kBytes = kDenseUnitBytes;
  static constexpr int kDepth = kBlockK;
  static constexpr float kGain = 1.0F;

  DenseUnit() = default;
  __device__ DenseUnit(const uint8_t* unit, int thread)
      : fragments_(reinterpret_cast<const Fragment*>(unit) + thread) {}

  __device__ void decode(int step, uint32_t (&fragment)[4]) const {
    const Fragment stored = fragments_[step * kWarpgroup];
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = stored.values[i];
  }

  template <class Pair>
  __device__ static void pack(uint8_t* unit, int thread, int first_k, const Pair& pair) {
#pragma unroll
    for (int step = 0; step < kStepsPerBlock; ++step) {
      Fragment fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int k = first_k + step * kStepK + fragment_k(thread, i);
        fragment.values[i] = pair.dense_bits(i % 2, k) | pair.dense_bits(i % 2, k + 1) << 16;
      }
      reinterpret_cast<Fragment*>(unit)[step * kWarpgroup + thread] = fragment;
    }
  }

 private:
  using Fragment = Vector<uint32_t, 4>;

  const Fragment* fragments_;
};

}  // namespace expertile::device
