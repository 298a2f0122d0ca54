// The grouped GEMM as a problem for the GEMM kernel. All its sizes are known only at run time.
#pragma once

#include "device/gemm/formats.cuh"
#include "device/gemm/kernel.cuh"
#include "device/gemm/packed_loader.cuh"
#include "device/grouped/saved_sums.cuh"
#include "device/grouped/stored_operand.cuh"
#include "device/grouped/stored_units.cuh"
#include "device/grouped/tokens.cuh"

namespace expertile::device {

template <TileConfig kConfig, class Unit>
struct PackedOperand : PackedLoader<kConfig, Unit> {
  static constexpr bool kMapped = false;

  __device__ PackedOperand(const GroupedParams& params, const GroupTile& tile, int thread)
      : PackedLoader<kConfig, Unit>(
            tile.group.b.values + tile.matrix * params.stack.values_stride +
                int64_t{tile.first_unit} * tile.group.b.stride,
            tile.group.b.stride, min(kConfig.units(), unit_count(tile.group.n) - tile.first_unit),
            tile.work.first_stage, params.weights_read_once, thread) {}
};

/// B is in the format of `Format`, and `Operand` loads it.
template <TileConfig kTileConfig, class Format, template <TileConfig, class> class Operand,
          class Out>
struct Products {
  static constexpr TileConfig kConfig = kTileConfig;
  static constexpr bool kMayHaveNoStages = true;
  static constexpr bool kHandsOver = false;
  static constexpr bool kRehearses = false;
  /// Every source gives zeros up to the end of a stage that is no longer than the packer's padding.
  static constexpr bool kWholeStages = kConfig.stage_blocks <= kPaddedBlocks;

  using Params = GroupedParams;
  using Tile = GroupTile;
  using Unit = Format;
  using Weights = Operand<kConfig, Unit>;
  using Tokens = Either<kConfig.on_hopper(), MappedTokens<kConfig>, CopiedTokens<kConfig>>;
  using Scheduler = GroupScheduler<kConfig, Weights::kMapped>;
  static constexpr int kLoaderRegisters = kConfig.tokens > 144 ? 40 : 56;

  __device__ static int blocks_in(const TileWork& work, int stage) {
    if constexpr (kWholeStages) return kConfig.stage_blocks;
    return min(kConfig.stage_blocks, work.k_blocks - stage * kConfig.stage_blocks);
  }

  class Ending {
   public:
    __device__ Ending(const Params& params, const Tile& tile, int unit)
        : params_(params), tile_(tile), unit_(unit) {
      // The widest tile has no register to keep them in.
      if (const float* const scale = a_scale()) prefetch_to_l1(scale);
      if (const float* const scale = b_scale()) prefetch_to_l1(scale);
    }

    template <class Sums>
    __device__ __forceinline__ void finish(Sums& sums) const {
      const int rows = tile_.work.rows;
      if (tile_.work.first_stage > 0)
        return SavedSums<kConfig>(params_, blockIdx.x).save(sums, rows);
      const int helpers = tile_.helpers;
#pragma unroll 1
      for (int helper = 1; helper <= helpers; ++helper) {
        SavedSums<kConfig>(params_, blockIdx.x - helper).add_to(sums, rows);
      }
      const Group& group = tile_.group;
      float scale = tile_.work.k_blocks > 0 ? group.gain * Unit::kGain : 0;
      if (const float* const global = a_scale()) scale *= *global;
      if (const float* const global = b_scale()) scale *= *global;
      const int column = Weights::row_of(tile_.first_unit, unit_, thread_index_now() % kWarpgroup);
      if (column >= group.n) return;
      uint8_t* const first =
          group.out + int64_t{tile_.first_row + first_token()} * group.out_stride;
      sums.store(StridedRows{first + column * sizeof(Out), group.out_stride}, rows, {scale, scale});
    }

   private:
    __device__ const float* a_scale() const {
      return tile_.work.k_blocks > 0 ? tile_.group.a.global_scale : nullptr;
    }

    __device__ const float* b_scale() const {
      if (tile_.work.k_blocks == 0) return nullptr;
      return tile_.group.b.global_scale + tile_.matrix * params_.stack.global_scale_stride;
    }

    const Params& params_;
    const Tile& tile_;
    int unit_;
  };

 private:
  struct StridedRows {
    uint8_t* first;
    int stride;

    template <int kCount>
    __device__ void store(int token, bool present, const float (&sums)[kCount]) const {
      store_narrowed(present, reinterpret_cast<Out*>(first + int64_t{token} * stride), sums);
    }
  };
};

}  // namespace expertile::device
