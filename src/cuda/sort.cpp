#include "cuda/sort.hpp"

#include <algorithm>

namespace expertile::cuda {
namespace {

/// No tile has a rule that gives more spans.
constexpr device::SpanRule kFinestRule{.most_rows = 8, .step = 8, .multiple = 2};

}  // namespace

jit::KernelSource sort_source() { return {"sort", "device/layer/sort.cuh", "Sort"}; }

SortedSlots::SortedSlots(Arena& arena, std::int64_t slots, int experts,
                         device::Schedule::Common common)
    : slots_(static_cast<int>(slots)),
      experts_(experts),
      common_(common),
      slot_rows_(arena.take<int>(slots)),
      row_tokens_(arena.take<int>(slots)),
      spans_(arena.take<device::Span>(kFinestRule.most_spans(slots_, experts))),
      listed_spans_(arena.take<int>(1)),
      counters_(arena.take<int>(counter_count(kFinestRule))) {}

int SortedSlots::counter_count(device::SpanRule rule) const {
  return kMostGemms + common_.spans(rule) + rule.most_spans(slots_, experts_);
}

device::Schedule::Routed SortedSlots::sort(const jit::Kernel& kernel, const device::ExpertIds& ids,
                                           const device::TileConfig& config, Stream stream) const {
  constexpr int kThreads = device::SortParams::kThreads;
  constexpr int kMostBlocks = 32;
  kernel({.blocks = std::min(ceil_div(slots_, kThreads), kMostBlocks),
          .threads = kThreads,
          .overlap_previous = true},
         device::SortParams{.ids = ids,
                            .slots = slots_,
                            .rule = config.span_rule(),
                            .slot_rows = slot_rows_,
                            .row_tokens = row_tokens_,
                            .spans = spans_,
                            .listed_spans = listed_spans_,
                            .counters = counters_,
                            .counter_count = counter_count(config.span_rule())},
         stream);
  return {.slots = slots_,
          .ids = ids,
          .spans = spans_,
          .listed_spans = listed_spans_,
          .row_tokens = row_tokens_,
          .claimed_tiles = counters_};
}

}  // namespace expertile::cuda
