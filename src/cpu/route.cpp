#include "cpu/route.hpp"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>

#include "cpu/elements.hpp"
#include "numeric/order.hpp"
#include "numeric/score.hpp"

namespace expertile::cpu {
namespace {

/// Puts the best `count` ranks first, in order.
void bring_best_forward(std::span<std::uint64_t> ranks, int count) {
  std::ranges::partial_sort(ranks, ranks.begin() + count, std::greater());
}

void round_all(std::span<float> values, DType dtype) {
  with_float_type(dtype, [&]<class R>(R /*type*/) {
    for (float& value : values) value = round_to<R>(value);
  });
}

}  // namespace

Selector::Selector(int experts, const Routing& routing, const std::optional<Tensor>& bias)
    : experts_(experts),
      routing_(routing),
      score_(Evaluator::of(routing.score.formula(experts), best_kernels())),
      has_bias_(bias.has_value()) {
  for (int expert = 0; bias && expert < experts; ++expert) {
    bias_[expert] = float_at(bias->data(), bias->dtype(), expert * bias->strides()[0]);
  }
}

Selector::Selector(const ops::SelectorSpec& spec) : Selector(spec.experts, spec.routing, {}) {
  has_bias_ = !spec.bias.empty();
  std::ranges::copy(spec.bias, bias_.begin());
  logit_bias_ = spec.logit_bias;
  expert_scales_ = spec.expert_scales;
  expert_table_ = spec.expert_table;
}

void Selector::operator()(float* row, DType dtype, std::int32_t* ids, float* weights,
                          bool leaves_shares, std::int64_t token_id) const {
  const DType precision = routing_.precision == Precision::kInput ? dtype : DType::kFloat32;
  std::array<float, kMaxExperts> score_buffer;
  const std::span logits(row, experts_);
  const std::span scores = std::span(score_buffer).first(experts_);
  std::ranges::transform(logits, logit_bias_, row, std::plus());
  round_all(logits, precision);
  score_({row}, scores.data(), experts_);
  round_all(scores, precision);

  float scale = routing_.scale;
  if (expert_table_.empty()) {
    choose(logits, scores, precision == DType::kFloat32, ids);
  } else {
    scale *= look_up(token_id, ids);
  }

  std::array<float, kMaxTopK> chosen_logits;
  const std::span chosen(weights, routing_.top_k);
  for (int slot = 0; slot < routing_.top_k; ++slot) {
    chosen[slot] = scores[ids[slot]];
    chosen_logits[slot] = logits[ids[slot]];
  }
  if (routing_.renormalize)
    normalize(chosen, std::span(chosen_logits).first(chosen.size()), chosen);
  for (int slot = 0; slot < routing_.top_k; ++slot) {
    chosen[slot] = chosen[slot] * scale * (expert_scales_.empty() ? 1 : expert_scales_[ids[slot]]);
  }
  if (leaves_shares) normalize(scores, logits, logits);
}

void Selector::choose(std::span<const float> logits, std::span<const float> scores, bool exact,
                      std::int32_t* ids) const {
  std::array<std::uint64_t, kMaxExperts> buffer;
  const std::span ranks = std::span(buffer).first(experts_);
  const bool by_logit = ops::tail_rate(routing_.score) > 0 && !has_bias_ && exact;
  // Apart from the ranks, so that the compiler vectorises both loops.
  std::array<float, kMaxExperts> biased;
  if (!by_logit) std::ranges::transform(scores, bias_, biased.begin(), std::plus());
  const float* const merits = by_logit ? logits.data() : biased.data();
  for (std::size_t i = 0; i < ranks.size(); ++i) ranks[i] = rank_of(order_key(merits[i]), i);
  if (routing_.top_groups < routing_.groups) drop_groups(scores, ranks);
  bring_best_forward(ranks, routing_.top_k);
  for (int slot = 0; slot < routing_.top_k; ++slot) {
    ids[slot] = static_cast<std::int32_t>(index_of(ranks[slot]));
  }
}

float Selector::look_up(std::int64_t token_id, std::int32_t* ids) const {
  const bool is_listed = token_id >= 0 && token_id < std::ssize(expert_table_) / routing_.top_k;
  std::copy_n(&expert_table_[is_listed ? token_id * routing_.top_k : 0], routing_.top_k, ids);
  return is_listed ? 1 : std::numeric_limits<float>::quiet_NaN();
}

void Selector::normalize(std::span<const float> scores, std::span<const float> logits,
                         std::span<float> shares) const {
  const float tail_rate = ops::tail_rate(routing_.score);
  float sum = std::reduce(scores.begin(), scores.end());
  if (tail_rate > 0 && sum < kVanishingScores) {
    const float best_logit = std::ranges::max(logits);
    for (std::size_t i = 0; i < shares.size(); ++i) {
      shares[i] = share_of(tail_rate, scores[i], logits[i], sum, best_logit);
    }
    scores = shares;
    sum = std::reduce(shares.begin(), shares.end());
  }
  for (std::size_t i = 0; i < shares.size(); ++i) shares[i] = scores[i] / safe_divisor(sum);
}

void Selector::drop_groups(std::span<const float> scores, std::span<std::uint64_t> ranks) const {
  const int size = experts_ / routing_.groups;
  const bool top_two = routing_.group_rank == GroupRank::kTop2 && size > 1;
  const auto members_of = [&](std::size_t group) { return ranks.subspan(group * size, size); };
  const auto biased = [&](std::uint64_t rank) {
    return scores[index_of(rank)] + bias_[index_of(rank)];
  };

  std::array<std::uint64_t, kMaxExperts> buffer;
  const std::span groups = std::span(buffer).first(routing_.groups);
  for (int group = 0; group < routing_.groups; ++group) {
    const std::span members = members_of(group);
    bring_best_forward(members, top_two ? 2 : 1);
    const auto best_key = static_cast<std::uint32_t>(members[0] >> 32);
    groups[group] =
        rank_of(top_two ? order_key(biased(members[0]) + biased(members[1])) : best_key, group);
  }
  bring_best_forward(groups, routing_.top_groups);
  for (const std::uint64_t dropped : groups.subspan(routing_.top_groups)) {
    std::ranges::fill(members_of(index_of(dropped)), 0);
  }
}

void route(const Tensor& logits, const Routing& routing, const std::optional<Tensor>& bias,
           const Tensor& ids, const Tensor& weights) {
  const auto experts = static_cast<int>(logits.shape()[1]);
  const Selector selector(experts, routing, bias);
  const Shape& strides = logits.strides();
#pragma omp parallel for if (logits.size() >= kMinParallelLogits)
  for (std::int64_t token = 0; token < logits.shape()[0]; ++token) {
    std::array<float, kMaxExperts> row;
    for (int expert = 0; expert < experts; ++expert) {
      row[expert] =
          float_at(logits.data(), logits.dtype(), token * strides[0] + expert * strides[1]);
    }
    selector(row.data(), logits.dtype(), ids.data_as<std::int32_t>() + token * routing.top_k,
             weights.data_as<float>() + token * routing.top_k);
  }
}

}  // namespace expertile::cpu
