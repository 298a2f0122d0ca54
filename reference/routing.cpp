#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "expertile/error.hpp"
#include "reference/reference.hpp"

namespace expertile::reference {
namespace {

using Row = std::span<const double>;

double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

/// Logarithms, because the ratios of scores are wanted even where the scores underflow.
Values log_scores(Row logits, Score score) {
  const double top = std::ranges::max(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - top);
  Values logs;
  for (const double x : logits) {
    switch (score.kind()) {
      case Score::kSoftmax:
        logs.push_back(x - top - std::log(total));
        break;
      case Score::kSigmoid:
        logs.push_back(-softplus(-x));
        break;
      case Score::kSqrtSoftplus:  // Far below zero, softplus is exp to the last place.
        logs.push_back((x < -40 ? x : std::log(softplus(x))) / 2);
        break;
      case Score::kCustom:
        throw ValueError("the reference knows only the built-in scores");
    }
  }
  return logs;
}

/// exp(logs), scaled to sum to one.
Values shares(Values logs) {
  const double top = std::ranges::max(logs);
  for (double& value : logs) value = std::exp(value - top);
  const double total = std::accumulate(logs.begin(), logs.end(), 0.0);
  for (double& value : logs) value /= total;
  return logs;
}

/// NaN first, then downwards.
bool ranks_before(double a, double b) { return !std::isnan(b) && (std::isnan(a) || a > b); }

std::vector<int> indices(int first, int count) {
  std::vector<int> result(count);
  std::iota(result.begin(), result.end(), first);
  return result;
}

/// The best `count` of `candidates`. Lowers `margin` to the gaps that decided it.
std::vector<int> best(std::vector<int> candidates, const Values& keys, int count, double& margin) {
  std::ranges::sort(candidates, [&](int a, int b) {
    return ranks_before(keys[a], keys[b]) || (!ranks_before(keys[b], keys[a]) && a < b);
  });
  for (int i = 0; i < count && i + 1 < std::ssize(candidates); ++i) {
    margin = std::fmin(margin, keys[candidates[i]] - keys[candidates[i + 1]]);
  }
  candidates.resize(count);
  return candidates;
}

std::vector<int> choose(const Values& keys, const Routing& routing, double& margin) {
  const int size = static_cast<int>(keys.size()) / routing.groups;
  Values group_keys;
  for (int group = 0; group < routing.groups; ++group) {
    Values members(keys.begin() + group * size, keys.begin() + (group + 1) * size);
    std::ranges::sort(members, ranks_before);
    const bool two = routing.group_rank == GroupRank::kTop2 && size > 1;
    group_keys.push_back(two ? members[0] + members[1] : members[0]);
  }
  std::vector<int> eligible;
  for (const int group : best(indices(0, routing.groups), group_keys, routing.top_groups, margin)) {
    std::ranges::copy(indices(group * size, size), std::back_inserter(eligible));
  }
  return best(eligible, keys, routing.top_k, margin);
}

Routes route_rows(Values logits, int experts, DType input, const Routing& routing,
                  const std::optional<Tensor>& bias, const std::optional<Tensor>& given_ids) {
  const DType precision = routing.precision == Precision::kInput ? input : DType::kFloat64;
  const Values biases = bias ? values(*bias) : Values(experts);
  const Values given = given_ids ? values(*given_ids) : Values();
  const std::int64_t tokens = std::ssize(logits) / experts;
  for (double& logit : logits) logit = rounded(logit, precision);

  Routes routes;
  routes.tokens_per_expert.resize(experts);
  Values share_sums(experts);
  for (std::int64_t token = 0; token < tokens; ++token) {
    const Values logs = log_scores(Row(logits).subspan(token * experts, experts), routing.score);
    const Values all_shares = shares(logs);
    Values scores(experts);
    Values keys(experts);
    for (int expert = 0; expert < experts; ++expert) {
      scores[expert] = rounded(std::exp(logs[expert]), precision);
      keys[expert] = scores[expert] + biases[expert];
      share_sums[expert] += all_shares[expert];
    }

    double& margin = routes.margins.emplace_back(std::numeric_limits<double>::infinity());
    std::vector<int> ids = choose(keys, routing, margin);
    if (given_ids) std::copy_n(given.begin() + token * routing.top_k, routing.top_k, ids.begin());

    Values weights;
    Values chosen_logs;
    for (const int id : ids) {
      routes.ids.push_back(id);
      ++routes.tokens_per_expert.at(id);
      weights.push_back(scores[id]);
      chosen_logs.push_back(logs[id]);
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    if (routing.renormalize) {
      for (double& weight : weights) weight /= total;
      if (total < std::numeric_limits<double>::min()) weights = shares(chosen_logs);
    }
    for (const double weight : weights) routes.weights.push_back(weight * routing.scale);
  }

  for (int expert = 0; expert < experts && tokens > 0; ++expert) {
    const double load = static_cast<double>(routes.tokens_per_expert[expert]) /
                        static_cast<double>(routes.ids.size());
    routes.balance_loss += experts * load * share_sums[expert] / static_cast<double>(tokens);
  }
  return routes;
}

}  // namespace

Routes route(const Tensor& logits, const Routing& routing, const std::optional<Tensor>& bias) {
  return route_rows(values(logits), static_cast<int>(logits.shape()[-1]), logits.dtype(), routing,
                    bias, {});
}

Routes route(const LayerWeights& weights, const Tensor& x, const std::optional<Tensor>& ids) {
  const Shape& shape = weights.router_weight.shape();
  const RouterExtras& extras = weights.router_extras;
  if (extras.expert_table && !ids) throw ValueError("the reference needs the ids from the table");
  Values logits = product(values(x), values(weights.router_weight), shape[1]);
  const Values added = extras.logit_bias ? values(*extras.logit_bias) : Values{0};
  for (std::size_t i = 0; i < logits.size(); ++i) logits[i] += added[i % added.size()];
  Routes routes = route_rows(logits, static_cast<int>(shape[0]), x.dtype(), weights.routing,
                             weights.router_bias, ids);
  const Values scales = extras.expert_scales ? values(*extras.expert_scales) : Values(shape[0], 1);
  for (std::size_t i = 0; i < routes.ids.size(); ++i) routes.weights[i] *= scales[routes.ids[i]];
  return routes;
}

}  // namespace expertile::reference
