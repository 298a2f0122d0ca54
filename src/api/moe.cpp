#include "expertile/moe.hpp"

#include <algorithm>
#include <array>
#include <future>
#include <utility>

#include "api/backend.hpp"
#include "api/batches.hpp"
#include "base/check.hpp"
#include "cuda/backend.hpp"
#include "ops/argument.hpp"

namespace expertile {
namespace {

using ops::Argument;

std::shared_ptr<const ops::Router> build_router(const Tensor& weight,
                                                const std::optional<Tensor>& bias,
                                                const RouterExtras& extras, const Routing& routing,
                                                const ops::ExpertsSpec& experts, Stream stream) {
  return api::backend_of(experts.device)
      .build_router(ops::describe_router(weight, bias, extras, routing, experts, stream), stream);
}

/// A shared expert is often kept in 16 bits beside NVFP4 ones, and then runs exactly.
ExpertsOptions options_for_shared(const ExpertWeights& shared, ExpertsOptions options) {
  const Activations wanted = std::exchange(options.activations, Activations::kExact);
  if (ops::describe_experts(shared, options).suits_fp8()) options.activations = wanted;
  return options;
}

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

struct MoE::Parts {
  Routing routing;
  Experts experts;
  std::optional<Experts> shared;
  std::shared_ptr<const ops::Router> router;
  RouterExtras extras;

  /// For a GPU the parts are built side by side, since most of their time goes to the compiler.
  static Parts build(const LayerWeights& weights, const ExpertsOptions& options) {
    const ops::ExpertsSpec spec = ops::describe_experts(weights.experts, options);
    const auto when = spec.device.is_cpu() ? std::launch::deferred : std::launch::async;
    auto router = std::async(when, [&] {
      return build_router(weights.router_weight, weights.router_bias, weights.router_extras,
                          weights.routing, spec, options.stream);
    });
    auto shared = std::async(when, [&]() -> std::optional<Experts> {
      if (!weights.shared) return std::nullopt;
      return Experts(*weights.shared, options_for_shared(*weights.shared, options));
    });
    return {weights.routing, Experts(weights.experts, options), shared.get(), router.get(),
            weights.router_extras};
  }
};

MoE::MoE(const Tensor& router_weight, const Routing& routing, const Experts& experts,
         const std::optional<Experts>& shared, const std::optional<Tensor>& router_bias,
         const RouterExtras& router_extras, Stream stream)
    : MoE(Parts{routing, experts, shared,
                build_router(router_weight, router_bias, router_extras, routing,
                             experts.kernel_->spec(), stream),
                router_extras}) {}

MoE::MoE(const LayerWeights& weights, const ExpertsOptions& options)
    : MoE(Parts::build(weights, options)) {}

MoE::MoE(Parts parts)
    : routing_(parts.routing),
      experts_(std::move(parts.experts)),
      shared_(std::move(parts.shared)),
      router_(std::move(parts.router)),
      gates_shared_(parts.extras.shared_gate.has_value()),
      needs_token_ids_(parts.extras.expert_table.has_value()) {
  require(shared_ || !gates_shared_, "MoE: shared_gate is given, but no shared expert");
  if (!shared_) return;
  require(!shared_->kernel_->spec().weights_on_input,
          "MoE: shared has weights_on_input, expected that only of routed experts");
  require(shared_->count() == 1, "MoE: shared holds {} experts, expected 1", shared_->count());
  require(shared_->hidden_size() == experts_.hidden_size(),
          "MoE: shared has hidden size {}, expected {} like experts", shared_->hidden_size(),
          experts_.hidden_size());
  require(shared_->device() == device(), "MoE: shared is on {}, expected {} like experts",
          shared_->device(), device());
}

Precompiled precompile(const LayerWeights& weights, std::string_view architecture,
                       Activations activations) {
  const ExpertsOptions options{.device = Device::cuda(), .activations = activations};
  std::vector specs{ops::describe_experts(weights.experts, options)};
  if (weights.shared) {
    specs.push_back(
        ops::describe_experts(*weights.shared, options_for_shared(*weights.shared, options)));
  }
  const ops::RouterSpec router =
      ops::describe_router(weights.router_weight, weights.router_bias, weights.router_extras,
                           weights.routing, specs[0], {});
  return cuda::precompile(specs, router, architecture);
}

std::size_t MoE::workspace_size(std::int64_t tokens) const {
  require(tokens >= 0, "MoE: tokens is {}, expected at least 0", tokens);
  const ops::ExpertsKernel& routed = *experts_.kernel_;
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
  const ops::ExpertsKernel& routed = *experts_.kernel_;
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
