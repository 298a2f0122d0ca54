// y[t] = sum over j of weight[t, j] * row of slot (t, j), in the order of j, then the shared row.
#pragma once

#include "device/gemm/layout.hpp"
#include "device/layer/params.hpp"
#include "device/ptx/launch.cuh"
#include "device/vector.cuh"

namespace expertile::device {

/// A warp sums 256 channels of one token, and its lane j knows choice j.
template <class T, int kHidden>
struct Combine {
  using Params = CombineParams;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerSm = 8;

  __device__ static void run(const Params& params) {
    const ExpertResults& results = params.results;
    const int warps_per_token = results.columns.tiles(Params::kChannelsPerWarp);
    const int lane = threadIdx.x % 32;
    const unsigned warp = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
    const int token = warp / warps_per_token;
    const int column = warp % warps_per_token * Params::kChannelsPerWarp + lane * kLaneChannels;
    const int channel = results.columns.first + column;
    release_next_kernel();
    if (token >= params.tokens) return;

    // The GEMMs ahead of us let us start only when all before them had ended.
    const int top_k = params.ids.top_k;
    const Choice mine = lane < top_k ? choice(params, token * top_k + lane) : Choice{-1, 0.0F};
    const float shared_weight =
        results.shared_weights == nullptr ? 1.0F : results.shared_weights[token];
    wait_for_previous_kernel();

    const bool inside = channel < kHidden;
    const auto load = [&](const void* rows, int row) {
      // Read once, so L2 should drop it before the rows that are still to come.
      const T* const from =
          static_cast<const T*>(rows) + column + int64_t{row} * results.columns.padded();
      return bit_cast<Chunk>(__ldcs(reinterpret_cast<const uint4*>(from)));
    };
    const auto shared_part = [&](int part) {
      const bool wanted = inside && part < results.shared_parts;
      return wanted ? load(results.shared, part * params.tokens + token) : Chunk{};
    };
    const Chunk first_shared = shared_part(0);
    float sums[kLaneChannels] = {};
    for (int first = 0; first < top_k; first += kInFlight) {
      Chunk chunks[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int row = __shfl_sync(~0U, mine.row, first + i);
        chunks[i] = inside && row >= 0 ? load(results.routed, row) : Chunk{};
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        add(sums, __shfl_sync(~0U, mine.weight, first + i), chunks[i]);
      }
    }
    add(sums, shared_weight, first_shared);
    for (int part = 1; part < results.shared_parts; ++part)
      add(sums, shared_weight, shared_part(part));
    if (inside) store(static_cast<T*>(params.y) + int64_t{token} * kHidden, channel, sums);
  }

 private:
  static constexpr int kLaneChannels = Params::kChannelsPerWarp / 32;
  static constexpr int kInFlight = 8;
  using Chunk = Vector<uint32_t, kLaneChannels / 2>;

  /// A skipped slot has no row and weight zero, whatever weight the caller gave it.
  struct Choice {
    int row;
    float weight;
  };

  __device__ static Choice choice(const Params& params, int slot) {
    if (params.ids[slot] < 0) return {-1, 0.0F};
    const int row = params.results.slot_rows == nullptr ? slot : params.results.slot_rows[slot];
    return {row, params.weights[slot]};
  }

  __device__ static void add(float (&sums)[kLaneChannels], float weight, const Chunk& chunk) {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const T value{static_cast<uint16_t>(chunk.values[i / 2] >> (i % 2 * 16))};
      sums[i] = fmaf(weight, to_float(value), sums[i]);
    }
  }

  __device__ static void store(T* row, int channel, const float (&sums)[kLaneChannels]) {
    if (kHidden % kLaneChannels == 0 && reinterpret_cast<uint64_t>(row) % sizeof(Chunk) == 0) {
      store_narrowed(true, row + channel, sums);
      return;
    }
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      if (channel + i < kHidden) row[channel + i] = from_float<T>(sums[i]);
    }
  }
};

}  // namespace expertile::device
