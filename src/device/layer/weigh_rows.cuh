// For experts whose weights scale their input: gives each row of the first GEMM its slot's weight,
// which `Rescaled` applies to the row's sums.
#pragma once

#include "device/layer/params.hpp"
#include "device/ptx/launch.cuh"

namespace expertile::device {

struct WeighRows {
  using Params = WeighRowsParams;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerSm = 1;

  __device__ static void run(const Params& params) {
    // In this order, since the GEMM behind us reads its schedule at once.
    wait_for_previous_kernel();
    release_next_kernel();
    const int slot = blockIdx.x * kThreads + threadIdx.x;
    const bool is_routed = slot < params.slots;
    if (slot >= params.rows || (is_routed && params.ids[slot] < 0)) return;
    const int row = is_routed && params.slot_rows != nullptr ? params.slot_rows[slot] : slot;
    params.row_scales[row] = (params.multiplies ? params.row_scales[row] : 1.0F) *
                             (is_routed ? params.weights[slot] : 1.0F);
  }
};

}  // namespace expertile::device
