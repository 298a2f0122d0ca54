#include "cuda/grouped/plan.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/check.hpp"
#include "cuda/gemm/tiles.hpp"
#include "cuda/grouped/operands.hpp"

namespace expertile::cuda {
namespace {

using device::TileConfig;

// Fields: tokens, token step, warpgroups, units each, K blocks a stage, blocks an SM, weight warps,
// token warps.
constexpr Tiles kNvfp4Tiles{{{8, 8, 1, 1, 8, 2, 1, 1},
                             {32, 8, 2, 1, 4, 2, 1, 1},
                             {128, 16, 2, 1, 2, 1, 1, 1},
                             {176, 16, 2, 2, 2, 1, 1, 3}}};
constexpr Tiles kDenseTiles{{{8, 8, 1, 1, 2, 3, 1, 1},
                             {32, 8, 2, 1, 1, 2, 1, 1},
                             {128, 16, 2, 1, 2, 1, 1, 3},
                             {144, 16, 2, 2, 1, 1, 1, 3}}};

constexpr double kPrepareNanoseconds = 1000;
constexpr double kHandOverNanoseconds = 1000;  ///< Of saved sums, besides moving their bytes...
constexpr double kHelperNanoseconds = 400;     ///< ...and more for each block that saves some.
/// Blocks that split tiles are far apart on the line of tiles, and share little in L2.
constexpr double kMostSplitWaves = 4;

/// Blocks that split tiles read different parts of K at any one time, which costs traffic and
/// power.
constexpr double kSplitSlowdown = 1.14;
constexpr double kTileNanoseconds = 500;  ///< From one to the next, besides writing results.

/// The host cannot see a stack's offsets. Its groups are taken to have these shares of the mean, in
/// equal numbers: a plan that suits only an even load would meet a second wave of tiles.
constexpr std::array kStackLoads{0.5, 0.8, 1.0, 1.2, 1.5};

/// The tiles of a call under one configuration.
struct Work {
  double tiles = 0;
  double most_tiles = 0;  ///< However a stack's rows are shared out.
  double most_spans = 1;  ///< Of any group, as is the next.
  double most_stages = 1;
  double nanoseconds = 0;  ///< Of one SM, for all of them.
  double longest = 0;
  double shortest = std::numeric_limits<double>::infinity();
  double bytes = 0;      ///< That must pass through memory.
  double sum_bytes = 0;  ///< Of all their float32 sums.

  Work(const ops::GroupedGemmCall& call, const TileConfig& config, int span_rows) {
    for (const GemmGroup& group : call.groups) {
      const Shape& out = group.out.shape();
      if (out.product() == 0) continue;
      const int units = device::unit_count(static_cast<int>(out[-1]));
      const auto blocks = static_cast<double>(ceil_div(depth_of(group), device::kBlockK));
      const auto m = static_cast<double>(out[-2]);
      const double step = config.token_step;
      const double tiles_per_span = ceil_div(units, config.units());
      // `copies` matrices with `rows` rows of A each, which tiles round up to `padded`.
      const auto add = [&](double copies, double rows, double padded) {
        const double spans = std::ceil(rows / span_rows);
        const double count = copies * spans * tiles_per_span;
        const double sums = config.rows() * rows / spans * sizeof(float);
        const double each = blocks * block_nanoseconds(config, call.b, padded / spans) +
                            kTileNanoseconds / config.blocks_per_sm +
                            sums / 2 / kSmBytesPerNanosecond;
        tiles += count;
        most_spans = std::max(most_spans, spans);
        nanoseconds += count * each;
        longest = std::max(longest, each);
        shortest = std::min(shortest, each);
        bytes += copies * blocks * (units * unit_bytes(call.b) + rows * device::kTokenBlockBytes);
        sum_bytes += count * sums;
      };

      const auto copies = static_cast<double>(out.rank() == 3 ? out[0] : 1);
      const double parts =
          call.offsets != nullptr ? std::min(static_cast<double>(call.offsets->size()), m) : 0;
      if (parts > 1) {
        for (const double load : kStackLoads) {
          const double rows = std::max(1.0, load * m / parts);
          add(parts / kStackLoads.size(), rows, rows + step / 2);
        }
      } else {
        add(copies, m, std::ceil(m / step) * step);
      }
      most_tiles += (copies * std::ceil(m / span_rows) + parts) * tiles_per_span;
      most_stages = std::max(most_stages, std::ceil(blocks / config.stage_blocks));
    }
  }
};

/// Keeps the fastest of the plans that it is shown.
class Chooser {
 public:
  Chooser(const ops::GroupedGemmCall& call, const jit::GpuFacts& gpu)
      : call_(call),
        gpu_(gpu),
        // Where the preparing kernel runs in any case, counters cost nothing.
        counters_(arranges_a(call) ? 0 : kPrepareNanoseconds) {}

  void consider(const TileConfig& tile, int span_rows) {
    constexpr double kLongestLine = std::numeric_limits<int>::max() / 2.0;
    const Work work(call_, tile, span_rows);
    if (work.most_tiles > kLongestLine) return;
    const double sms = gpu_.multiprocessors;
    const double resident = sms * tile.blocks_per_sm;
    const auto keep_if_best = [&](Dealing dealing, double blocks, double busiest_sm, double extra) {
      if (tile.warpgroups == 1 && blocks <= sms) busiest_sm *= kLoneWarpgroupSlowdown;
      const double time =
          kernel_nanoseconds(busiest_sm, work.bytes, tile.stages(unit_bytes(call_.b)), gpu_) +
          extra;
      if (time >= least_) return;
      least_ = time;
      best_ = {tile, dealing, static_cast<int>(blocks), span_rows, work.most_spans == 1};
    };

    const bool one_wave = work.tiles <= resident;
    const double rounds = std::ceil(work.tiles / sms);
    keep_if_best(one_wave ? Dealing::kInTurn : Dealing::kClaimed,
                 std::min(work.most_tiles, resident),
                 std::max(rounds * work.nanoseconds / work.tiles,
                          work.longest + (rounds > 1 ? work.shortest : 0)),
                 one_wave ? 0 : counters_);

    if (work.tiles > kMostSplitWaves * resident ||
        work.most_tiles * work.most_stages * device::stage_cost(tile.tokens) > kLongestLine ||
        resident * tile.multiplier_threads() / 32 > device::Counters::kMostWarps) {
      return;
    }
    const double hand_over = work.sum_bytes / work.tiles / kSmBytesPerNanosecond;
    for (const double wanted : {2 * work.tiles, 4 * work.tiles, 8 * work.tiles, sms}) {
      const double blocks = std::min(wanted, resident);
      const double helpers = std::max(1.0, std::ceil(blocks / work.tiles) - 1);
      keep_if_best(Dealing::kSplit, blocks,
                   kSplitSlowdown * work.nanoseconds / blocks * std::ceil(blocks / sms),
                   counters_ + hand_over + kHandOverNanoseconds +
                       helpers * (hand_over + kHelperNanoseconds));
    }
  }

  const GroupedPlan& best() const { return best_; }

 private:
  const ops::GroupedGemmCall& call_;
  const jit::GpuFacts& gpu_;
  double counters_;
  GroupedPlan best_{};
  double least_ = std::numeric_limits<double>::infinity();
};

}  // namespace

Tiles grouped_tiles(UnitFormat b, bool b_packed, const jit::GpuFacts& gpu) {
  Tiles tiles = tiles_for(b, gpu, kNvfp4Tiles, kDenseTiles);
  if (b_packed) return tiles;
  for (TileConfig& tile : tiles) {
    // As stored, B or its scales come a few bytes at a time, which takes warps and registers.
    tile.weight_warps = 2;
    tile.tokens = std::min(tile.tokens, 144);
    tile.token_warps = std::min(tile.token_warps, 2);
  }
  return tiles;
}

GroupedPlan plan_grouped_gemm(const ops::GroupedGemmCall& call, const jit::GpuFacts& gpu) {
  Chooser chooser(call, gpu);
  for (const TileConfig& tile : grouped_tiles(call.b, call.b_packed, gpu)) {
    chooser.consider(tile, tile.tokens);
    if (call.offsets != nullptr || tile.tokens <= 32) continue;
    for (const int fewer : {32, 64}) {
      if (fewer < tile.tokens) chooser.consider(tile, tile.tokens - fewer);
    }
  }
  require(chooser.best().blocks > 0,
          "grouped_gemm: the products are too many or too large for one launch");
  return chooser.best();
}

}  // namespace expertile::cuda
