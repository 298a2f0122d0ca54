// Scales that no 16-bit weight can hold exactly, and that so meet the sums in float32.
//
// A row's sums are kept in units of its present scale, and converted to the next one's as K moves
// on. That needs no second set of sums. A packed scale is never zero.
#pragma once

#include "device/gemm/layout.hpp"
#include "device/ptx/math.cuh"

namespace expertile::device {

/// Such a format's `scales(step)` gives those of a thread's two rows, which hold for
/// `kScaledSteps`.
template <class Unit>
concept ScalesSums = requires { Unit::kScaledSteps; };

/// The steps of a K block that one scale holds for.
template <class Unit>
inline constexpr int kStepsUnderOneScale = kStepsPerBlock;
template <ScalesSums Unit>
inline constexpr int kStepsUnderOneScale<Unit> =
    Unit::kScaledSteps < kStepsPerBlock ? Unit::kScaledSteps : kStepsPerBlock;

/// For the `kUnits` units of a thread, and one tile of up to `kWidth` tokens. With any other
/// format, it does nothing.
template <class Unit, int kUnits, int kWidth>
class RunningScales {
 public:
  /// Whether the scales may change at this step of a stage.
  __device__ static constexpr bool change_at(int step) {
    if constexpr (ScalesSums<Unit>) {
      return step % Unit::kScaledSteps == 0;
    } else {
      return false;
    }
  }

  __device__ RunningScales() {
#pragma unroll
    for (float2& scales : present_) scales = {1, 1};
  }

  /// Takes the scales of a step of `packed`. It leaves the sums alone, so products may be in
  /// flight.
  __device__ __forceinline__ void move_to(const Unit (&packed)[kUnits], int step) {
    if constexpr (ScalesSums<Unit>) {
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
        const float2 next = packed[u].scales(step);
        factors_[u] = {ratio(present_[u].x, next.x), ratio(present_[u].y, next.y)};
        present_[u] = next;
      }
    }
  }

  /// Follows `move_to`, for each unit.
  template <int kCount>
  __device__ __forceinline__ void convert(float (&sums)[kUnits][kCount], int unit) const {
    if constexpr (ScalesSums<Unit>) multiply(sums[unit], factors_[unit]);
  }

  template <int kCount>
  __device__ __forceinline__ void finish(float (&sums)[kUnits][kCount]) const {
    if constexpr (ScalesSums<Unit>) {
#pragma unroll
      for (int u = 0; u < kUnits; ++u) multiply(sums[u], present_[u]);
    }
  }

 private:
  /// A stage that is shorter than a scale meets it twice, which must not show in the bits.
  __device__ static float ratio(float from, float to) {
    return Unit::kScaledSteps > kStepsPerBlock && from == to ? 1 : from * quick_reciprocal(to);
  }

  template <int kCount>
  __device__ __forceinline__ static void multiply(float (&sums)[kCount], float2 factors) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[i] *= i % 4 < 2 ? factors.x : factors.y;
  }

  float2 present_[kUnits];
  float2 factors_[kUnits];
};

}  // namespace expertile::device
