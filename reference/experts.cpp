#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numbers>
#include <numeric>
#include <variant>

#include "expertile/error.hpp"
#include "reference/reference.hpp"

namespace expertile::reference {
namespace {

std::int64_t count_of(const Projection& projection) {
  if (const auto* dense = std::get_if<Tensor>(&projection)) return dense->shape()[0];
  if (const auto* stack = std::get_if<QuantizedTensor>(&projection)) return stack->shape()[0];
  return std::ssize(std::get<std::vector<Weight>>(projection));
}

/// Several sums side by side, since one would wait for each addition in turn.
double dot(const double* a, const double* b, std::int64_t count) {
  constexpr int kSums = 16;
  std::array<double, kSums> sums{};
  for (; count >= kSums; count -= kSums, a += kSums, b += kSums) {
    for (int i = 0; i < kSums; ++i) sums[i] += a[i] * b[i];
  }
  return std::inner_product(a, a + count, b, std::reduce(sums.begin(), sums.end()));
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double activate(const Activation& activation, double gate, double up) {
  switch (activation.kind()) {
    case Activation::kSwiglu:
      return gate * sigmoid(gate) * up;
    case Activation::kGeglu:
      return gate * std::erfc(-gate / std::numbers::sqrt2) / 2 * up;
    case Activation::kGegluTanh: {
      const double inner = std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * std::pow(gate, 3));
      return gate * (1 + std::tanh(inner)) / 2 * up;
    }
    case Activation::kRelu2:
      return up < 0 ? 0 : up * up;
    case Activation::kClampedSwiglu: {
      const double limit = activation.clamp().limit;
      gate = std::min(gate, limit);
      return gate * sigmoid(activation.clamp().alpha * gate) *
             (std::clamp(up, -limit, limit) + activation.clamp().beta);
    }
    case Activation::kSitu: {
      const auto [gate_limit, up_limit] = activation.situ();
      return gate_limit * std::tanh(gate / gate_limit) * sigmoid(gate) * up_limit *
             std::tanh(up / up_limit);
    }
    case Activation::kCustom:
      break;
  }
  throw ValueError("the reference knows only the built-in activations");
}

/// One expert's projection of each row of `x`, which has `width` columns.
Values project(const Projection& projection, const std::optional<Tensor>& bias, std::int64_t expert,
               const Values& x, std::int64_t width) {
  Values y = product(x, values(projection, expert), width);
  const Values added = bias ? values((*bias)[expert]) : Values{0};
  for (std::size_t i = 0; i < y.size(); ++i) y[i] += added[i % added.size()];
  return y;
}

/// down(activation(gate x, up x)) for each row of `x`.
Values feed_forward(const ExpertWeights& weights, std::int64_t expert, const Values& x,
                    std::int64_t hidden) {
  if (x.empty()) return {};
  Values inner = project(weights.up, weights.biases.up, expert, x, hidden);
  const Values gate =
      weights.gate ? project(*weights.gate, weights.biases.gate, expert, x, hidden) : inner;
  std::ranges::transform(gate, inner, inner.begin(),
                         [&](double g, double u) { return activate(weights.activation, g, u); });
  return project(weights.down, weights.biases.down, expert, inner,
                 std::ssize(inner) / (std::ssize(x) / hidden));
}

/// An RMS norm of each row.
void normalize(Values& rows, const Values& weights, double epsilon) {
  const std::int64_t width = std::ssize(weights);
  for (double* row = rows.data(); row < rows.data() + rows.size(); row += width) {
    const double root = std::sqrt(dot(row, row, width) / static_cast<double>(width) + epsilon);
    for (std::int64_t i = 0; i < width; ++i) row[i] *= weights[i] / root;
  }
}

}  // namespace

Values product(const Values& a, const Values& b, std::int64_t k) {
  constexpr std::int64_t kCachedRows = 8;
  const std::int64_t m = std::ssize(a) / k;
  const std::int64_t n = std::ssize(b) / k;
  Values c(m * n);
#pragma omp parallel for schedule(dynamic) if (m * n * k > 1000000)
  for (std::int64_t first = 0; first < n; first += kCachedRows) {
    for (std::int64_t row = 0; row < m; ++row) {
      for (std::int64_t column = first; column < std::min(n, first + kCachedRows); ++column) {
        c[row * n + column] = dot(&a[row * k], &b[column * k], k);
      }
    }
  }
  return c;
}

Values experts(const ExpertWeights& weights, const Values& tokens, std::int64_t hidden,
               std::span<const double> ids, std::span<const double> id_weights) {
  Values y(tokens.size());
  if (y.empty()) return y;
  const std::int64_t top_k = std::ssize(ids) / (std::ssize(tokens) / hidden);

  std::map<std::int64_t, std::vector<std::int64_t>> slots_of_expert;
  const auto count = static_cast<double>(count_of(weights.up));
  for (std::int64_t slot = 0; slot < std::ssize(ids); ++slot) {
    if (ids[slot] >= 0 && ids[slot] < count)
      slots_of_expert[std::llround(ids[slot])].push_back(slot);
  }
  for (const auto& [expert, slots] : slots_of_expert) {
    Values gathered;
    for (const std::int64_t slot : slots) {
      const double weight = weights.weights_on_input ? id_weights[slot] : 1;
      for (std::int64_t i = 0; i < hidden; ++i) {
        gathered.push_back(weight * tokens[slot / top_k * hidden + i]);
      }
    }
    const Values results = feed_forward(weights, expert, gathered, hidden);
    for (std::int64_t row = 0; row < std::ssize(slots); ++row) {
      const double weight = weights.weights_on_input ? 1 : id_weights[slots[row]];
      for (std::int64_t i = 0; i < hidden; ++i) {
        y[slots[row] / top_k * hidden + i] += weight * results[row * hidden + i];
      }
    }
  }
  return y;
}

Values experts(const ExpertWeights& weights, const Tensor& x, const Tensor& ids,
               const Tensor& id_weights) {
  return experts(weights, values(x), x.shape()[-1], values(ids), values(id_weights));
}

Values layer(const LayerWeights& weights, const Tensor& x, const std::optional<Tensor>& ids) {
  const Routes routes = route(weights, x, ids);
  const std::int64_t hidden = x.shape()[-1];
  const Values chosen(routes.ids.begin(), routes.ids.end());
  Values y;
  if (const auto& latent = weights.latent) {
    const Values to_experts = values(latent->to_experts);
    const std::int64_t width = std::ssize(to_experts) / hidden;
    y = experts(weights.experts, product(values(x), to_experts, hidden), width, chosen,
                routes.weights);
    if (latent->norm) normalize(y, values(*latent->norm), latent->epsilon);
    y = product(y, values(latent->from_experts), width);
  } else {
    y = experts(weights.experts, values(x), hidden, chosen, routes.weights);
  }
  if (weights.shared) {
    const Values shared = feed_forward(*weights.shared, 0, values(x), hidden);
    const std::optional<Tensor>& gate = weights.router_extras.shared_gate;
    const Values logits = gate ? product(values(x), values(*gate), hidden) : Values();
    for (std::size_t i = 0; i < y.size(); ++i) {
      y[i] += shared[i] * (gate ? sigmoid(logits[i / hidden]) : 1);
    }
  }
  return y;
}

}  // namespace expertile::reference
