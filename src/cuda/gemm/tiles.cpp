#include "cuda/gemm/tiles.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace expertile::cuda {
namespace {

using device::TileConfig;

// Each has room for two stages in the 100 KiB of an sm_86.
constexpr Tiles kPortableNvfp4Tiles{{{8, 8, 1, 1, 4, 2, 1, 1},
                                     {32, 8, 2, 1, 2, 2, 1, 1},
                                     {64, 16, 2, 1, 2, 1, 2, 2},
                                     {96, 16, 2, 2, 1, 1, 2, 2}}};
constexpr Tiles kPortableDenseTiles{{{8, 8, 1, 1, 1, 3, 1, 1},
                                     {32, 8, 2, 1, 1, 2, 2, 1},
                                     {64, 16, 2, 1, 1, 1, 2, 2},
                                     {96, 16, 2, 2, 1, 1, 2, 2}}};

// The model's unit of work is a fragment: 64 rows by 16 k, times a tile's tokens. Its constants are
// nanoseconds of one SM of an H100, fitted to what the programs in tools/ measure.
struct FragmentCost {
  double issue;
  double issue_per_token;
  double tensor_cores_per_token;
};
constexpr FragmentCost kWgmma{16, 0.16, 0.31};
constexpr FragmentCost kMma{14, 0.45, 0.55};
constexpr double kDecodePerFragment = 3;
constexpr double kRescalePerToken = 0.14;   ///< Of INT4 in groups of 32: one product in four.
constexpr double kThinTileSlowdown = 1.12;  ///< With one unit to a warpgroup, and one block.
constexpr double kTwinsShare = 0.85;  ///< Of the time for weights: each twin still receives all.
constexpr double kAchievableBandwidth = 0.92;

}  // namespace

TileConfig fitted(TileConfig config, const jit::GpuFacts& gpu) {
  if (!gpu.runs_wgmma()) config.main_loop = device::MainLoop::kPortable;
  config.sm_kib = gpu.shared_bytes_per_block / 1024 + 1;
  return config;
}

Tiles tiles_for(UnitFormat weights, const jit::GpuFacts& gpu, const Tiles& hopper_nvfp4,
                const Tiles& hopper_dense) {
  const bool quantized = is_quantized(weights.encoding);
  Tiles tiles = quantized ? hopper_nvfp4 : hopper_dense;
  if (!gpu.runs_wgmma()) tiles = quantized ? kPortableNvfp4Tiles : kPortableDenseTiles;
  for (TileConfig& tile : tiles) {
    tile = fitted(tile, gpu);
    // ptxas spills at 96 tokens for sm_120.
    if (quantized && gpu.compute_capability >= 120) tile.tokens = std::min(tile.tokens, 80);
    // Scales that meet the sums take registers, and FP8's codes take twice the room.
    if (is_int4(weights.encoding)) {
      const int joined_blocks = ceil_div(weights.group, device::kBlockK);
      const int on_hopper = weights.group < device::kBlockK ? 128 : 144;
      const int elsewhere = joined_blocks == 1 ? 80 : 64;
      tile.tokens = std::min(tile.tokens, gpu.runs_wgmma() ? on_hopper : elsewhere);
      tile.stage_blocks = round_up(tile.stage_blocks, joined_blocks);
    }
    if (weights.encoding != Encoding::kFp8) continue;
    tile.tokens = std::min(tile.tokens, 144);
    if (tile.blocks_per_sm > 1 || !gpu.runs_wgmma())
      tile.stage_blocks = ceil_div(tile.stage_blocks, 2);
  }
  return tiles;
}

std::string source_of(const TileConfig& config) {
  return fmt::format("TileConfig{{{}, {}, {}, {}, {}, {}, {}, {}, MainLoop::{}, {}, {}}}",
                     config.tokens, config.token_step, config.warpgroups, config.units_each,
                     config.stage_blocks, config.blocks_per_sm, config.weight_warps,
                     config.token_warps, config.on_hopper() ? "kHopper" : "kPortable",
                     config.sm_kib, config.twinned);
}

int unit_bytes(UnitFormat weights) {
  if (weights.to_fp8) return device::kNvfp4AsFp8UnitBytes;
  return device::unit_bytes(weights.encoding, weights.group);
}

jit::Launch gemm_launch(const TileConfig& config, UnitFormat weights, std::int64_t blocks) {
  return {.blocks = blocks,
          .threads = config.threads(),
          .shared_bytes = config.shared_bytes(unit_bytes(weights)),
          .cluster = config.cluster(),
          .overlap_previous = true};
}

double block_nanoseconds(const TileConfig& config, UnitFormat weights, double width) {
  const FragmentCost cost = config.on_hopper() ? kWgmma : kMma;
  width = std::clamp<double>(width, config.token_step, config.tokens);
  const double decode = is_quantized(weights.encoding) ? kDecodePerFragment : 0;
  const double per_token = cost.issue_per_token +
                           (is_int4(weights.encoding) ? kRescalePerToken * 32 / weights.group : 0);
  const double fragment =
      std::max(cost.issue + decode + per_token * width, cost.tensor_cores_per_token * width);
  const double bytes = (config.twinned ? kTwinsShare : 1) * config.units() * unit_bytes(weights) +
                       width * device::kTokenBlockBytes;
  const bool thin = config.on_hopper() && config.units_each == 1 && config.blocks_per_sm == 1;
  return std::max(
      (thin ? kThinTileSlowdown : 1) * config.units() * device::kStepsPerBlock * fragment,
      bytes / kSmBytesPerNanosecond);
}

double kernel_nanoseconds(double busiest_sm, double bytes, int stages_in_flight,
                          const jit::GpuFacts& gpu) {
  const double memory = 1e9 * bytes / (kAchievableBandwidth * gpu.bytes_per_second);
  // The longer of the two decides, and the other counts more the closer it comes and the fewer
  // bytes the pipeline has in flight.
  const double shorter = std::min(busiest_sm, memory);
  const double longer = std::max({busiest_sm, memory, 1.0});
  const double closeness = shorter / longer;
  return longer + shorter * closeness * closeness * 0.4 / stages_in_flight;
}

}  // namespace expertile::cuda
