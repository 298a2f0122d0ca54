#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/store.cuh"

namespace expertile::device {

/// Neighbouring elements that one instruction loads or stores.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T values[kCount];
};

/// Rounds `values`, and stores them at once if they are `wanted`. `to` is in global memory, and
/// aligned to their size.
template <class T, int kCount>
__device__ __forceinline__ void store_narrowed(bool wanted, T* to, const float (&values)[kCount]) {
  if constexpr (sizeof(T) == 2 && kCount % 2 == 0) {
    Vector<uint32_t, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      pairs.values[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
    }
    store_if(wanted, to, pairs);
  } else {
    Vector<T, kCount> narrowed;
#pragma unroll
    for (int i = 0; i < kCount; ++i) narrowed.values[i] = from_float<T>(values[i]);
    store_if(wanted, to, narrowed);
  }
}

}  // namespace expertile::device
