// A layer's matrix products, as problems for the GEMM: tokens times the weights of their experts.
#pragma once

#include "device/gemm/formats.cuh"
#include "device/gemm/kernel.cuh"
#include "device/gemm/packed_loader.cuh"
#include "device/layer/epilogue.cuh"
#include "device/layer/token_source.cuh"

namespace expertile::device {

/// Each expert's weights are [kN, kK], in the format of `Format`.
template <TileConfig kTileConfig, int kN, int kK, class Format,
          template <TileConfig, int> class TokenSource, class Epilogue>
struct Projection {
  static constexpr TileConfig kConfig = kTileConfig;
  static constexpr int kLoaderRegisters = 72;
  static constexpr bool kMayHaveNoStages = false;
  static constexpr bool kHandsOver = true;
  /// A narrow tile's epilogue is too short for that to pay.
  static constexpr bool kRehearses = kConfig.tokens > 32;
  static constexpr int kUnits = unit_count(kN);
  static constexpr int kKBlocks = ceil_div(kK, Format::kDepth);
  static constexpr bool kWholeTiles = kUnits % kConfig.units() == 0;
  static constexpr bool kWholeStages = kKBlocks % kConfig.stage_blocks == 0;

  using Params = GemmParams;
  using Tile = ExpertTile;
  using Scheduler = ExpertScheduler<kConfig, ceil_div(kKBlocks, kConfig.stage_blocks), kRehearses>;
  using Unit = Format;
  /// Sources count elements of 16 bits, and fp8 rows are padded to whole blocks.
  using Tokens = TokenSource<kConfig, Unit::kDepth == kBlockK ? kK : kKBlocks * kBlockK>;

  /// Counts a finished tile towards its span, if a later GEMM waits for that.
  __device__ static void announce(const Params& params, const Tile& tile) {
    if (kRehearses && tile.work.rows == TileWork::kRehearsal) return;
    count_up(params.handover.finished_tiles + tile.span);
  }

  /// Only a matrix's last stage can be short.
  __device__ static int blocks_in(const TileWork& /*work*/, int stage) {
    if constexpr (kWholeStages) return kConfig.stage_blocks;
    return min(kConfig.stage_blocks, kKBlocks - stage * kConfig.stage_blocks);
  }

  struct Weights : PackedLoader<kConfig, Unit> {
    __device__ Weights(const Params& params, const Tile& tile, int thread)
        : PackedLoader<kConfig, Unit>(
              params.banks[tile.bank].unit(tile.expert, tile.first_unit),
              params.banks[tile.bank].unit_stride,
              kWholeTiles ? kConfig.units() : min(kConfig.units(), kUnits - tile.first_unit),
              tile.work.first_stage, params.weights_read_once, thread) {}
  };

  class Ending {
   public:
    __device__ Ending(const Params& params, const Tile& tile, int unit)
        : params_(params), tile_(tile), unit_(unit) {
      const WeightBank& bank = params.banks[tile.bank];
      scales_ =
          reinterpret_cast<const float2*>(bank.global_scales)[tile.expert * bank.scale_stride];
    }

    template <class Sums>
    __device__ __forceinline__ void finish(const Sums& sums) const {
      if (!kWholeTiles && tile_.first_unit + unit_ >= kUnits) return;
      const int row = Weights::row_of(tile_.first_unit, unit_, threadIdx.x % kWarpgroup);
      sums.store(Epilogue(params_, tile_, row), tile_.work.rows,
                 {scales_.x * Unit::kGain, scales_.y * Unit::kGain});
    }

   private:
    const Params& params_;
    const Tile& tile_;
    int unit_;
    float2 scales_;
  };
};

}  // namespace expertile::device
