// Cuts a schedule into tiles, and deals them to the blocks of a persistent kernel.
#pragma once

#include "device/gemm/config.hpp"
#include "device/gemm/tile_counter.cuh"
#include "device/layer/schedule.hpp"
#include "device/ptx/copy.cuh"
#include "device/ptx/launch.cuh"

namespace expertile::device {

/// One span of tokens times some units of one expert, over a stretch of K.
struct ExpertTile {
  TileWork work;
  int span;
  int bank;
  int expert;
  int first_unit;
  int first_row;
  int first_token;  ///< Of consecutive tokens, or -1 if the schedule's `row_tokens` lists them.
};

/// For a matrix whose K takes `kStages` stages.
template <TileConfig kConfig, int kStages, bool kRehearses>
class ExpertScheduler {
 public:
  __device__ explicit ExpertScheduler(const GemmParams& params)
      : routed_(params.schedule.routed),
        common_(params.schedule.common),
        pending_(params.schedule.pending),
        first_unit_(params.columns.first / kUnitRows),
        tiles_per_span_(params.columns.tiles(kConfig.rows())),
        common_spans_(common_.spans(kConfig.span_rule())) {
    if (sorted() && pending_) prefetch_first_tile(params);
  }

  __device__ void write_next(ExpertTile& slot) {
    const ExpertTile tile = kRehearses && !rehearsed_ ? rehearsal() : next();
    rehearsed_ = true;
    if (elect_one_lane()) slot = tile;
  }

 private:
  /// Memory is idle while tokens are routed and sorted. If many experts will be used, the first
  /// spans are probably those of the first experts, and a read of this much takes about as long.
  __device__ void prefetch_first_tile(const GemmParams& params) const {
    constexpr uint32_t kBytes = 8 << 20;
    const int experts = routed_.ids.experts;
    if (4 * routed_.slots < experts || blockIdx.x >= experts * tiles_per_span_) return;
    const auto [expert, stretch] = place_of_tile(blockIdx.x, experts, tiles_per_span_);
    const int lane = threadIdx.x % 32;
    const int unit = stretch * kConfig.units() + lane;
    if (lane >= kConfig.units() || unit >= unit_count(params.columns.count)) return;
    const WeightBank& bank = params.banks[Schedule::kRoutedBank];
    const int64_t share = kBytes / (gridDim.x * kConfig.units()) / 128 * 128;
    prefetch_to_l2(bank.unit(expert, unit), min(share, bank.unit_stride),
                   CachePolicy::evict_first());
  }

  __device__ ExpertTile rehearsal() const {
    return {.work = {.rows = TileWork::kRehearsal},
            .bank = routed_.slots > 0 ? Schedule::kRoutedBank : Schedule::kCommonBank};
  }

  __device__ ExpertTile next() {
    if (spans_ < 0) {
      if (sorted() && pending_) wait_for_previous_kernel();
      spans_ = common_spans_ + (sorted() ? *routed_.listed_spans : routed_.slots);
    }
    while (true) {
      // Sorted spans differ in size, and come with a counter. Twins must stay side by side.
      const int index = counter_.next(kConfig.twinned ? nullptr : routed_.claimed_tiles);
      if (index >= spans_ * tiles_per_span_) return {};
      const auto [span, stretch] = place_of_tile(index, spans_, tiles_per_span_);
      ExpertTile tile =
          span < common_spans_ ? common_span(span) : routed_span(span - common_spans_);
      tile.span = span;
      tile.first_unit = first_unit_ + stretch * kConfig.units();
      if (tile.expert >= 0) return tile;
    }
  }

  __device__ bool sorted() const { return routed_.spans != nullptr; }

  __device__ ExpertTile routed_span(int index) const {
    // No sooner, so that the shared expert's weights are on their way while tokens are routed.
    if (pending_) wait_for_previous_kernel();
    const Span span = sorted() ? routed_.spans[index] : Span{routed_.ids[index], index, 1};
    return {.work = {.rows = span.rows, .end_stage = kStages},
            .bank = Schedule::kRoutedBank,
            .expert = span.expert,
            .first_row = span.first_row,
            .first_token = sorted() ? -1 : index / routed_.ids.top_k};
  }

  __device__ ExpertTile common_span(int index) const {
    const int tokens = common_.tokens;
    const int count = kConfig.span_rule().count(tokens);
    const int pass = index / count;
    const int part = pass % common_.k_parts;
    const auto [first, rows] = kConfig.span_rule().span(tokens, count, index % count);
    return {.work = {.rows = rows,
                     .first_stage = kStages * part / common_.k_parts,
                     .end_stage = kStages * (part + 1) / common_.k_parts},
            .bank = Schedule::kCommonBank,
            .expert = pass / common_.k_parts,
            .first_row = routed_.slots + pass * tokens + first,
            .first_token = first};
  }

  const Schedule::Routed& routed_;
  const Schedule::Common& common_;
  bool pending_;
  int first_unit_;
  int tiles_per_span_;
  int common_spans_;
  int spans_ = -1;  ///< Not known until the sort has ended.
  bool rehearsed_ = false;
  TileCounter counter_;
};

}  // namespace expertile::device
