// A stable merge sort of the winners that the sieve has listed, and the writing of their results.
#pragma once

#include "device/ptx/launch.cuh"
#include "device/topk/block_sort.cuh"
#include "device/topk/row.cuh"

namespace expertile::device {

/// A block sorts one tile. Dynamic shared memory holds its bins, and then its ranks.
template <class T>
struct SortTiles {
  using Params = MergeSortParams;
  using Key = OrderKey<T>;
  static constexpr int kThreads = max_block_threads(sizeof(Key));
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kTile = kThreads * kRunItems;

  static __device__ void run(const Params& params) {
    __shared__ Bracket<Key> scratch[kWarpLanes];
    auto* const keys = reinterpret_cast<Key*>(Bins<Key>::clear(dynamic_shared));
    const int64_t k = params.results.k;
    const int64_t tiles = ceil_div(k, kTile);
    const Row<T> row(params.rows, blockIdx.x / tiles);
    const int64_t first_slot = blockIdx.x % tiles * kTile;
    const int64_t first = blockIdx.x / tiles * k + first_slot;
    const int count = Smaller{}(k - first_slot, int64_t{kTile});
    const int64_t* const indices = params.from.indices + first;
    wait_for_previous_kernel();
    release_next_kernel();

    auto bracket = Bracket<Key>::empty();
#pragma unroll
    for (int i = 0; i < kRunItems; ++i) {
      const int slot = i * kThreads + threadIdx.x;
      const Key key = row.key(row[indices[min(slot, count - 1)]]);
      keys[slot] = key;
      bracket = bracket.with(key);
    }
    const auto rank_at = [&](int slot) { return Rank<Key>::of(keys[slot], slot); };
    const BlockSort<Key, decltype(rank_at)> tile{rank_at, count, reinterpret_cast<Rank<Key>*>(keys),
                                                 dynamic_shared};
    tile.sort(bracket.over_block(scratch), [&](int place, Rank<Key> rank) {
      static_cast<Key*>(params.to.keys)[first + place] = rank.key();
      params.to.indices[first + place] = indices[rank.position()];
    });
  }
};

/// Merges neighbouring runs, of which the first wins ties. A block makes one tile of the result.
template <class Key>
struct MergeRuns {
  using Params = MergeSortParams;
  static constexpr int kThreads = kMergeThreads;
  static constexpr int kBlocksPerSm = 6;

  static __device__ void run(const Params& params) {
    // A thread has one more than it needs, to spread them over the banks.
    __shared__ int64_t sources[kThreads][kRunItems + 1];
    const int64_t k = params.results.k;
    const int64_t tiles = ceil_div(k, kMergeTile);
    const int64_t slot_of_tile = blockIdx.x % tiles * kMergeTile;
    const int64_t tile = slot_of_tile & (2 * params.run_length - 1);
    const int64_t length = Smaller{}(k - (slot_of_tile - tile), 2 * params.run_length);
    const int64_t start = blockIdx.x / tiles * k + slot_of_tile - tile;
    const Key* const keys = static_cast<const Key*>(params.from.keys) + start;
    wait_for_previous_kernel();
    release_next_kernel();

    const int64_t earlier = tile + threadIdx.x * kRunItems;
    if (earlier < length) {
      trace(sources[threadIdx.x], keys, Smaller{}(params.run_length, length), length, earlier);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRunItems; ++i) {
      const int slot = i * kThreads + threadIdx.x;
      if (tile + slot >= length) break;
      const int64_t source = sources[slot / kRunItems][slot % kRunItems];
      static_cast<Key*>(params.to.keys)[start + tile + slot] = keys[source];
      params.to.indices[start + tile + slot] = params.from.indices[start + source];
    }
  }

 private:
  /// Finds where the results that follow `earlier` others come from. The second run starts at
  /// `split`.
  static __device__ __forceinline__ void trace(int64_t* sources, const Key* keys, int64_t split,
                                               int64_t length, int64_t earlier) {
    int64_t first = Larger{}(earlier - (length - split), int64_t{0});
    for (int64_t most = Smaller{}(earlier, split); first < most;) {
      const int64_t middle = (first + most) >> 1;
      const bool is_earlier = keys[middle] >= keys[split + earlier - 1 - middle];
      first = is_earlier ? middle + 1 : first;
      most = is_earlier ? most : middle;
    }
    int64_t second = split + earlier - first;
#pragma unroll
    for (int i = 0; i < kRunItems; ++i) {
      const bool from_first = second == length || (first < split && keys[first] >= keys[second]);
      sources[i] = from_first ? first++ : second++;
    }
  }
};

/// A thread for each winner.
template <class T>
struct WriteResults {
  using Params = MergeSortParams;
  static constexpr int kThreads = kMergeThreads;
  static constexpr int kBlocksPerSm = 4;

  static __device__ void run(const Params& params) {
    const int64_t entry = int64_t{blockIdx.x} * kThreads + threadIdx.x;
    const int64_t index = entry / params.results.k;
    const Row<T> row(params.rows, index);
    wait_for_previous_kernel();
    release_next_kernel();
    if (index >= params.rows.count) return;
    const int64_t winner = params.from.indices[entry];
    RowResults<T>(params.results, index).set(entry % params.results.k, winner, row[winner]);
  }
};

}  // namespace expertile::device
