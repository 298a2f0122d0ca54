#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include "expertile/device.hpp"
#include "expertile/experts.hpp"
#include "expertile/export.hpp"
#include "expertile/routing.hpp"
#include "expertile/tensor.hpp"

namespace expertile {

/// For routed experts that work at a width L of their own, as in Nemotron-3 Super and Kimi K3. The
/// router and the shared expert still read the layer's tokens.
struct Latent {
  Weight to_experts;    ///< [L, H]
  Weight from_experts;  ///< [H, L]
  /// [L]: the weights of an RMS norm, which the experts' weighted sum passes through first.
  std::optional<Tensor> norm{};
  float epsilon = 1e-5F;  ///< Of that norm.
};

/// Everything that defines a layer, before it is packed for a device.
struct LayerWeights {
  Tensor router_weight;
  std::optional<Tensor> router_bias;
  Routing routing;
  ExpertWeights experts;
  std::optional<ExpertWeights> shared;
  RouterExtras router_extras{};
  std::optional<Latent> latent{};
};

/// Where a layer reports its routing. All are contiguous, on the layer's device.
struct Aux {
  Tensor ids;                ///< int32 [T, k], with T the product of the leading axes of x
  Tensor weights;            ///< float32 [T, k]
  Tensor tokens_per_expert;  ///< int64 [E]
  /// float32 []: E times the sum over experts of (share of the T * k choices) * (mean score), with
  /// each token's scores scaled to sum to one. It is 1 under an even load, and 0 with no tokens.
  Tensor balance_loss;
};

namespace ops {
class Router;
}

/// A whole layer: router, routed experts and shared expert. Immutable and shareable, as `Experts`.
class EXPERTILE_API MoE {
 public:
  /// `router_weight` is [E, H] and `router_bias` [E]; they, the extras and `latent` are copied to
  /// the experts' device, once ready on `stream`. `shared` holds one expert, of any width and
  /// format.
  MoE(const Tensor& router_weight, const Routing& routing, const Experts& experts,
      const std::optional<Experts>& shared = {}, const std::optional<Tensor>& router_bias = {},
      const RouterExtras& router_extras = {}, const std::optional<Latent>& latent = {},
      Stream stream = {});
  /// With fp8 activations, a shared expert that is not NVFP4 runs exactly.
  explicit MoE(const LayerWeights& weights, const ExpertsOptions& options = {});

  /// Layer `layer` of the Hugging Face checkpoint in `folder`; by default, its first MoE layer.
  /// Unless `options` name a device, it runs on `default_device()`.
  static MoE from_checkpoint(const std::filesystem::path& folder, std::optional<int> layer = {},
                             ExpertsOptions options = {});

  const Routing& routing() const { return routing_; }
  const Experts& experts() const { return experts_; }
  const std::optional<Experts>& shared() const { return shared_; }
  /// H. With a `Latent`, that of the experts is L.
  std::int64_t hidden_size() const;
  Device device() const { return experts_.device(); }
  /// Whether it has an expert table.
  bool needs_token_ids() const { return needs_token_ids_; }

  /// Enough workspace for any call with up to `tokens` tokens.
  std::size_t workspace_size(std::int64_t tokens) const;

  /// `x` is [..., H]; `y` is contiguous, with the shape and type of `x`. `token_ids`, int32 or
  /// int64 with one for each token, are read only by a layer that needs them. One that is not in
  /// its table makes that token's result NaN.
  void operator()(const Tensor& x, const Tensor& y, Workspace workspace, Stream stream = {},
                  const std::optional<Tensor>& token_ids = {}) const;
  void operator()(const Tensor& x, const Tensor& y, const Aux& aux, Workspace workspace,
                  Stream stream = {}, const std::optional<Tensor>& token_ids = {}) const;

 private:
  struct Parts;
  explicit MoE(Parts parts);

  void run(const Tensor& x, const Tensor& y, const Aux* aux, Workspace workspace, Stream stream,
           const std::optional<Tensor>& token_ids) const;

  Routing routing_;
  Experts experts_;
  std::optional<Experts> shared_;
  std::shared_ptr<const ops::ExpertsKernel> routed_;  ///< With the latent projections, if any.
  std::shared_ptr<const ops::Router> router_;
  bool gates_shared_;
  bool needs_token_ids_;
};

}  // namespace expertile
