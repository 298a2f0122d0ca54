// From a checkpoint's layer, as it is stored, to the weights that `MoE` is built from.
#include <algorithm>
#include <cmath>
#include <utility>

#include "expertile/checkpoint.hpp"
#include "io/config.hpp"
#include "io/layer.hpp"
#include "ops/floats.hpp"

namespace expertile {
namespace {

Tensor dense(const Weight& weight) {
  const auto* const quantized = std::get_if<QuantizedTensor>(&weight);
  return quantized != nullptr ? quantized->dequantize() : std::get<Tensor>(weight);
}

/// The router for an input that has the experts' channel weights applied: it undoes those, and
/// applies its own, with 1 / sqrt(H).
Tensor folded_router(const Tensor& router, const io::ChannelWeights& channels) {
  const std::vector<float> own = ops::floats_of(channels.router);
  const std::vector<float> undone = ops::floats_of(channels.experts.view());
  const std::vector<float> stored = ops::floats_of(router);
  if (std::ranges::count(undone, 0.0F) != 0) {
    channels.experts.refuse(
        "holds a zero, which hides a channel of the layer's input from its router");
  }
  const double root = std::sqrt(static_cast<double>(own.size()));
  Tensor folded = Tensor::empty(DType::kFloat32, router.shape());
  for (std::size_t i = 0; i < stored.size(); ++i) {
    const std::size_t channel = i % own.size();
    folded.data_as<float>()[i] =
        static_cast<float>(stored[i] / root * own[channel] / undone[channel]);
  }
  return folded;
}

}  // namespace

std::vector<int> moe_layers(const std::filesystem::path& folder) {
  return io::read_config(folder).moe_layers;
}

LayerWeights read_layer(const std::filesystem::path& folder, std::optional<int> layer) {
  io::StoredLayer stored = io::map_layer(folder, layer);
  LayerWeights weights{.router_weight = dense(stored.router),
                       .router_bias = stored.router_bias,
                       .routing = stored.routing,
                       .experts = std::move(stored.experts),
                       .shared = std::move(stored.shared),
                       .router_extras = stored.router_extras,
                       .latent = std::move(stored.latent)};
  if (stored.channel_weights) {
    weights.router_weight = folded_router(weights.router_weight, *stored.channel_weights);
  }
  if (stored.shared_gate) weights.router_extras.shared_gate = dense(*stored.shared_gate);
  for (auto* const small : {&weights.router_bias, &weights.router_extras.expert_table}) {
    if (*small) *small = (*small)->to(Device::cpu());  // Which aligns it.
  }
  return weights;
}

MoE MoE::from_checkpoint(const std::filesystem::path& folder, std::optional<int> layer,
                         ExpertsOptions options) {
  if (!options.device) options.device = default_device();
  return MoE(read_layer(folder, layer), options);
}

}  // namespace expertile
