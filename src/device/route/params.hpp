// What the host tells the routing kernels.
#pragma once

#include "device/topk/run.hpp"

namespace expertile::device {

inline constexpr int kRouteThreads = 256;
/// The most parts of a logit, of K and of the router's weight, that the kernel sums.
inline constexpr int kMostLogitParts = 32;

/// What a routing kernel is compiled for. A team of lanes serves each token.
struct RouteShape {
  int experts;
  int groups;  ///< 1 when no group is dropped.
  bool groups_by_top2;
  int run_lanes;
  int team_lanes;

  /// Lane l of a team holds experts l, l + team_lanes, and so on: this many, with padding.
  EXPERTILE_SHARED constexpr int items() const {
    return round_up(ceil_div(experts, team_lanes), kRunItems);
  }

  EXPERTILE_SHARED constexpr int max_tokens_per_block() const {
    constexpr int kSharedLogits = 4096;
    const int by_memory = kSharedLogits / (items() * team_lanes);
    const int by_threads = kRouteThreads / team_lanes;
    return by_memory < by_threads ? by_memory : by_threads;
  }
};

/// What only some layers' routers do. Each has its fields at the end of `RouteParams`.
struct RouteExtras {
  bool logit_bias = false;
  bool expert_scales = false;
  bool expert_table = false;
  bool shared_gate = false;
};

struct RouteParams {
  /// Logit (t, e) is the sum over p of `logits[p * part_stride + t * row_stride + e * stride]`.
  const void* logits;
  int64_t part_stride;
  int64_t row_stride;
  int64_t stride;
  int parts;

  int tokens_per_block;
  int64_t tokens;
  const void* bias;
  int64_t bias_stride;
  int top_k;
  int top_groups;
  bool renormalize;
  float scale;

  int32_t* ids;
  float* weights;
  /// Null, or [blocks, E]: the sum over a block's tokens of their scores, scaled to sum to one.
  float* block_shares;

  const float* logit_bias;
  const float* expert_scales;
  const int32_t* expert_table;
  int64_t table_rows;
  const void* token_ids;
  bool wide_token_ids;    ///< int64, not int32.
  float* shared_weights;  ///< Gets the sigmoid of each token's logit E.
};

inline constexpr int kBalanceThreads = 1024;

struct BalanceParams {
  const int32_t* ids;
  const float* block_shares;
  int64_t blocks;
  int64_t tokens;
  int64_t tokens_before;
  int experts;
  int top_k;

  int64_t* tokens_per_expert;
  double* score_sums;
  float* balance_loss;
};

}  // namespace expertile::device
