// Token sources: how a tile's tokens reach shared memory, as [K block][token][128 swizzled bytes].
// Rows past the tile's last token keep old bytes, which reach only sums that are never stored.
#pragma once

#include "device/gemm/transfer.cuh"
#include "device/layer/scheduler.cuh"
#include "device/ptx/flag.cuh"
#include "device/ptx/pin.cuh"

namespace expertile::device {

/// Rows of a row-major [tokens, K] matrix, wherever the schedule says that they are. Eight threads
/// copy a token's K block, 16 bytes each.
template <TileConfig kConfig, int kK, bool kInRowOrder>
class RowMajorTokens {
 public:
  static constexpr int kThreads = 32 * kConfig.token_warps;
  /// Whether shared memory is written through the ordinary proxy, and not the tensor cores' own.
  static constexpr bool kNeedsProxyFence = true;

  __device__ RowMajorTokens(const GemmParams& params, const ExpertTile& tile, int thread)
      : first_row_(thread / 8),
        chunk_k_(thread % 8 * 8),
        k_(tile.work.first_stage * kStageK + chunk_k_),
        passes_(ceil_div(tile.work.rows - first_row_, kRowsPerPass)) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = min(pass * kRowsPerPass + first_row_, tile.work.rows - 1);
      const int token = kInRowOrder ? tile.first_row + row
                        : tile.first_token >= 0
                            ? tile.first_token + row
                            : params.schedule.routed.row_tokens[tile.first_row + row];
      from_[pass] = static_cast<const uint16_t*>(params.tokens) + int64_t{token} * kK + k_;
    }
  }

  /// Loads the tile's next stage, which has `blocks` K blocks.
  __device__ void load(uint8_t* stage, int blocks, Barrier& filled) {
    // The swizzle repeats every second pass, which leaves two addresses and constant offsets.
    const uint32_t to[2] = {
        shared_address(stage) + swizzled_offset(first_row_, chunk_k_),
        shared_address(stage) + swizzled_offset(first_row_ + kRowsPerPass, chunk_k_)};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int block = 0; block < kConfig.stage_blocks; ++block) {
        const int rows_ahead = block * kConfig.tokens + pass / 2 * 2 * kRowsPerPass;
        copy_chunk(pass < passes_ && block < blocks, to[pass % 2] + rows_ahead * kTokenBlockBytes,
                   from_[pass] + block * kBlockK, kK - k_ - block * kBlockK);
      }
    }
    if constexpr (kRowsAligned) {
      filled.arrive_after_copies();
    } else {
      if constexpr (kConfig.on_hopper()) fence_async_proxy();
      filled.arrive();
    }
    k_ += kStageK;
#pragma unroll
    for (const uint16_t*& from : from_) {
      from += kStageK;
      pin(from);  // Or it is worked out afresh for each copy, at ten instructions a time.
    }
  }

 private:
  static constexpr int kStageK = kConfig.stage_blocks * kBlockK;
  static constexpr int kRowsPerPass = kThreads / 8;
  static constexpr int kPasses = ceil_div(kConfig.tokens, kRowsPerPass);
  static constexpr bool kRowsAligned = kK % 8 == 0;

  /// Zeros follow the `remaining` elements of the row.
  __device__ static void copy_chunk(bool wanted, uint32_t to, const uint16_t* from, int remaining) {
    if constexpr (kRowsAligned) {
      copy_16_bytes(wanted, to, from, kK % kBlockK == 0 || remaining > 0);
    } else if (wanted) {
      auto* const elements = static_cast<uint16_t*>(__cvta_shared_to_generic(to));
#pragma unroll 1
      for (int i = 0; i < 8; ++i) elements[i] = i < remaining ? from[i] : 0;
    }
  }

  int first_row_;
  int chunk_k_;
  int k_;
  int passes_;
  const uint16_t* from_[kPasses];
};

template <TileConfig kConfig, int kK>
using GatheredTokens = RowMajorTokens<kConfig, kK, false>;

/// A row for each row of the output.
template <TileConfig kConfig, int kK>
using OrderedTokens = RowMajorTokens<kConfig, kK, true>;

/// A matrix that an earlier GEMM left as [K block][row][128 bytes], swizzled from the start of each
/// span, so that a tile's K block is contiguous.
template <TileConfig kConfig, int kK>
class TiledTokens {
  using Copier = Transfer<kConfig.main_loop, kConfig.token_warps>;

 public:
  static constexpr int kThreads = Copier::kThreads;
  static constexpr bool kNeedsProxyFence = false;

  __device__ TiledTokens(const GemmParams& params, const ExpertTile& tile, int thread)
      : block_stride_(int64_t{params.schedule.rows()} * kTokenBlockBytes),
        from_(static_cast<const uint8_t*>(params.tokens) +
              tile.work.first_stage * kConfig.stage_blocks * block_stride_ +
              int64_t{tile.first_row} * kTokenBlockBytes),
        bytes_(tile.work.rows * kTokenBlockBytes),
        thread_(thread) {
    if (!params.handover.awaits()) return;
    wait_for_count(params.handover.finished_tiles + tile.span, params.handover.awaited_tiles);
    if constexpr (kConfig.on_hopper()) fence_async_proxy_global();
  }

  __device__ void load(uint8_t* stage, int blocks, Barrier& filled) {
    const Copier copier(filled, blocks * bytes_, thread_);
#pragma unroll
    for (int block = 0; block < kConfig.stage_blocks; ++block, from_ += block_stride_) {
      if (block >= blocks) break;
      copier.template copy<kBlockBytes>(stage + block * kBlockBytes, from_, bytes_,
                                        CachePolicy::normal());
    }
  }

 private:
  static constexpr int kBlockBytes = kConfig.tokens * kTokenBlockBytes;

  int64_t block_stride_;
  const uint8_t* from_;
  int bytes_;
  int thread_;
};

}  // namespace expertile::device
