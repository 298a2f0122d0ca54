#include "expertile/experts.hpp"

#include <algorithm>
#include <array>
#include <span>

#include "api/backend.hpp"
#include "api/batches.hpp"
#include "api/matrices.hpp"
#include "base/check.hpp"
#include "ops/argument.hpp"
#include "ops/floats.hpp"

namespace expertile {
namespace {

using ops::Argument;

/// Where strided inputs are straightened.
struct Staging {
  void* x;
  void* ids;
  void* weights;

  Staging(Arena& arena, const ops::ExpertsKernel& kernel, std::int64_t tokens, int top_k)
      : x(api::take_token_buffer(arena, kernel, tokens)),
        ids(arena.take<std::int64_t>(tokens * top_k)),
        weights(arena.take<float>(tokens * top_k)) {}
};

/// [E, parts, rows], with zeros for a part that has no bias.
std::vector<float> joined_biases(std::span<const std::optional<Tensor>> parts, int experts,
                                 std::int64_t rows, Stream stream) {
  std::vector<float> joined;
  for (std::size_t part = 0; part < parts.size(); ++part) {
    const std::optional<Tensor>& bias = parts[part];
    if (!bias) continue;
    joined.resize(experts * parts.size() * rows);
    const std::vector<float> values = ops::floats_of(*bias, stream);
    for (int expert = 0; expert < experts; ++expert) {
      std::copy_n(&values[expert * rows], rows, &joined[(expert * parts.size() + part) * rows]);
    }
  }
  return joined;
}

}  // namespace

Experts::Experts(const ExpertWeights& weights, const ExpertsOptions& options) {
  const ops::ExpertsSpec spec = ops::describe_experts(weights, options);
  const ops::Backend& backend = api::backend_of(spec.device);
  const Stream stream = options.stream;
  const std::array input_biases{weights.biases.gate, weights.biases.up};
  const ops::ExpertMatrices matrices{
      weights.gate ? api::split("gate", *weights.gate, spec.device, stream)
                   : std::vector<ops::Matrix>(),
      api::split("up", weights.up, spec.device, stream),
      api::split("down", weights.down, spec.device, stream),
      joined_biases(std::span(input_biases).last(spec.input_matrices()), spec.experts,
                    spec.intermediate, stream),
      joined_biases({&weights.biases.down, 1}, spec.experts, spec.hidden, stream)};
  kernel_ = backend.build_experts(spec, matrices, stream);
}

int Experts::count() const { return kernel_->spec().experts; }
std::int64_t Experts::hidden_size() const { return kernel_->spec().hidden; }
std::int64_t Experts::intermediate_size() const { return kernel_->spec().intermediate; }
const Activation& Experts::activation() const { return kernel_->spec().activation; }
Device Experts::device() const { return kernel_->spec().device; }
std::size_t Experts::weight_bytes() const { return kernel_->weight_bytes(); }

std::size_t Experts::workspace_size(std::int64_t tokens, int top_k) const {
  require(tokens >= 0, "Experts: tokens is {}, expected at least 0", tokens);
  require(top_k >= 0 && top_k <= kMaxTopK, "Experts: each token has {} ids, expected at most {}",
          top_k, kMaxTopK);
  const std::int64_t batch = std::min(tokens, kernel_->max_tokens(top_k, nullptr));
  Arena arena;
  Staging(arena, *kernel_, batch, top_k);
  kernel_->reserve(arena, batch, top_k, nullptr);
  return arena.bytes_needed();
}

void Experts::operator()(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& y,
                         Workspace workspace, Stream stream) const {
  const std::int64_t tokens = api::check_tokens("Experts", *kernel_, x, y);
  const Argument id_check("Experts", "ids", ids);
  id_check.on(device()).of({DType::kInt32, DType::kInt64}).aligned();
  if (ids.rank() == 0 || ids.shape().without_last(1).product() != tokens ||
      ids.shape()[-1] > kMaxTopK) {
    id_check.shaped(false, fmt::format("[{}, k] with k at most {}", tokens, kMaxTopK));
  }
  Argument("Experts", "weights", weights).on(device()).floating().shaped(ids.shape()).aligned();
  const auto top_k = static_cast<int>(ids.shape()[-1]);
  if (tokens == 0) return;
  api::check_workspace("Experts", workspace, workspace_size(tokens, top_k));

  const std::int64_t batch = api::batch_size(tokens, kernel_->max_tokens(top_k, nullptr));
  Arena arena(workspace.data);
  const Staging staging(arena, *kernel_, batch, top_k);
  for (std::int64_t first = 0; first < tokens; first += batch) {
    const std::int64_t count = std::min(batch, tokens - first);
    kernel_->run({.tokens = count,
                  .top_k = top_k,
                  .dtype = x.dtype(),
                  .x = api::plain_rows(x, first, count, api::kTokenAlignment, staging.x, stream),
                  .ids = api::plain_rows(ids, first, count, 1, staging.ids, stream),
                  .ids_dtype = ids.dtype(),
                  .weights = api::plain_rows(weights, first, count, 1, staging.weights, stream),
                  .weights_dtype = weights.dtype(),
                  .y = api::row_address(y, first)},
                 arena, stream);
  }
}

}  // namespace expertile
