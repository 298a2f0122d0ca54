// A GEMM block's shared memory: the ring of stages, and the queue of tiles.
#pragma once

#include "device/gemm/config.hpp"
#include "device/gemm/ring.cuh"
#include "device/gemm/spans.hpp"

namespace expertile::device {

template <class Problem>
struct Pipeline {
  using Unit = typename Problem::Unit;
  using Tile = typename Problem::Tile;
  static constexpr TileConfig kConfig = Problem::kConfig;
  static constexpr int kSlots = kConfig.stages(Unit::kBytes);
  static constexpr int kMultiplierWarps = 4 * kConfig.warpgroups;
  static constexpr int kWeightWarps = ceil_div(Problem::Weights::kThreads, 32);
  static constexpr int kTokenWarps = ceil_div(Problem::Tokens::kThreads, 32);
  using Stages = Ring<kSlots>;
  using Queue = Ring<4>;

  uint8_t tokens[kSlots][kConfig.stage_blocks][kConfig.tokens][kTokenBlockBytes];
  uint8_t weights[kSlots][kConfig.units()][kConfig.stage_blocks][Unit::kBytes];
  /// Filled by each thread that loads. Drained by each that multiplies, a twin's too: its stages
  /// are written together with ours.
  Stages stages;
  Queue queue;  ///< Filled by each lane of the first warp that loads weights; drained by everyone.
  Tile tiles[4];

  /// By one thread, before a block barrier.
  __device__ void init() {
    stages.init(Problem::Weights::kThreads + Problem::Tokens::kThreads,
                kConfig.multiplier_threads() * kConfig.cluster());
    queue.init(32, 32 * (kMultiplierWarps + kWeightWarps + kTokenWarps));
    if constexpr (kConfig.on_hopper()) fence_async_proxy();
  }

  /// By each thread that has finished with a stage. One lane could arrive for its warp, but
  /// compute-sanitizer would take the other lanes' reads for races.
  __device__ void drain(int slot) {
    stages.drained[slot].arrive();
    if constexpr (kConfig.twinned) stages.drained[slot].arrive_in_block(1 - blockIdx.x % 2);
  }

  /// A block must not end while its twin may still arrive at its barriers. `at` is past the last
  /// stage.
  __device__ void wait_for_twin(typename Stages::Cursor at) {
    for (int i = 0; i < kSlots; ++i, at.advance()) stages.wait_until_drained(at);
  }

  // Whole warps call these three. A tile keeps its slot until all have finished it, so that what is
  // needed only at its end takes no registers.

  __device__ void post(typename Problem::Scheduler& scheduler, Queue::Cursor at) {
    queue.wait_until_drained(at);
    scheduler.write_next(tiles[at.slot()]);
    queue.filled[at.slot()].arrive();
  }

  __device__ const Tile& take(Queue::Cursor at) {
    queue.wait_until_filled(at);
    return tiles[at.slot()];
  }

  __device__ void give_back(Queue::Cursor& at) {
    queue.drained[at.slot()].arrive();
    meet_as_warp();
    at.advance();
  }
};

}  // namespace expertile::device
