// How rows of tokens are cut into tiles. The host includes this too.
#pragma once

#include "numeric/basics.hpp"

namespace expertile::device {

/// What the main loop needs to know of a tile.
struct alignas(16) TileWork {
  /// The `rows` of a tile with no stages, whose epilogue runs in full and stores nothing. That
  /// brings its instructions into the cache while the block has nothing else to do.
  static constexpr int kRehearsal = -1;

  int rows;  ///< Its tokens: zero when there are no more tiles.
  int first_stage;
  int end_stage;
  int k_blocks;  ///< Of the whole matrix.
};

// A GPU divides in software, and signs would double the instructions.

/// The spans into which `rows` rows are cut.
EXPERTILE_SHARED constexpr int span_count(uint32_t rows, uint32_t most_rows) {
  return static_cast<int>(ceil_div(rows, most_rows));
}

/// Where span `index` of `count` starts: they are as even as multiples of `step` can be.
EXPERTILE_SHARED constexpr int span_start(uint32_t rows, uint32_t count, uint32_t step,
                                          uint32_t index) {
  const uint32_t steps = ceil_div(rows, step);
  const uint32_t longer = steps % count;
  const uint32_t start = (steps / count * index + (index < longer ? index : longer)) * step;
  return static_cast<int>(start < rows ? start : rows);
}

/// How a layer cuts each expert's rows.
struct SpanRule {
  int most_rows;
  int step;
  int multiple = 1;  ///< Of an expert's count of spans.

  struct Rows {
    int first;
    int count;
  };

  EXPERTILE_SHARED constexpr int count(int rows) const {
    return span_count(rows, most_rows * multiple) * multiple;
  }

  /// If there are too few rows for two spans, both get them all, and write the same results.
  EXPERTILE_SHARED constexpr Rows span(int rows, int count, int index) const {
    const int first = span_start(rows, count, step, index);
    if (multiple > 1 && first == rows) return {0, rows};
    return {first, span_start(rows, count, step, index + 1) - first};
  }

  /// An upper bound on the spans of all the experts, however the rows are shared among them.
  EXPERTILE_SHARED constexpr int most_spans(int rows, int experts) const {
    const int sets = experts + rows / (most_rows * multiple);
    return (sets < rows ? sets : rows) * multiple;
  }
};

struct TilePlace {
  int span;
  int stretch;  ///< Of the weights' rows.
};

/// Tiles with neighbouring indices, which run at one time, cover a few spans by a few stretches of
/// weights, and so share both in L2. If the spans are even in number, tiles 2 i and 2 i + 1 have
/// the same stretch.
EXPERTILE_SHARED constexpr TilePlace place_of_tile(uint32_t index, uint32_t spans,
                                                   uint32_t tiles_per_span) {
  constexpr uint32_t kPatchSpans = 8;
  const uint32_t first = index / (kPatchSpans * tiles_per_span) * kPatchSpans;
  const uint32_t patch_spans = spans - first < kPatchSpans ? spans - first : kPatchSpans;
  const uint32_t within = index - first * tiles_per_span;
  return {static_cast<int>(first + within % patch_spans), static_cast<int>(within / patch_spans)};
}

}  // namespace expertile::device
