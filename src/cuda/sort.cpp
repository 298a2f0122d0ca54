#include "cuda/sort.hpp"

#include <algorithm>

#include "cuda/projection.hpp"

namespace expertile::cuda {
namespace {

constexpr int kNarrowestSpan = 8;

}  // namespace

jit::KernelSource sort_source() { return {"sort", "device/layer/sort.cuh", "Sort"}; }

SortedSlots::SortedSlots(Arena& arena, std::int64_t slots, int experts,
                         device::Schedule::Common common)
    : slots_(static_cast<int>(slots)),
      experts_(experts),
      common_(common),
      slot_rows_(arena.take<int>(slots)),
      row_tokens_(arena.take<int>(slots)),
      spans_(arena.take<device::Span>(most_spans(slots, experts, kNarrowestSpan))),
      listed_spans_(arena.take<int>(1)),
      counters_(arena.take<int>(counter_count(kNarrowestSpan))) {}

int SortedSlots::counter_count(int span_rows) const {
  return kMostGemms + common_.spans(span_rows) +
         static_cast<int>(most_spans(slots_, experts_, span_rows));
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
                            .most_span_rows = config.tokens,
                            .span_step = config.token_step,
                            .slot_rows = slot_rows_,
                            .row_tokens = row_tokens_,
                            .spans = spans_,
                            .listed_spans = listed_spans_,
                            .counters = counters_,
                            .counter_count = counter_count(config.tokens)},
         stream);
  return {.slots = slots_,
          .ids = ids,
          .spans = spans_,
          .listed_spans = listed_spans_,
          .row_tokens = row_tokens_,
          .claimed_tiles = counters_};
}

}  // namespace expertile::cuda
