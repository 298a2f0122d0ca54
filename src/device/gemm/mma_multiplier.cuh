// One warp's products for a tile, on any GPU from sm_80 up. Four warps hold between them the same
// fragments and sums as a warpgroup on Hopper, so formats and epilogues serve both.
#pragma once

#include "device/gemm/pipeline.cuh"
#include "device/gemm/running_scales.cuh"
#include "device/gemm/sums.cuh"
#include "device/ptx/mma.cuh"

namespace expertile::device {

template <int kWidth, class Problem>
__device__ __forceinline__ void multiply_by_mma(Pipeline<Problem>& pipe,
                                                typename Pipeline<Problem>::Stages::Cursor& at,
                                                int warpgroup, Sums<Problem::kConfig>& sums,
                                                const TileWork& work) {
  using Unit = typename Problem::Unit;
  constexpr int kUnits = Problem::kConfig.units_each;
  // One load brings two operands of eight tokens by one step. Two steps would take wide tiles more
  // registers than there are, so they take sixteen tokens.
  constexpr int kSteps = kWidth % 16 == 0 ? 1 : 2;
  constexpr int kOctets = 2 / kSteps;
  const int lane = threadIdx.x % 32;
  const int lane_token = lane % 8 + lane / 16 % kOctets * 8;
  const int lane_k = lane / 8 % (2 * kSteps) * 8;
  RunningScales<Unit, kUnits, kWidth> scales;

#pragma unroll 1
  for (int stage = work.first_stage; stage < work.end_stage; ++stage, at.advance()) {
    pipe.stages.wait_until_filled(at);
    const int blocks = Problem::blocks_in(work, stage);
#pragma unroll
    for (int block = 0; block < Problem::kConfig.stage_blocks; ++block) {
      if (block > 0 && block >= blocks) break;
      Unit packed[kUnits];
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
        packed[u] = Problem::Weights::read(pipe.weights[at.slot()][0][0], warpgroup * kUnits + u,
                                           block, threadIdx.x % kWarpgroup);
      }
#pragma unroll
      for (int step = 0; step < kStepsPerBlock; step += kSteps) {
        // Never true. Loads do not pass a branch, and ptxas would else start those of a whole block
        // at once, and run out of registers.
        if (kWidth > 64 && step > 0 && work.end_stage == -step) break;
        if (scales.change_at(block * kStepsPerBlock + step)) {
          scales.move_to(packed, step);
#pragma unroll
          for (int u = 0; u < kUnits; ++u) scales.convert(sums.values, u);
        }
        uint32_t weights[kSteps][kUnits][4];
#pragma unroll
        for (int i = 0; i < kSteps * kUnits; ++i) {
          packed[i % kUnits].decode(step + i / kUnits, weights[i / kUnits][i % kUnits]);
        }
        const uint8_t* const rows =
            pipe.tokens[at.slot()][block][0] + swizzled_offset(lane_token, step * kStepK + lane_k);
#pragma unroll
        for (int octet = 0; octet < kWidth / 8; octet += kOctets) {
          uint32_t tokens[4];
          load_matrices(tokens, rows + octet * 8 * kTokenBlockBytes);
#pragma unroll
          for (int i = 0; i < 2; ++i) {
#pragma unroll
            for (int u = 0; u < kUnits; ++u) {
              mma<typename Unit::Element>(&sums.values[u][4 * (octet + i % kOctets)],
                                          weights[i % kSteps][u], &tokens[2 * i]);
            }
          }
        }
      }
    }
    pipe.drain(at.slot());
  }
  scales.finish(sums.values);
}

}  // namespace expertile::device
