// A layer's call: its checks, its workspace and its batches.
#include "expertile/moe.hpp"

#include <algorithm>
#include <array>

#include "api/batches.hpp"
#include "base/check.hpp"
#include "ops/argument.hpp"
#include "ops/router.hpp"

namespace expertile {
namespace {

using ops::Argument;

/// The layer's own buffers, and the part of the workspace that its router and its experts get.
struct Buffers {
  void* x;
  std::int32_t* ids;
  float* weights;
  double* score_sums;
  float* shared_weights;
  std::int64_t* token_ids;
  Arena router;
  Arena experts;

  Buffers(Arena& arena, const ops::Router& gate, const ops::ExpertsKernel& routed,
          const ops::ExpertsKernel* shared, std::int64_t tokens, int top_k)
      : x(api::take_token_buffer(arena, routed, tokens)),
        ids(arena.take<std::int32_t>(tokens * top_k)),
        weights(arena.take<float>(tokens * top_k)),
        score_sums(arena.take<double>(routed.spec().experts)),
        shared_weights(arena.take<float>(tokens)),
        token_ids(arena.take<std::int64_t>(tokens)),
        router(arena) {
    gate.reserve(arena, tokens);
    experts = arena;
    routed.reserve(arena, tokens, top_k, shared);
  }
};

void check_aux(const Aux& aux, Device device, const Shape& chosen, int experts) {
  const auto check = [&](std::string_view name, const Tensor& tensor, DType dtype,
                         const Shape& shape) {
    Argument("MoE", name, tensor).on(device).of(dtype).shaped(shape).writable();
  };
  check("aux.ids", aux.ids, DType::kInt32, chosen);
  check("aux.weights", aux.weights, DType::kFloat32, chosen);
  check("aux.tokens_per_expert", aux.tokens_per_expert, DType::kInt64, {experts});
  check("aux.balance_loss", aux.balance_loss, DType::kFloat32, {});
}

/// Returns them as rows of one element.
Tensor checked_token_ids(const std::optional<Tensor>& given, Device device, std::int64_t tokens) {
  if (!given) fail("MoE: token_ids are missing, expected them for a layer with an expert table");
  Argument("MoE", "token_ids", *given)
      .on(device)
      .of({DType::kInt32, DType::kInt64})
      .shaped(given->size() == tokens && given->rank() < Shape::kMaxRank,
              fmt::format("one for each of the {} tokens", tokens))
      .aligned();
  const auto and_one = [](const Shape& shape) {
    std::array<std::int64_t, Shape::kMaxRank> values{};
    *std::ranges::copy(shape, values.begin()).out = 1;
    return Shape(std::span(values).first(shape.rank() + 1));
  };
  return given->view(0, and_one(given->shape()), and_one(given->strides()));
}

}  // namespace

std::int64_t MoE::hidden_size() const { return routed_->spec().hidden; }

std::size_t MoE::workspace_size(std::int64_t tokens) const {
  require(tokens >= 0, "MoE: tokens is {}, expected at least 0", tokens);
  const ops::ExpertsKernel& routed = *routed_;
  const ops::ExpertsKernel* const shared = shared_ ? shared_->kernel_.get() : nullptr;
  const std::int64_t batch = std::min(tokens, routed.max_tokens(routing_.top_k, shared));
  Arena arena;
  Buffers(arena, *router_, routed, shared, batch, routing_.top_k);
  return arena.bytes_needed();
}

void MoE::operator()(const Tensor& x, const Tensor& y, Workspace workspace, Stream stream,
                     const std::optional<Tensor>& token_ids) const {
  run(x, y, nullptr, workspace, stream, token_ids);
}

void MoE::operator()(const Tensor& x, const Tensor& y, const Aux& aux, Workspace workspace,
                     Stream stream, const std::optional<Tensor>& token_ids) const {
  run(x, y, &aux, workspace, stream, token_ids);
}

void MoE::run(const Tensor& x, const Tensor& y, const Aux* aux, Workspace workspace, Stream stream,
              const std::optional<Tensor>& token_ids) const {
  const ops::ExpertsKernel& routed = *routed_;
  const ops::ExpertsKernel* const shared = shared_ ? shared_->kernel_.get() : nullptr;
  const int top_k = routing_.top_k;
  const std::int64_t tokens = api::check_tokens("MoE", routed, x, y);
  if (shared != nullptr) shared->check_token_type("MoE (shared expert)", x.dtype());
  if (aux != nullptr) check_aux(*aux, device(), {tokens, top_k}, experts_.count());
  std::optional<Tensor> id_rows;
  if (needs_token_ids_) id_rows = checked_token_ids(token_ids, device(), tokens);
  if (tokens == 0 && aux == nullptr) return;
  api::check_workspace("MoE", workspace, workspace_size(tokens));

  const std::int64_t batch = api::batch_size(tokens, routed.max_tokens(top_k, shared));
  Arena arena(workspace.data);
  const Buffers buffers(arena, *router_, routed, shared, batch, top_k);
  std::int64_t first = 0;
  do {  // With no tokens, the router still zeroes the statistics.
    const std::int64_t count = std::min(batch, tokens - first);
    ops::RouterCall call{
        .tokens = count,
        .dtype = x.dtype(),
        .x = api::plain_rows(x, first, count, api::kTokenAlignment, buffers.x, stream),
        .ids = buffers.ids,
        .weights = buffers.weights,
        .statistics = {},
        .shared_weights = gates_shared_ ? buffers.shared_weights : nullptr};
    if (id_rows) {
      call.token_ids = api::plain_rows(*id_rows, first, count, 1, buffers.token_ids, stream);
      call.token_ids_dtype = id_rows->dtype();
    }
    if (aux != nullptr) {
      call.ids = aux->ids.data_as<std::int32_t>() + first * top_k;
      call.weights = aux->weights.data_as<float>() + first * top_k;
      call.statistics = {.tokens_per_expert = aux->tokens_per_expert.data_as<std::int64_t>(),
                         .score_sums = buffers.score_sums,
                         .balance_loss = aux->balance_loss.data_as<float>(),
                         .tokens_before = first};
    }
    router_->run(call, buffers.router, stream);
    if (count > 0) {
      routed.run({.tokens = count,
                  .top_k = top_k,
                  .dtype = x.dtype(),
                  .x = call.x,
                  .ids = call.ids,
                  .weights = call.weights,
                  .y = api::row_address(y, first),
                  .shared = shared,
                  .shared_weights = call.shared_weights},
                 buffers.experts, stream);
    }
    first += count;
  } while (first < tokens);
}

}  // namespace expertile
