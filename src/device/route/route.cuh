// From logits to experts and weights, as numeric/score.hpp defines them. The whole block brings
// its tokens' logits into shared memory; a team of lanes then routes each token.
#pragma once

#include "device/ptx/launch.cuh"
#include "device/route/groups.cuh"
#include "device/route/params.hpp"
#include "device/route/row.cuh"
#include "device/topk/bitonic.cuh"
#include "device/vector.cuh"
#include "numeric/score.hpp"

namespace expertile::device {

/// `Score` is a formula of the tile language, with its `kTailRate`. `Rounded` is float, or the type
/// that logits and scores are rounded to. `Bias` may be void.
template <RouteShape kShape, class Score, class Logit, class Rounded, class Bias,
          RouteExtras kExtras = RouteExtras{}>
struct Route {
  using Params = RouteParams;
  static constexpr int kThreads = kRouteThreads;
  static constexpr int kBlocksPerSm = kShape.items() > 16 ? 1 : kShape.run_lanes == 1 ? 4 : 3;

  static constexpr int kExperts = kShape.experts;
  static constexpr int kLanes = kShape.team_lanes;
  static constexpr int kItems = kShape.items();
  static constexpr int kSlots = kShape.run_lanes * kRunItems;
  static constexpr int kTokens = kShape.max_tokens_per_block();
  /// An odd multiple of the team's size, so that the teams of a warp use different banks.
  static constexpr int kPitch = (kItems + 1) * kLanes;
  static constexpr bool kHasBias = !kIsSame<Bias, void>;
  static constexpr bool kMeritIsLogit =
      Score::kTailRate > 0 && !kHasBias && kIsSame<Rounded, float>;
  static_assert(kTokens * kLanes % kWarpLanes == 0, "a warp's teams all need a row");

  struct Shared {
    float logits[kTokens][kPitch];
    union {
      uint32_t keys[kPitch];  ///< While groups are chosen.
      float scores[kPitch];
    } rows[kTokens];
    bool kept[kTokens][kShape.groups];
    uint16_t chosen[kTokens][kSlots];
  };

  /// What one lane knows of its experts. Padding has the lowest logit, and no score.
  struct Held {
    float logits[kItems];
    float scores[kItems];
    float biases[kItems];
  };

  static __device__ void run(const Params& params) {
    __shared__ Shared shared;
    const int64_t first_token = int64_t{blockIdx.x} * params.tokens_per_block;
    const int tokens = Smaller{}(params.tokens - first_token, int64_t{params.tokens_per_block});
    const int team = threadIdx.x / kLanes;
    // A warp's teams shuffle together, so those without a token route whatever is in their row.
    const bool warp_has_token = __any_sync(kAllLanes, team < tokens);
    wait_for_previous_kernel();
    release_next_kernel();

    Held held;
    if (warp_has_token) load_biases(held, params);
    if (params.parts == 1) {
      stage_logits(shared, params, first_token, tokens);
    } else if constexpr (kIsSame<Logit, float>) {
      if (params.parts <= kMostLogitParts / 4) {
        stage_sums<4>(shared, params, first_token, tokens);
      } else {
        stage_sums<1>(shared, params, first_token, tokens);
      }
    }
    __syncthreads();

    if constexpr (kExtras.shared_gate) gate_shared_expert(params, first_token, tokens);
    if (warp_has_token) {
      if constexpr (kExtras.logit_bias) add_logit_bias(shared.logits[team], params);
      score(held, shared.logits[team]);
      if constexpr (kShape.groups > 1) limit_groups(shared, held, params.top_groups, team);
      for_each_expert(
          [&](int i, int expert) { shared.rows[team].scores[expert] = held.scores[i]; });
      float scale = params.scale;
      if constexpr (kExtras.expert_table) {
        scale *= look_up(shared.chosen[team], params, first_token + team, team < tokens);
      } else {
        choose(shared.chosen[team], held, shared.kept[team]);
      }
      weigh(params, shared, team, first_token + team, team < tokens, scale);
      if (params.block_shares != nullptr) scale_scores_to_one(shared, team);
    }
    if (params.block_shares != nullptr) sum_shares(params, shared, tokens);
  }

 private:
  using Row = TeamRow<kExperts, kLanes>;

  static __device__ __forceinline__ int lane() { return Row::lane(); }

  /// Visits this lane's experts, and not its padding.
  template <class Visit>
  static __device__ __forceinline__ void for_each_expert(Visit visit) {
#pragma unroll
    for (int i = 0; i < Row::kItems; ++i) {
      if (Row::holds(i)) visit(i, Row::index(i));
    }
  }

  static __device__ __forceinline__ void load_biases(Held& held, const Params& params) {
    if constexpr (kHasBias) {
      for_each_expert([&](int i, int expert) {
        held.biases[i] =
            to_float(static_cast<const Bias*>(params.bias)[expert * params.bias_stride]);
      });
    }
  }

  static __device__ __forceinline__ const Logit* address_of(const Params& params, int64_t token,
                                                            int expert) {
    return static_cast<const Logit*>(params.logits) + token * params.row_stride +
           expert * params.stride;
  }

  /// Each team fetches its own row, with all its loads in flight at once.
  static __device__ __forceinline__ void stage_logits(Shared& shared, const Params& params,
                                                      int64_t first_token, int tokens) {
    const int team = threadIdx.x / kLanes;
    if (team >= tokens) return;
    const Logit* const first = address_of(params, first_token + team, lane());
    Logit loaded[kItems];
    for_each_expert([&](int i, int) { loaded[i] = first[i * kLanes * params.stride]; });
    for_each_expert([&](int i, int expert) { shared.logits[team][expert] = to_float(loaded[i]); });
  }

  /// A thread sums `kCount` neighbouring logits at a time, with the loads of all their parts in
  /// flight together. The rows of parts are aligned and padded.
  template <int kCount>
  static __device__ __forceinline__ void stage_sums(Shared& shared, const Params& params,
                                                    int64_t first_token, int tokens) {
    using Some = Vector<float, kCount>;
    constexpr int kPerRow = ceil_div(kExperts, kCount);
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < tokens * kPerRow; i += kThreads) {
      const int first = i % kPerRow * kCount;
      const Logit* part = address_of(params, first_token + i / kPerRow, first);
      Some loaded[kMostLogitParts / kCount];
#pragma unroll
      for (int p = 0; p < kMostLogitParts / kCount; ++p, part += params.part_stride) {
        loaded[p] = p < params.parts ? *reinterpret_cast<const Some*>(part) : Some{};
      }
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        float sum = 0.0F;
#pragma unroll
        for (const Some& some : loaded) sum += some.values[j];
        if (first + j < kExperts) shared.logits[i / kPerRow][first + j] = sum;
      }
    }
  }

  /// The last threads do this, since with few tokens they have no other work.
  static __device__ __forceinline__ void gate_shared_expert(const Params& params,
                                                            int64_t first_token, int tokens) {
    const int token = kThreads - 1 - threadIdx.x;
    if (token >= tokens) return;
    const Logit* const first = address_of(params, first_token + token, kExperts);
    float logit = 0.0F;
#pragma unroll 16
    for (int part = 0; part < params.parts; ++part) logit += first[part * params.part_stride];
    params.shared_weights[first_token + token] = shared_weight(logit);
  }

  static __device__ __forceinline__ void add_logit_bias(float* logits, const Params& params) {
    for_each_expert([&](int, int expert) { logits[expert] += params.logit_bias[expert]; });
    __syncwarp();
  }

  template <int kCount>
  static __device__ __forceinline__ float team_sum(const float (&values)[kCount]) {
    return TeamRow<kCount * kLanes, kLanes>::template reduce<true>(
        values, [](float a, float b) { return __fadd_rn(a, b); });
  }

  template <int kCount>
  static __device__ __forceinline__ float team_max(const float (&values)[kCount]) {
    float largest = values[0];
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, value);
    return reduce_team(largest, kLanes, [](float a, float b) { return fmaxf(a, b); });
  }

  static __device__ __forceinline__ void load_logits(Held& held, const float* logits) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) held.logits[i] = lowest<float>(), held.scores[i] = 0.0F;
    for_each_expert([&](int i, int expert) { held.logits[i] = round_to<Rounded>(logits[expert]); });
  }

  static __device__ __forceinline__ void score(Held& held, const float* logits) {
    load_logits(held, logits);
    float scores[Row::kItems];
    Score::template of<Row>(held.logits, scores);
    for_each_expert([&](int i, int) { held.scores[i] = round_to<Rounded>(scores[i]); });
  }

  template <bool kByLogit>
  static __device__ __forceinline__ uint32_t merit_key(const Held& held, int i) {
    if constexpr (kByLogit) return order_key(held.logits[i]);
    return order_key(kHasBias ? __fadd_rn(held.scores[i], held.biases[i]) : held.scores[i]);
  }

  static __device__ __forceinline__ void limit_groups(Shared& shared, const Held& held,
                                                      int top_groups, int team) {
    for_each_expert([&](int i, int expert) {
      shared.rows[team].keys[expert] =
          merit_key<(kMeritIsLogit && !kShape.groups_by_top2)>(held, i);
    });
    __syncwarp();
    choose_groups<kShape>(shared.kept[team], shared.rows[team].keys, top_groups, lane());
  }

  static __device__ __forceinline__ void choose(uint16_t* chosen, const Held& held,
                                                const bool* kept) {
    Run<uint32_t> runs[kItems / kRunItems] = {};
    for_each_expert([&](int i, unsigned expert) {
      const bool eligible = kShape.groups == 1 || kept[expert / (kExperts / kShape.groups)];
      runs[i / kRunItems].items[i % kRunItems] =
          Rank<uint32_t>::of(eligible ? merit_key<kMeritIsLogit>(held, i) : 0, expert);
    });
    BitonicTopK<uint32_t, kShape.run_lanes> top(runs[0]);
#pragma unroll
    for (int i = 1; i < kItems / kRunItems; ++i) top.offer(runs[i]);
    top.finish(kLanes, chosen);
  }

  /// Returns one, or NaN for a token that is not in the table.
  static __device__ __forceinline__ float look_up(uint16_t* chosen, const Params& params,
                                                  int64_t token, bool has_token) {
    const int64_t id = has_token ? token_id(params.token_ids, params.wide_token_ids, token) : 0;
    const bool is_listed = id >= 0 && id < params.table_rows;
    for (int slot = lane(); slot < params.top_k; slot += kLanes) {
      chosen[slot] = params.expert_table[(is_listed ? id : 0) * params.top_k + slot];
    }
    __syncwarp();
    return is_listed ? 1.0F : nanf("");
  }

  static __device__ __forceinline__ void weigh(const Params& params, const Shared& shared, int team,
                                               int64_t token, bool has_token, float scale) {
    constexpr int kOwned = ceil_div(kSlots, kLanes);
    int experts[kOwned];
    float weights[kOwned];
    float logits[kOwned];
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      const int slot = i * kLanes + lane();
      const bool used = slot < params.top_k;
      experts[i] = used ? shared.chosen[team][slot] : 0;
      weights[i] = used ? shared.rows[team].scores[experts[i]] : 0.0F;
      logits[i] = used ? round_to<Rounded>(shared.logits[team][experts[i]]) : lowest<float>();
    }
    if (params.renormalize) scale_to_one(weights, logits);
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      const int slot = i * kLanes + lane();
      if (!has_token || slot >= params.top_k) break;
      params.ids[token * params.top_k + slot] = experts[i];
      params.weights[token * params.top_k + slot] =
          weights[i] * scale * (kExtras.expert_scales ? params.expert_scales[experts[i]] : 1.0F);
    }
  }

  /// Scales a set of scores, which a team holds, to sum to one.
  template <int kCount>
  static __device__ __forceinline__ void scale_to_one(float (&scores)[kCount],
                                                      const float (&logits)[kCount]) {
    float sum = team_sum(scores);
    if constexpr (Score::kTailRate == 0) {
      sum = safe_divisor(sum);
    } else if (__any_sync(kAllLanes, sum < kVanishingScores)) {
      const float best_logit = team_max(logits);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        scores[i] = share_of(Score::kTailRate, scores[i], logits[i], sum, best_logit);
      }
      sum = team_sum(scores);
    }
#pragma unroll
    for (float& score : scores) score = quotient(score, sum);
  }

  static __device__ __forceinline__ void scale_scores_to_one(Shared& shared, int team) {
    Held held;
    load_logits(held, shared.logits[team]);
    for_each_expert([&](int i, int expert) { held.scores[i] = shared.rows[team].scores[expert]; });
    __syncwarp();
    scale_to_one(held.scores, held.logits);
    for_each_expert([&](int i, int expert) { shared.rows[team].scores[expert] = held.scores[i]; });
  }

  static __device__ __forceinline__ void sum_shares(const Params& params, const Shared& shared,
                                                    int tokens) {
    __syncthreads();
#pragma unroll 1
    for (int expert = threadIdx.x; expert < kExperts; expert += kThreads) {
      float sum = 0.0F;
#pragma unroll 1
      for (int token = 0; token < tokens; ++token) sum += shared.rows[token].scores[expert];
      params.block_shares[int64_t{blockIdx.x} * kExperts + expert] = sum;
    }
  }
};

}  // namespace expertile::device
