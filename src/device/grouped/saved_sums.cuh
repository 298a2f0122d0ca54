// How the blocks that split a tile join their sums. Each warp deals only with its like in the other
// blocks, through one flag, and the owner adds in the order of K.
#pragma once

#include "device/gemm/sums.cuh"
#include "device/grouped/params.hpp"
#include "device/ptx/flag.cuh"

namespace expertile::device {

/// What one block saves: [4 sums][thread], for as many as a thread has.
template <TileConfig kConfig>
class SavedSums {
 public:
  __device__ SavedSums(const GroupedParams& params, int block)
      : sums_(reinterpret_cast<float4*>(params.saved_sums) +
              block * (kConfig.rows() * kConfig.tokens / 4) + thread_index_now()),
        flag_(params.counters->saved_sums + (block * kThreads + thread_index_now()) / 32) {}

  __device__ __forceinline__ void save(const Sums<kConfig>& sums, int tokens) const {
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const float* const four = &sums.values[i % kUnits][i / kUnits * 4];
      if (i / kUnits * 8 < tokens)
        __stcg(sums_ + i * kThreads, {four[0], four[1], four[2], four[3]});
    }
    raise_flag_as_warp(flag_);
  }

  __device__ __forceinline__ void add_to(Sums<kConfig>& sums, int tokens) const {
    wait_for_count(flag_, 1);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      float* const four = &sums.values[i % kUnits][i / kUnits * 4];
      const float4 saved = i / kUnits * 8 < tokens ? __ldcg(sums_ + i * kThreads) : float4{};
      four[0] += saved.x;
      four[1] += saved.y;
      four[2] += saved.z;
      four[3] += saved.w;
    }
  }

 private:
  static constexpr int kThreads = kConfig.multiplier_threads();
  static constexpr int kUnits = kConfig.units_each;
  static constexpr int kFours = kUnits * kConfig.tokens / 8;

  float4* sums_;
  int* flag_;
};

}  // namespace expertile::device
