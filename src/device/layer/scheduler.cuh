// Cuts a schedule into tiles, and deals them to the blocks of a persistent kernel.
#pragma once

#include "device/gemm/config.hpp"
#include "device/gemm/tile_counter.cuh"
#include "device/layer/schedule.hpp"
#include "device/ptx/barrier.cuh"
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
template <TileConfig kConfig, int kStages>
class ExpertScheduler {
 public:
  __device__ explicit ExpertScheduler(const GemmParams& params)
      : routed_(params.schedule.routed),
        common_(params.schedule.common),
        pending_(params.schedule.pending),
        first_unit_(params.columns.first / kUnitRows),
        tiles_per_span_(params.columns.tiles(kConfig.rows())),
        common_spans_(common_.spans(kConfig.tokens)) {
    if (sorted() && pending_) wait_for_previous_kernel();
    spans_ = common_spans_ + (sorted() ? *routed_.listed_spans : routed_.slots);
  }

  __device__ void write_next(ExpertTile& slot) {
    const ExpertTile tile = next();
    if (elect_one_lane()) slot = tile;
  }

 private:
  __device__ ExpertTile next() {
    while (true) {
      // Sorted spans differ in size, and come with a counter.
      const int index = counter_.next(routed_.claimed_tiles);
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
    const int count = span_count(tokens, kConfig.tokens);
    const int pass = index / count;
    const int part = pass % common_.k_parts;
    const int first = span_start(tokens, count, kConfig.token_step, index % count);
    const int end = span_start(tokens, count, kConfig.token_step, index % count + 1);
    return {.work = {.rows = end - first,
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
  int spans_;
  TileCounter counter_;
};

}  // namespace expertile::device
