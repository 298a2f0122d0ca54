// Loads a tile's weights from the layout of layout.hpp.
#pragma once

#include "device/gemm/transfer.cuh"

namespace expertile::device {

template <TileConfig kConfig, class Unit>
class PackedLoader {
  using Copier = Transfer<kConfig.main_loop, kConfig.weight_warps>;

 public:
  static constexpr int kThreads = Copier::kThreads;

  /// `first_unit` is where the first of the tile's `units` starts.
  __device__ PackedLoader(const uint8_t* first_unit, int64_t unit_stride, int units,
                          int first_stage, bool read_once, int thread)
      : from_(first_unit + int64_t{first_stage} * kStageBytes),
        unit_stride_(unit_stride),
        units_(units),
        policy_(read_once ? CachePolicy::evict_first() : CachePolicy::normal()),
        thread_(thread) {}

  __device__ void load(uint8_t* stage, int blocks, Barrier& filled) {
    const int bytes = blocks * Unit::kBytes;
    const Copier copier(filled, units_ * bytes, thread_);
#pragma unroll
    for (int first = 0; first < kConfig.units(); first += kConfig.cluster()) {
      if (first >= units_) break;
      const int unit = first + static_cast<int>(blockIdx.x % kConfig.cluster());
      uint8_t* const to = stage + unit * kStageBytes;
      const uint8_t* const from = from_ + unit * unit_stride_;
      if constexpr (kConfig.twinned) {
        bulk_copy_to_both(to, from, bytes, filled, policy_);
      } else {
        copier.template copy<kStageBytes>(to, from, bytes, policy_);
      }
    }
    from_ += bytes;
  }

  /// One thread's part of a block of a stage. `unit` counts within the tile.
  __device__ static Unit read(const uint8_t* stage, int unit, int block, int thread) {
    const Holder holder = dealt(unit, thread);
    const uint8_t* const bytes = stage + holder.unit * kStageBytes + block * Unit::kBytes;
    if constexpr (requires { Unit::kJoinedBlocks; }) {
      static_assert(kConfig.stage_blocks % Unit::kJoinedBlocks == 0);
      return Unit(bytes, holder.thread, block);
    } else {
      return Unit(bytes, holder.thread);
    }
  }

  /// The first of the two rows that it holds.
  __device__ static int row_of(int first_unit, int unit, int thread) {
    const Holder holder = dealt(unit, thread);
    return pair_row(first_unit + holder.unit, holder.thread);
  }

 private:
  static constexpr int kStageBytes = kConfig.stage_blocks * Unit::kBytes;

  /// Whose place in the layout a thread takes.
  struct Holder {
    unsigned unit;
    unsigned thread;
  };

  /// A unit has every second pair of its band's rows. Two warpgroups with a unit each would write
  /// half of each sector of the results, so each of their warps takes half its rows from either.
  __device__ static Holder dealt(unsigned unit, unsigned thread) {
    if constexpr (kConfig.units_each == 2 || kConfig.warpgroups != 2) return {unit, thread};
    return {thread / 16 % 2, unit * 64 + thread / 32 * 16 + thread % 16};
  }

  const uint8_t* from_;
  int64_t unit_stride_;
  int units_;
  CachePolicy policy_;
  int thread_;
};

}  // namespace expertile::device
