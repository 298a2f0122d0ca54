#include "cuda/plan.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "cuda/gemm/tiles.hpp"

namespace expertile::cuda {
namespace {

using device::TileConfig;

// Fields: tokens, token step, warpgroups, units each, K blocks a stage, blocks an SM, weight warps,
// token warps. With a few tokens latency is all, and that of mma.sync and cp.async is the lower.
constexpr Tiles kNvfp4Tiles{{{8, 8, 1, 1, 4, 2, 1, 1, device::MainLoop::kPortable},
                             {32, 8, 2, 1, 4, 2, 1, 1},
                             {96, 16, 2, 2, 2, 1, 1, 3},
                             {144, 16, 2, 2, 2, 1, 1, 3}}};
constexpr Tiles kDenseTiles{{{8, 8, 1, 1, 2, 3, 1, 1},
                             {32, 8, 2, 1, 1, 2, 1, 1},
                             {96, 16, 2, 1, 2, 1, 1, 3},
                             {144, 16, 2, 2, 1, 1, 1, 3}}};
constexpr Tiles kFp8Tiles{{{8, 8, 1, 1, 4, 2, 1, 1},
                           {32, 8, 2, 1, 1, 2, 1, 1},
                           {96, 16, 2, 2, 1, 1, 1, 3},
                           {144, 16, 2, 2, 1, 1, 1, 3}}};

// Nanoseconds on an H100, fitted to what tools/tile_sweep measures.
constexpr double kSortNanoseconds = 3500;
constexpr double kClaimNanoseconds = 2000;  ///< The least from one of a block's tiles to the next.
constexpr double kEpilogueNanoseconds = 3;  ///< For each unit and token of a tile.
constexpr double kStartNanoseconds = 14;    ///< For each token that a tile may have: cold code.
/// Of a tile, for each token that it has room for and lacks: the gather still spends instructions.
constexpr double kAbsentTokenShare = 0.00025;
constexpr int kMostUsefulStages = 6;
/// Of a chain of two tiles, which seldom share their SMs from start to end.
constexpr double kChainShare = 0.92;
constexpr double kSmallCopySlowdown = 1.12;  ///< Of memory, without bulk copies.

/// Some experts' share of a batch, on average.
struct Spans {
  double experts = 0;  ///< Whose weights are read.
  double count = 0;
  double rows = 0;

  Spans operator+(const Spans& other) const {
    return {experts + other.experts, count + other.count, rows + other.rows};
  }
};

/// Of some experts that a token is equally likely to choose: those that get a token, and the mean
/// and deviation of their loads.
struct Equals {
  double active = 0;
  double mean = 0;
  double deviation = 0;

  Equals(double experts, double choices, double tokens) {
    if (choices <= 0) return;
    const double miss = std::max(0.0, 1 - choices / experts);
    active = experts * (1 - std::pow(miss, tokens));
    mean = tokens * choices / active;
    deviation = std::sqrt(std::max(0.0, mean - 1) * miss);
  }

  /// Five quantiles of a normal distribution stand for the loads.
  Spans spans(device::SpanRule rule) const {
    constexpr std::array kQuantiles{-1.4, -0.55, 0.0, 0.55, 1.4};
    double count = 0;
    for (const double z : kQuantiles) {
      count += rule.count(static_cast<int>(std::max(1.0, std::ceil(mean + z * deviation))));
    }
    return {active, active * count / kQuantiles.size(), active * mean};
  }
};

/// A way in which tokens may be routed. The host cannot see which it is.
struct Habit {
  double likelihood;
  Equals hot;
  Equals others;
};

/// Evenly, or such that one expert in twenty gets ten times the mean load and half get none.
std::array<Habit, 2> habits_of(const Load& load) {
  constexpr double kSkewed = 0.3;
  const auto tokens = static_cast<double>(load.tokens);
  const double experts = load.experts;
  const double choices = load.top_k;
  const double hot = std::max(experts / 20, 1.0);
  const double hot_choices = std::min(10 * choices / experts, 1.0) * hot;
  return {{{1 - kSkewed, {0, 0, tokens}, {experts, choices, tokens}},
           {kSkewed,
            {hot, hot_choices, tokens},
            {std::max(experts / 2 - hot, choices), choices - hot_choices, tokens}}}};
}

/// A GEMM's part in a handover, in which the second fills the SMs that the first leaves idle.
enum class Handover : std::uint8_t { kNone, kFirst, kSecond };

/// In nanoseconds.
struct GemmTime {
  double whole;
  double tile;           ///< From its start to its end, on an SM full of blocks.
  double last_wave_end;  ///< Zero if there is only one wave.
};

GemmTime gemm_time(const TileConfig& config, const WeightShape& shape, const Spans& spans,
                   bool sorted, Handover handover, const jit::GpuFacts& gpu) {
  const double tiles = spans.count * ceil_div(shape.units(), config.units());
  const double width =
      std::min<double>(spans.rows / spans.count + config.token_step / 2.0, config.tokens);
  const double work = shape.k_blocks() * block_nanoseconds(config, shape.format, width) *
                          (1 + kAbsentTokenShare * (config.tokens - width)) +
                      kEpilogueNanoseconds * config.units() * width;
  const double tile = std::max(work, sorted ? kClaimNanoseconds / config.blocks_per_sm : 0);
  const double sms = gpu.multiprocessors;
  const int stages = config.stages(unit_bytes(shape.format)) * config.blocks_per_sm;
  const double bytes = spans.experts * static_cast<double>(shape.bytes()) *
                       (config.on_hopper() ? 1 : kSmallCopySlowdown);
  const double steady =
      kernel_nanoseconds(tiles / sms * tile, bytes, std::min(stages, kMostUsefulStages), gpu);

  const double resident = sms * config.blocks_per_sm;
  const double last_tiles = tiles - (std::ceil(tiles / resident) - 1) * resident;
  // Blocks that start as others end are not spread over the SMs.
  const double sharing =
      handover == Handover::kSecond ? config.blocks_per_sm : std::ceil(last_tiles / sms);
  const double last_wave =
      tile * std::max(sharing, config.warpgroups == 1 ? kLoneWarpgroupSlowdown : 1);
  const bool filled = handover == Handover::kFirst && tiles > resident;
  const double idle = filled ? 0 : std::max(0.0, last_wave - steady * last_tiles / tiles);
  const double latency = tile * config.blocks_per_sm;
  return {kStartNanoseconds * config.tokens + steady + idle, latency,
          tiles > resident ? steady * (1 - last_tiles / tiles) + latency : 0};
}

double both_nanoseconds(const TilePair& tiles, const Plan& plan, const Load& load,
                        const Spans& spans, const jit::GpuFacts& gpu) {
  const GemmTime gate_up = gemm_time(tiles.gate_up, load.gate_up, spans, plan.sorts,
                                     plan.hands_over ? Handover::kFirst : Handover::kNone, gpu);
  const GemmTime down = gemm_time(tiles.down, load.down, spans, plan.sorts,
                                  plan.hands_over ? Handover::kSecond : Handover::kNone, gpu);
  // However well the SMs are filled, the last span must pass through both in turn.
  const double chain = plan.hands_over ? kChainShare * (gate_up.last_wave_end + down.tile) : 0;
  return std::max(gate_up.whole + down.whole, chain);
}

}  // namespace

std::vector<TilePair> candidate_tiles(const WeightShape& gate_up, const WeightShape& down,
                                      const jit::GpuFacts& gpu) {
  const auto tiles = [&](const WeightShape& shape) {
    return tiles_for(shape.format, gpu, shape.format.to_fp8 ? kFp8Tiles : kNvfp4Tiles, kDenseTiles);
  };
  std::vector<TilePair> pairs(kNvfp4Tiles.size());
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    TilePair& pair = pairs[i] = {tiles(gate_up)[i], tiles(down)[i]};
    pair.gate_up.tokens = pair.down.tokens = std::min(pair.gate_up.tokens, pair.down.tokens);
  }
  // Only 16-bit weights ask more of L2 than it can give.
  if (gpu.runs_wgmma() && !is_quantized(gate_up.format.encoding) &&
      !is_quantized(down.format.encoding)) {
    TilePair twins = pairs.back();
    twins.gate_up.twinned = twins.down.twinned = true;
    pairs.push_back(twins);
  }
  return pairs;
}

Plan choose_plan(std::span<const TilePair> candidates, const Load& load, const jit::GpuFacts& gpu) {
  const std::array habits = habits_of(load);
  const auto tokens = static_cast<double>(load.tokens);
  const double slots = tokens * load.top_k;
  const double common = load.common_experts;

  Plan best{};
  double least = std::numeric_limits<double>::infinity();
  const auto consider = [&](std::size_t index, bool sorts) {
    // The sort zeroes the counters, and fp8 has another kernel between the two.
    const Plan plan{index, sorts,
                    sorts && gpu.compute_capability >= 90 && !load.down.format.to_fp8};
    const TilePair& tiles = candidates[plan.tiles];
    const device::SpanRule rule = tiles.down.span_rule();
    const Spans common_spans{common, common * rule.count(static_cast<int>(load.tokens)),
                             common * tokens};
    double time = sorts ? kSortNanoseconds : 0;
    for (const auto& [likelihood, hot, others] : habits) {
      const Spans spans = common_spans + (sorts ? hot.spans(rule) + others.spans(rule)
                                                : Spans{slots, slots, slots});
      time += likelihood * both_nanoseconds(tiles, plan, load, spans, gpu);
    }
    if (time < least) {
      least = time;
      best = plan;
    }
  };
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    // Only the sort pairs spans for twins.
    if ((i == 0 && !candidates[i].down.twinned) || load.top_k == 0) consider(i, false);
    if (load.top_k > 0) consider(i, true);
  }
  return best;
}

}  // namespace expertile::cuda
