// A row that a team of lanes holds: item i of lane l is element `i * kLanes + l`.
#pragma once

#include "device/topk/team.cuh"

namespace expertile::device {

template <int kRowLength, int kLanes>
struct TeamRow {
  static constexpr int kLength = kRowLength;
  static constexpr int kItems = ceil_div(kLength, kLanes);

  static __device__ __forceinline__ int lane() { return threadIdx.x % kLanes; }
  static __device__ __forceinline__ int index(int item) { return item * kLanes + lane(); }
  /// Or else the item is padding.
  static __device__ __forceinline__ bool holds(int item) {
    return (item + 1) * kLanes <= kLength || index(item) < kLength;
  }

  /// Combines the elements as a tree over the bits of their index, the highest first, so that the
  /// result does not depend on the team's size. `kSymmetric` says that the order of two sides never
  /// shows, and so that all lanes reach the first one's result by themselves.
  template <bool kSymmetric, class T, class Combine>
  static __device__ __forceinline__ T reduce(const T (&items)[kItems], Combine combine) {
    T total = reduce_items<0, 1>(items, combine);
#pragma unroll
    for (int mask = kLanes / 2; mask > 0; mask /= 2) {
      const T other = from_lane_xor(total, mask);
      if (kLanes <= kLength || lane() + mask < kLength) total = combine(total, other);
    }
    return kSymmetric && kLanes <= kLength ? total : from_lane_xor(total, lane());
  }

 private:
  /// Of items kFirst, kFirst + kStep, and so on.
  template <int kFirst, int kStep, class T, class Combine>
  static __device__ __forceinline__ T reduce_items(const T (&items)[kItems], Combine combine) {
    if constexpr (kFirst + kStep < kItems) {
      const T lower = reduce_items<kFirst, 2 * kStep>(items, combine);
      const T upper = reduce_items<kFirst + kStep, 2 * kStep>(items, combine);
      return holds(kFirst + kStep) ? combine(lower, upper) : lower;
    } else {
      return items[kFirst];
    }
  }
};

}  // namespace expertile::device
