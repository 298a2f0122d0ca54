// What the sweeps share.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <string>
#include <thread>

#include "cuda/gemm/tiles.hpp"

namespace expertile::tools {

/// The fields of a TileConfig, up to `token_warps`, then 1 for the portable main loop or 2 for
/// twins.
using TileFields = std::array<int, 9>;

inline device::TileConfig tile_of(const TileFields& fields, const jit::Gpu& gpu) {
  const auto [tokens, step, warpgroups, units, blocks, per_sm, weight_warps, token_warps, kind] =
      fields;
  device::TileConfig tile{tokens, step,   warpgroups,   units,
                          blocks, per_sm, weight_warps, token_warps};
  if (kind == 1) tile.main_loop = device::MainLoop::kPortable;
  tile.twinned = kind == 2;
  return cuda::fitted(tile, gpu.facts());
}

inline std::string label(const device::TileConfig& tile) {
  return fmt::format("{}x{}{}", tile.rows(), tile.tokens, tile.twinned ? "x2" : "");
}

/// The time of `run(call, stream)` for one of `calls`, in the median replay of a graph of them all.
template <class Calls, class Run>
double rested_microseconds(const jit::Gpu& gpu, const Calls& calls, Run run) {
  std::this_thread::sleep_for(std::chrono::milliseconds(15));
  std::vector<double> seconds = gpu.time_graph(3, [&](Stream stream) {
    for (const auto& call : calls) run(call, stream);
  });
  std::ranges::sort(seconds);
  return 1e6 * seconds[1] / static_cast<double>(calls.size());
}

}  // namespace expertile::tools
