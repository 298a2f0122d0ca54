#pragma once

#include "device/gemm/config.hpp"
#include "device/ptx/pin.cuh"

namespace expertile::device {

/// The first of a tile's tokens whose sums this thread holds.
__device__ __forceinline__ int first_token() {
  return static_cast<int>(thread_index_now() % 4 * 2);
}

/// A multiplier thread's sums for a tile. wgmma and mma.sync agree on their order: sum
/// 4 i + 2 r + j of a unit is that of row r of the thread's pair, and of token
/// first_token() + 8 i + j.
template <TileConfig kConfig>
struct Sums {
  static constexpr int kUnits = kConfig.units_each;

  float values[kUnits][kConfig.tokens / 2] = {};

  template <int kToken>
  __device__ __forceinline__ void clear_from() {
#pragma unroll
    for (auto& unit : values) {
#pragma unroll
      for (int i = 0; i < kConfig.tokens / 2; ++i) {
        if (i >= kToken / 2) unit[i] = 0;
        pin(unit[i]);
      }
    }
  }

  /// `scales` multiply the first and the second row of each pair.
  template <class Epilogue>
  __device__ __forceinline__ void store(const Epilogue& epilogue, int tokens, float2 scales) const {
    const int ahead = tokens - first_token();
#pragma unroll
    for (int i = 0; i < kConfig.tokens / 8; ++i) {
      // Seldom, so that work can overlap, and never in a rehearsal.
      if (i > 0 && i % 2 == 0 && 8U * i >= static_cast<unsigned>(tokens)) break;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        float scaled[2 * kUnits];
#pragma unroll
        for (int u = 0; u < kUnits; ++u) {
          scaled[2 * u] = values[u][4 * i + j] * scales.x;
          scaled[2 * u + 1] = values[u][4 * i + 2 + j] * scales.y;
        }
        epilogue.store(8 * i + j, 8 * i + j < ahead, scaled);
      }
    }
  }
};

}  // namespace expertile::device
