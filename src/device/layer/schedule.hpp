// The arguments of a layer's GEMMs. The host includes this too.
#pragma once

#include "device/gemm/layout.hpp"
#include "device/gemm/spans.hpp"
#include "device/layer/ids.hpp"

namespace expertile::device {

/// Consecutive rows of the output that belong to one expert, and fit in one tile.
struct alignas(16) Span {
  int expert;
  int first_row;
  int rows;
};

/// Which tokens meet which expert, and in which rows of the output. Either part may be empty.
struct Schedule {
  static constexpr int kRoutedBank = 0;
  static constexpr int kCommonBank = 1;

  /// Each slot meets the expert of its id, in one of the first `slots` rows.
  struct Routed {
    int slots = 0;
    ExpertIds ids{};
    /// From the sorting kernel. Null if sorting would not pay: slot i is then a span, in row i.
    const Span* spans = nullptr;
    const int* listed_spans = nullptr;
    const int* row_tokens = nullptr;
    int* claimed_tiles = nullptr;  ///< Starts at zero.
  } routed{};

  /// Every token meets each of `experts`, once for each of `k_parts` stretches of K, in row
  /// slots + (expert * k_parts + part) * tokens + token.
  struct Common {
    int tokens = 0;
    int experts = 0;
    int k_parts = 1;

    EXPERTILE_SHARED constexpr int spans(SpanRule rule) const {
      return rule.count(tokens) * experts * k_parts;
    }
  } common{};

  /// Whether the kernel just ahead in the stream may still be writing the routed part.
  bool pending = false;

  EXPERTILE_SHARED constexpr int rows() const {
    return routed.slots + common.tokens * common.experts * common.k_parts;
  }
};

/// The packed weights of some experts. Strides count bytes.
struct WeightBank {
  const uint8_t* data = nullptr;
  int64_t expert_stride = 0;
  int64_t unit_stride = 0;
  const float* global_scales = nullptr;  ///< Two for each expert: the rows of a pair may differ.
  int scale_stride = 0;                  ///< 1, or 0 if all the experts have the first one's.

  EXPERTILE_SHARED const uint8_t* unit(int expert, int index) const {
    return data + expert * expert_stride + index * unit_stride;
  }
};

/// Some columns of a GEMM's output, which are rows of its weights.
struct Columns {
  /// Of where they may start: no tile is wider.
  static constexpr int kAlignment = 256;

  int first = 0;
  int count = 0;

  EXPERTILE_SHARED constexpr int tiles(int width) const { return ceil_div(padded(), width); }
  /// The elements from one row of them to the next.
  EXPERTILE_SHARED constexpr int padded() const { return round_up(count, kBandRows); }
};

/// Lets a GEMM start on a span as soon as the GEMM ahead of it has finished that span.
struct Handover {
  int* finished_tiles = nullptr;  ///< For each span; starts at zero. Null if there is no handover.
  int awaited_tiles = 0;          ///< In a span; zero for the GEMM that is ahead.

  EXPERTILE_SHARED bool announces() const { return finished_tiles != nullptr && !awaits(); }
  EXPERTILE_SHARED bool awaits() const { return awaited_tiles > 0; }
};

struct GemmParams {
  Schedule schedule;
  Columns columns;
  Handover handover{};
  WeightBank banks[2];
  const void* tokens;
  void* out;
  bool weights_read_once;
  const float* row_scales = nullptr;  ///< For `Rescaled`: one for each row of the output.
  const float* biases = nullptr;      ///< For `Biased`: [experts][weight rows, with their padding].
};

}  // namespace expertile::device
