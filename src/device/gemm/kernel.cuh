// The one GEMM kernel: out[row, n] = sum over k of token[row, k] * weight[n, k].
//
// Weights are the tensor cores' 64-row operand, decoded in registers. Tokens are their N, read from
// shared memory, so each tile runs the instructions that just cover the tokens that it really has.
// One thread adds up a tile's share of each output, in the order of K, whatever the tile's shape.
//
// Blocks are persistent, and their warps have three roles:
//
//   weight loaders   pick tiles and post them in a queue; bring their weights into a ring of stages
//   token loaders    bring their tokens into the same ring
//   multipliers      decode, multiply, and run the epilogue
//
// Weights seldom come from the previous kernel, so they stream in while it ends. Tokens may be
// handed over tile by tile, so that a GEMM fills the SMs that the last wave of another leaves idle.
#pragma once

#include "device/gemm/mma_multiplier.cuh"
#include "device/gemm/wgmma_multiplier.cuh"
#include "device/ptx/launch.cuh"

namespace expertile::device {

/// `Problem` says what is multiplied, and what becomes of it:
///
///     kConfig, Params
///     Tile                 has a TileWork `work`
///     Scheduler            deals tiles to a block; one whole warp calls it
///     Unit                 the weights' format trait
///     Weights, Tokens      load a tile's stages, with `kThreads` threads each
///     Ending               takes a multiplier thread's finished sums
///     kHandsOver           whether it has `announce(params, tile)`, and Params a `handover`
///     kRehearses           whether the first tile is a rehearsal: see TileWork
///     blocks_in(work, stage), kWholeStages, kMayHaveNoStages, kLoaderRegisters
template <class Problem>
class Gemm {
 public:
  using Params = typename Problem::Params;
  static constexpr TileConfig kConfig = Problem::kConfig;
  static constexpr int kThreads = kConfig.threads();
  static constexpr int kBlocksPerSm = kConfig.blocks_per_sm;

  __device__ static void run(const Params& params) {
    extern __shared__ __align__(1024) uint8_t shared_memory[];
    Pipe& pipe = *reinterpret_cast<Pipe*>(shared_memory);
    if (threadIdx.x == 0) pipe.init();
    if constexpr (kConfig.twinned) share_barriers_with_cluster();
    __syncthreads();

    const int warp = uniform(threadIdx.x / 32);
    if (warp < Pipe::kMultiplierWarps) {
      if constexpr (kRebalanceRegisters) grow_registers<kMultiplierRegisters>();
      multiply_tiles(params, pipe, warp >> 2);
    } else {
      if constexpr (kRebalanceRegisters) shrink_registers<Problem::kLoaderRegisters>();
      const int loader = warp - Pipe::kMultiplierWarps;
      const int thread = threadIdx.x - kConfig.multiplier_threads();
      if (loader < Pipe::kWeightWarps) {
        load_weights(params, pipe, loader == 0, thread);
      } else if (loader < Pipe::kWeightWarps + Pipe::kTokenWarps) {
        load_tokens(params, pipe, thread - 32 * Pipe::kWeightWarps);
      }
    }
  }

 private:
  using Pipe = Pipeline<Problem>;
  using Tile = typename Problem::Tile;
  using StageCursor = typename Pipe::Stages::Cursor;
  using QueueCursor = typename Pipe::Queue::Cursor;

  /// Where loaders fill a warpgroup, they hand most of their registers to the multipliers.
  static constexpr bool kRebalanceRegisters =
      kConfig.on_hopper() && kConfig.weight_warps + kConfig.token_warps == 4 && kBlocksPerSm == 1;
  static constexpr int kRegistersAtLaunch = 65536 / kBlocksPerSm / kThreads / 8 * 8;
  static constexpr int kMultiplierRegisters =
      kRegistersAtLaunch +
      (kRegistersAtLaunch - Problem::kLoaderRegisters) / kConfig.warpgroups / 8 * 8;

  static_assert(kConfig.units_each == 1 || kConfig.units_each == 2);
  static_assert(kConfig.on_hopper() || !kConfig.twinned);
  static_assert(kConfig.token_step % 8 == 0 && kConfig.tokens % kConfig.token_step == 0);
  static_assert(Pipe::kSlots >= 2 && sizeof(Pipe) <= kConfig.shared_bytes(Pipe::Unit::kBytes));

  /// Tells the compiler that all lanes hold this value, so that it can use uniform registers.
  __device__ static int uniform(int value) { return __shfl_sync(~0U, value, 0); }

  __device__ static void load_weights(const Params& params, Pipe& pipe, bool picks_tiles,
                                      int thread) {
    typename Problem::Scheduler scheduler(params);
    StageCursor at;
    QueueCursor announced;
    const bool leads = Problem::Weights::kThreads == 1 ? elect_one_lane() : thread == 0;
    for (QueueCursor queued;; pipe.give_back(queued)) {
      if (Pipe::kWeightWarps == 1 || picks_tiles) pipe.post(scheduler, queued);
      const Tile& tile = pipe.take(queued);
      // It takes a trip to L2, for which this warp has time when it has filled the ring.
      const auto announce_previous = [&] {
        if constexpr (Problem::kHandsOver) {
          if (!leads || !params.handover.announces() || announced == queued) return;
          pipe.queue.wait_until_used(announced);
          Problem::announce(params, pipe.tiles[announced.slot()]);
          announced.advance();
        }
      };
      if (tile.work.rows == 0) {
        announce_previous();
        if (kConfig.twinned && leads) pipe.wait_for_twin(at);
        return;
      }
      load_tile<typename Problem::Weights>(params, pipe, pipe.weights, tile, thread, at,
                                           announce_previous);
    }
  }

  __device__ static void load_tokens(const Params& params, Pipe& pipe, int thread) {
    bool starts_early = false;
    if constexpr (Problem::kHandsOver) starts_early = params.handover.awaits();
    // In this order, so that the next kernel may read at once what the previous one wrote, or after
    // an early start, what the one before that wrote.
    if (!starts_early) wait_for_previous_kernel();
    release_next_kernel();
    StageCursor at;
    for (QueueCursor queued;; pipe.give_back(queued)) {
      const Tile& tile = pipe.take(queued);
      if (tile.work.rows == 0) break;
      load_tile<typename Problem::Tokens>(params, pipe, pipe.tokens, tile, thread, at, [] {});
    }
    // Whoever waits for us counts on the previous kernel having ended too.
    if (starts_early) wait_for_previous_kernel();
  }

  /// Calls `meanwhile` once, when the ring holds only this tile's stages or just the last is left.
  template <class Source, class Buffers, class Meanwhile>
  __device__ static void load_tile(const Params& params, Pipe& pipe, Buffers& buffers,
                                   const Tile& tile, int thread, StageCursor& at,
                                   Meanwhile meanwhile) {
    if (Problem::kRehearses && tile.work.rows == TileWork::kRehearsal) return;
    if (Source::kThreads > 1 || elect_one_lane()) {
      const TileWork work = tile.work;
      const int pause = min(work.first_stage + Pipe::kSlots, work.end_stage - 1);
      Source source(params, tile, thread);
#pragma unroll 1
      for (int stage = work.first_stage; stage < work.end_stage; ++stage, at.advance()) {
        if (stage == pause) meanwhile();
        pipe.stages.wait_until_drained(at);
        source.load(buffers[at.slot()][0][0], Problem::blocks_in(work, stage),
                    pipe.stages.filled[at.slot()]);
      }
    }
  }

  __device__ static void multiply_tiles(const Params& params, Pipe& pipe, int warpgroup) {
    // A tile with no stages waits for no tokens, which would keep its results from being early.
    if constexpr (Problem::kMayHaveNoStages) wait_for_previous_kernel();
    StageCursor at;
    // Lanes part in the epilogue, and meet again as they give the tile back. Unless ptxas sees
    // that, it keeps wgmma's descriptors out of uniform registers, at a cost of one instruction in
    // five.
    for (QueueCursor queued;; pipe.give_back(queued)) {
      const Tile& tile = pipe.take(queued);
      const TileWork work{uniform(tile.work.rows), uniform(tile.work.first_stage),
                          uniform(tile.work.end_stage), uniform(tile.work.k_blocks)};
      if (work.rows == 0) return;
      const typename Problem::Ending ending(params, tile, warpgroup * kConfig.units_each);
      Sums<kConfig> sums;
      pin(sums.values);
      if (!(Problem::kMayHaveNoStages || Problem::kRehearses) ||
          work.first_stage < work.end_stage) {
        multiply_tile<kConfig.token_step>(pipe, work, sums, warpgroup, at);
      }
      pin(sums.values);
      ending.finish(sums);
    }
  }

  /// Runs the narrowest multiplier, from `kWidth` up, that covers the tile's tokens.
  template <int kWidth>
  __device__ __forceinline__ static void multiply_tile(Pipe& pipe, const TileWork& work,
                                                       Sums<kConfig>& sums, int warpgroup,
                                                       StageCursor& at) {
    if constexpr (kWidth < kConfig.tokens) {
      if (work.rows > kWidth) {
        multiply_tile<kWidth + kConfig.token_step>(pipe, work, sums, warpgroup, at);
        return;
      }
    }
    if constexpr (kConfig.on_hopper()) {
      WgmmaMultiplier<Problem, kWidth>(pipe, at, warpgroup, sums).multiply(work);
    } else {
      multiply_by_mma<kWidth>(pipe, at, warpgroup, sums, work);
    }
    // Where registers are short, the main loop borrows those of the tokens that are not there.
    if constexpr (kConfig.crowded_by(kConfig.tokens)) sums.template clear_from<kWidth>();
  }
};

}  // namespace expertile::device
