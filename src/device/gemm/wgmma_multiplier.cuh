// One warpgroup's products for a tile, on Hopper.
#pragma once

#include "device/gemm/pipeline.cuh"
#include "device/gemm/running_scales.cuh"
#include "device/gemm/sums.cuh"
#include "device/ptx/pin.cuh"
#include "device/ptx/wgmma.cuh"

namespace expertile::device {

/// For a tile of up to `kWidth` tokens.
template <class Problem, int kWidth>
class WgmmaMultiplier {
  using Pipe = Pipeline<Problem>;
  static constexpr TileConfig kConfig = Problem::kConfig;

 public:
  __device__ WgmmaMultiplier(Pipe& pipe, typename Pipe::Stages::Cursor& at, int warpgroup,
                             Sums<kConfig>& sums)
      : pipe_(pipe), at_(at), first_unit_(warpgroup * kUnits), sums_(sums) {}

  /// Works through the stages in groups of steps: each group is decoded while the tensor cores run
  /// the one before, and its packed bytes are fetched a group earlier still.
  ///
  /// No product stays in flight from one stage to the next; another warpgroup fills that gap. ptxas
  /// would set its registers aside for the whole kernel, once for each width.
  __device__ __forceinline__ void multiply(const TileWork& work) {
    int stage = work.first_stage;
    open_stage();
    decode(0);
#pragma unroll 1
    do {
      const int slot = at_.slot();
      const int groups = Problem::blocks_in(work, stage) * kStepsPerBlock / kGroupSteps;
      const bool more = ++stage < work.end_stage;
      at_.advance();
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (group > 0 && group >= groups) break;
        const bool last = group + 1 == kGroups;
        const bool rescales = Scales::change_at(group * kGroupSteps);
        if (rescales) scales_.move_to(packed_, first_step(group));
        if (!last && first_step(group + 1) == 0) fetch(slot, block_of(group + 1));
        if (last && kLookAhead && more) open_stage();
#pragma unroll
        for (int first = 0; first < kUnits; first += kTurnUnits) {
          if (rescales) {
            if (group > 0 || first > 0) wgmma_wait<kTurns - 1>();
            convert_sums(first);
          }
          start_products(slot, group, first);
        }
        // This branch also keeps ptxas from moving the next stage's decoding out from under these
        // products.
        if (last && !(kLookAhead && more)) break;
        if (group > 0 && !rescales) wgmma_wait<kTurns>();
        decode(last ? 0 : group + 1);
      }
      wgmma_wait<0>();
      pipe_.drain(slot);
      if (!kLookAhead && more) {
        open_stage();
        decode(0);
      }
    } while (stage < work.end_stage);
#pragma unroll
    for (int u = 0; u < kUnits; ++u) pin_sums(u);
    scales_.finish(sums_.values);
  }

 private:
  using Unit = typename Pipe::Unit;
  static constexpr int kUnits = kConfig.units_each;
  using Scales = RunningScales<Unit, kUnits, kWidth>;
  /// The widest tiles have no registers for more than one, and no need.
  static constexpr int kGroupSteps =
      kConfig.crowded_by(kWidth)
          ? 1
          : (kUnits == 1 && kConfig.stage_blocks % 2 == 0 ? kStepsUnderOneScale<Unit> : 2);
  static constexpr int kGroups = kConfig.stage_blocks * kStepsPerBlock / kGroupSteps;
  static_assert(kGroups % 2 == 0, "the two sets of fragments alternate");

  /// Sums can be rescaled only when the tensor cores have finished with them. Where that is needed
  /// within a K block, the units take turns, and each is rescaled while the other's products run.
  /// ptxas serialises that if a stage may be short.
  static constexpr int kTurns =
      kStepsUnderOneScale<Unit> < kStepsPerBlock && Problem::kWholeStages ? kUnits : 1;
  static constexpr int kTurnUnits = kUnits / kTurns;

  /// Starting on the next stage before this one is given back keeps the tensor cores busy, but
  /// leaves fewer bytes in flight, which is what a narrow tile is short of. Without it, a
  /// stage that may be short takes more registers than two blocks of two warpgroups have.
  static constexpr bool kLookAhead =
      kWidth >= 64 || (!Problem::kWholeStages && kConfig.warpgroups > 1);

  __device__ static constexpr int block_of(int group) {
    return group * kGroupSteps / kStepsPerBlock;
  }
  __device__ static constexpr int first_step(int group) {
    return group * kGroupSteps % kStepsPerBlock;
  }

  __device__ __forceinline__ void open_stage() {
    pipe_.stages.wait_until_filled(at_);
    if constexpr (Problem::Tokens::kNeedsProxyFence) acquire_for_async_proxy();
    fetch(at_.slot(), 0);
  }

  __device__ __forceinline__ void fetch(int slot, int block) {
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      packed_[u] = Problem::Weights::read(pipe_.weights[slot][0][0], first_unit_ + u, block,
                                          threadIdx.x % kWarpgroup);
    }
  }

  __device__ __forceinline__ void decode(int group) {
#pragma unroll
    for (int i = 0; i < kGroupSteps; ++i) {
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
        packed_[u].decode(first_step(group) + i, fragments_[group % 2][i][u]);
      }
    }
    pin(fragments_[group % 2]);
  }

  __device__ __forceinline__ void convert_sums(int first) {
#pragma unroll
    for (int u = first; u < first + kTurnUnits; ++u) {
      pin_sums(u);
      scales_.convert(sums_.values, u);
      pin_sums(u);
    }
  }

  __device__ __forceinline__ void pin_sums(int unit) {
#pragma unroll
    for (int i = 0; i < (ScalesSums<Unit> ? kWidth / 2 : 0); ++i) pin(sums_.values[unit][i]);
  }

  __device__ __forceinline__ void start_products(int slot, int group, int first) {
    const SharedOperand tokens(pipe_.tokens[slot]);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kGroupSteps; ++i) {
      const uint64_t operand = tokens.descriptor(block_of(group) * sizeof(pipe_.tokens[0][0]) +
                                                 (first_step(group) + i) * kStepK * 2);
#pragma unroll
      for (int u = first; u < first + kTurnUnits; ++u) {
        Wgmma<kWidth>::template add<typename Unit::Element>(sums_.values[u],
                                                            fragments_[group % 2][i][u], operand);
      }
    }
    wgmma_commit();
  }

  Pipe& pipe_;
  typename Pipe::Stages::Cursor& at_;
  int first_unit_;
  Sums<kConfig>& sums_;
  Scales scales_;
  Unit packed_[kUnits];
  uint32_t fragments_[2][kGroupSteps][kUnits][4];
};

}  // namespace expertile::device
