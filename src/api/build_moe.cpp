// Building a layer, or only compiling what that would.
#include <future>
#include <utility>

#include "api/backend.hpp"
#include "api/latent.hpp"
#include "base/check.hpp"
#include "cuda/backend.hpp"
#include "expertile/moe.hpp"

namespace expertile {
namespace {

std::shared_ptr<const ops::Router> build_router(const Tensor& weight,
                                                const std::optional<Tensor>& bias,
                                                const RouterExtras& extras, const Routing& routing,
                                                const ops::ExpertsSpec& experts, Stream stream) {
  return api::backend_of(experts.device)
      .build_router(ops::describe_router(weight, bias, extras, routing, experts, stream), stream);
}

/// Routed experts as their router sees them.
ops::ExpertsSpec from_outside(ops::ExpertsSpec experts, const std::optional<Latent>& latent,
                              Stream stream) {
  if (latent) experts.hidden = api::describe_latent(*latent, experts, stream)[0].columns;
  return experts;
}

/// A shared expert is often kept in 16 bits beside NVFP4 ones, and then runs exactly.
ExpertsOptions options_for_shared(const ExpertWeights& shared, ExpertsOptions options) {
  const Activations wanted = std::exchange(options.activations, Activations::kExact);
  if (ops::describe_experts(shared, options).suits_fp8()) options.activations = wanted;
  return options;
}

}  // namespace

struct MoE::Parts {
  Routing routing;
  Experts experts;
  std::optional<Experts> shared;
  std::shared_ptr<const ops::Router> router;
  RouterExtras extras;
  std::optional<Latent> latent;
  Stream stream;

  /// For a GPU the parts are built side by side, since most of their time goes to the compiler.
  static Parts build(const LayerWeights& weights, const ExpertsOptions& options) {
    const ops::ExpertsSpec spec = from_outside(ops::describe_experts(weights.experts, options),
                                               weights.latent, options.stream);
    const auto when = spec.device.is_cpu() ? std::launch::deferred : std::launch::async;
    auto router = std::async(when, [&] {
      return build_router(weights.router_weight, weights.router_bias, weights.router_extras,
                          weights.routing, spec, options.stream);
    });
    auto shared = std::async(when, [&]() -> std::optional<Experts> {
      if (!weights.shared) return std::nullopt;
      return Experts(*weights.shared, options_for_shared(*weights.shared, options));
    });
    return {weights.routing,       Experts(weights.experts, options),
            shared.get(),          router.get(),
            weights.router_extras, weights.latent,
            options.stream};
  }
};

MoE::MoE(const Tensor& router_weight, const Routing& routing, const Experts& experts,
         const std::optional<Experts>& shared, const std::optional<Tensor>& router_bias,
         const RouterExtras& router_extras, const std::optional<Latent>& latent, Stream stream)
    : MoE(Parts{routing, experts, shared,
                build_router(router_weight, router_bias, router_extras, routing,
                             from_outside(experts.kernel_->spec(), latent, stream), stream),
                router_extras, latent, stream}) {}

MoE::MoE(const LayerWeights& weights, const ExpertsOptions& options)
    : MoE(Parts::build(weights, options)) {}

MoE::MoE(Parts parts)
    : routing_(parts.routing),
      experts_(std::move(parts.experts)),
      shared_(std::move(parts.shared)),
      routed_(parts.latent ? api::within(*parts.latent, experts_.kernel_, parts.stream)
                           : experts_.kernel_),
      router_(std::move(parts.router)),
      gates_shared_(parts.extras.shared_gate.has_value()),
      needs_token_ids_(parts.extras.expert_table.has_value()) {
  require(shared_ || !gates_shared_, "MoE: shared_gate is given, but no shared expert");
  if (!shared_) return;
  require(!shared_->kernel_->spec().weights_on_input,
          "MoE: shared has weights_on_input, expected that only of routed experts");
  // Beside latent experts it runs by itself, and so cannot follow their setting.
  require(
      !parts.latent || !routed_->spec().batch_invariant || shared_->kernel_->spec().batch_invariant,
      "MoE: experts are batch_invariant and have a latent, expected a batch_invariant shared");
  require(shared_->count() == 1, "MoE: shared holds {} experts, expected 1", shared_->count());
  require(shared_->hidden_size() == hidden_size(),
          "MoE: shared has hidden size {}, expected {} like router_weight", shared_->hidden_size(),
          hidden_size());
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
                           weights.routing, from_outside(specs[0], weights.latent, {}), {});
  if (!weights.latent) return cuda::precompile(specs, {}, router, architecture);
  return cuda::precompile(specs, api::describe_latent(*weights.latent, specs[0], {}), router,
                          architecture);
}

}  // namespace expertile
