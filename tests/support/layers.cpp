#include "support/layers.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "support/tensors.hpp"

namespace expertile::test {
namespace {

constexpr std::int64_t kGuardBytes = 256;
constexpr std::uint8_t kPoison = 0xFF;
constexpr std::int64_t kWidth = 128;

Tensor moved(const Tensor& tensor, Device device) {
  return tensor.device() == device ? tensor : tensor.to(device);
}

Tensor host_copy(const Tensor& tensor) {
  const Tensor host = tensor.to(Device::cpu());
  Tensor copy = Tensor::empty(host.dtype(), host.shape());
  std::copy_n(host.data_as<std::byte>(), host.bytes(), copy.data_as<std::byte>());
  return copy;
}

QuantizedTensor corner_weights(const std::vector<int>& corners, float global_scale) {
  constexpr std::array<std::uint8_t, 5> kCodeOf{0, 2, 4, 5, 6};
  constexpr double kScaleOfOne = 0x38;
  const std::int64_t count = std::ssize(corners);
  const Tensor codes = filled(DType::kUInt8, {count, kWidth, kWidth / 2}, 0);
  for (int e = 0; e < count; ++e) *codes[e].data_as<std::uint8_t>() = kCodeOf.at(corners[e]);
  return {codes, filled(DType::kUInt8, {count, kWidth, kWidth / 16}, kScaleOfOne), global_scale};
}

}  // namespace

double tolerance(DType dtype) {
  if (dtype == DType::kBFloat16) return 8e-3;
  return dtype == DType::kFloat16 ? 1e-3 : 1e-5;
}

Guarded::Guarded(std::size_t bytes, Device device) : bytes_(bytes) {
  const Tensor host =
      Tensor::empty(DType::kUInt8, {static_cast<std::int64_t>(bytes) + 2 * kGuardBytes});
  std::memset(host.data(), kPoison, host.bytes());
  memory_ = host.to(device);
}

Guarded::~Guarded() {
  const Tensor intact = filled(DType::kUInt8, {kGuardBytes}, kPoison);
  EXPECT_TRUE(same_bits(memory_.slice(0, 0, kGuardBytes), intact));
  EXPECT_TRUE(same_bits(memory_.slice(0, memory_.size() - kGuardBytes, memory_.size()), intact));
}

Workspace Guarded::workspace() const {
  return {memory_.data_as<std::byte>() + kGuardBytes, bytes_};
}

Tensor Guarded::tensor(DType dtype, const Shape& shape) const {
  return {workspace().data, dtype, shape, memory_.device()};
}

Experts build(const ExpertWeights& weights, Device device, bool batch_invariant) {
  return Experts(weights, {.batch_invariant = batch_invariant, .device = device});
}

Tensor run(const Experts& experts, const Tensor& x, const Tensor& ids, const Tensor& weights) {
  const Device device = experts.device();
  const std::int64_t tokens = x.size() / experts.hidden_size();
  const Guarded scratch(experts.workspace_size(tokens, static_cast<int>(ids.shape()[-1])), device);
  const Guarded out(x.bytes(), device);
  const Tensor y = out.tensor(x.dtype(), x.shape());
  const std::array inputs{moved(x, device), moved(ids, device), moved(weights, device)};
  experts(inputs[0], inputs[1], inputs[2], y, scratch.workspace());
  return host_copy(y);
}

LayerResult run(const MoE& layer, const Tensor& x) {
  const Device device = layer.device();
  const std::int64_t tokens = x.size() / layer.hidden_size();
  const Shape chosen{tokens, layer.routing().top_k};
  const Guarded scratch(layer.workspace_size(tokens), device);
  const Guarded out(x.bytes(), device);
  const Tensor y = out.tensor(x.dtype(), x.shape());
  const Aux aux{
      .ids = filled(DType::kInt32, chosen, -7).to(device),
      .weights = filled(DType::kFloat32, chosen, -7).to(device),
      .tokens_per_expert = filled(DType::kInt64, {layer.experts().count()}, -7).to(device),
      .balance_loss = filled(DType::kFloat32, {}, -7).to(device)};
  const Tensor input = moved(x, device);
  layer(input, y, aux, scratch.workspace());
  return {host_copy(y),
          {host_copy(aux.ids), host_copy(aux.weights), host_copy(aux.tokens_per_expert),
           host_copy(aux.balance_loss)}};
}

ExpertWeights single_weight_experts(const std::vector<int>& down, float up_scale) {
  return {corner_weights(std::vector(down.size(), 4), 1.0F),
          corner_weights(std::vector(down.size(), 1), up_scale), corner_weights(down, 1.0F)};
}

Tensor sixes_in_channel_zero(DType dtype, std::int64_t tokens) {
  std::vector<double> values(tokens * kWidth);
  for (std::int64_t t = 0; t < tokens; ++t) values[t * kWidth] = 6;
  return tensor_of(dtype, {tokens, kWidth}, values);
}

}  // namespace expertile::test
