#include "expertile/checkpoint.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>
#include <utility>

#include "io/config.hpp"
#include "io/dialects.hpp"
#include "io/layer.hpp"
#include "io/safetensors.hpp"
#include "ops/floats.hpp"

namespace expertile {
namespace {

/// A file's tensors may lie at any address.
Tensor aligned_copy(const Tensor& mapped) {
  Tensor copy = Tensor::empty(mapped.dtype(), mapped.shape());
  std::memcpy(copy.data(), mapped.data(), mapped.bytes());
  return copy;
}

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

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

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
                       .router_extras = stored.router_extras};
  if (stored.channel_weights) {
    weights.router_weight = folded_router(weights.router_weight, *stored.channel_weights);
  }
  if (stored.shared_gate) weights.router_extras.shared_gate = dense(*stored.shared_gate);
  for (auto* const small : {&weights.router_bias, &weights.router_extras.expert_table}) {
    if (*small) *small = aligned_copy(**small);
  }
  return weights;
}

MoE MoE::from_checkpoint(const std::filesystem::path& folder, std::optional<int> layer,
                         Device device, Activations activations) {
  return MoE(read_layer(folder, layer), {.device = device, .activations = activations});
}

Checkpoint::Checkpoint(const std::filesystem::path& folder)
    : shards_(std::make_shared<io::Shards>(folder)) {}

std::vector<std::string> Checkpoint::names() const {
  std::set<std::string> names;
  for (const std::string& name : shards_->names()) {
    const std::string module = module_of(name);
    const bool merges = !name.ends_with(".bias") && io::quantized_matrix_shape(*shards_, module);
    names.insert(merges ? module + ".weight" : name);
  }
  return {names.begin(), names.end()};
}

Tensor Checkpoint::read(const std::string& name) const {
  const std::string module = module_of(name);
  const auto shape =
      name.ends_with(".weight") ? io::quantized_matrix_shape(*shards_, module) : std::nullopt;
  if (!shape) return aligned_copy(shards_->at(name).view());
  const Weight weight = io::read_module(*shards_, module, *shape).front().weight;
  for (const std::string& other : shards_->unread(module)) {
    if (other.ends_with(".bias") || io::is_activation_scale(other)) continue;
    shards_->at(other).refuse("is not implemented: it is no part of a quantised weight");
  }
  return std::get<QuantizedTensor>(weight).dequantize();
}

std::vector<std::string> tensor_names(const std::filesystem::path& file) {
  return io::SafetensorsFile(file).names();
}

Tensor read_tensor(const std::filesystem::path& file, std::string_view name) {
  return aligned_copy(io::SafetensorsFile(file).at(name).view());
}

void write_tensors(const std::filesystem::path& file, const std::map<std::string, Tensor>& tensors,
                   Stream stream) {
  std::vector<io::RawTensor> on_host;
  for (const auto& [name, tensor] : tensors)
    on_host.emplace_back(name, tensor.to(Device::cpu(), stream));
  io::write_safetensors(file, std::move(on_host));
}

}  // namespace expertile
