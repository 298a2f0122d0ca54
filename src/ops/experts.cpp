#include "ops/experts.hpp"

#include "base/check.hpp"
#include "base/names.hpp"
#include "expertile/routing.hpp"
#include "ops/argument.hpp"

namespace expertile {
namespace {

constexpr Names<Activations, 2> kActivations{"Experts: activations", {"exact", "fp8"}};

struct Description {
  Shape shape;
  ops::Encoding encoding;
  Device device;
  int group = ops::Packing::kLeastGroup;  ///< The largest that suits each of its matrices.
};

Description describe(std::string_view name, const Tensor& dense) {
  ops::Argument("Experts", name, dense).floating();
  if (!dense.device().is_cpu()) ops::Argument("Experts", name, dense).aligned();
  return {dense.shape(), ops::dense_encoding(dense.dtype()), dense.device()};
}

Description describe(std::string_view /*name*/, const QuantizedTensor& quantized) {
  return {quantized.shape(), ops::encoding_of(quantized), quantized.device(),
          ops::packing_of(quantized).group};
}

Description describe(std::string_view name, const std::vector<Weight>& list) {
  require(!list.empty(), "Experts: {} is an empty list, expected a matrix for each expert", name);
  const auto describe_at = [&](std::size_t expert) {
    return std::visit([&](const auto& weight) { return describe(name, weight); }, list[expert]);
  };
  const Description first = describe_at(0);
  require(first.shape.rank() == 2, "Experts: {}[0] has shape {}, expected a matrix", name,
          first.shape);
  int group = first.group;
  for (std::size_t expert = 1; expert < list.size(); ++expert) {
    const Description other = describe_at(expert);
    group = std::min(group, other.group);
    require(other.shape == first.shape && other.encoding == first.encoding &&
                other.device == first.device,
            "Experts: {}[{}] is {} {} on {}, expected {} {} on {} like {}[0]", name, expert,
            name_of(other.encoding), other.shape, other.device, name_of(first.encoding),
            first.shape, first.device, name);
  }
  return {{std::ssize(list), first.shape[0], first.shape[1]}, first.encoding, first.device, group};
}

Description describe_projection(std::string_view name, const Projection& projection) {
  return std::visit([&](const auto& weights) { return describe(name, weights); }, projection);
}

}  // namespace

Activations parse_activations(std::string_view text) { return kActivations.parse(text); }

ops::ExpertsSpec ops::describe_experts(const ExpertWeights& weights,
                                       const ExpertsOptions& options) {
  const bool gated = weights.gate.has_value();
  require(weights.activation.is_gated() == gated,
          "Experts: there is {} gate, but the activation {} {}", gated ? "a" : "no",
          weights.activation.name(), gated ? "takes up alone" : "takes one");
  const std::string_view first = gated ? "gate" : "up";
  const Description gate = describe_projection(first, gated ? *weights.gate : weights.up);
  const Description up = describe_projection("up", weights.up);
  const Description down = describe_projection("down", weights.down);

  require(gate.shape.rank() == 3, "Experts: {} has shape {}, expected [E, I, H]", first,
          gate.shape);
  const std::int64_t experts = gate.shape[0];
  const std::int64_t intermediate = gate.shape[1];
  const std::int64_t hidden = gate.shape[2];
  require(experts >= 1 && experts <= kMaxExperts,
          "Experts: {} has shape {}, expected 1 to {} experts", first, gate.shape, kMaxExperts);
  require(std::min(hidden, intermediate) >= 1 && std::max(hidden, intermediate) <= kMaxWidth,
          "Experts: {} has shape {}, expected widths of 1 to {}", first, gate.shape, kMaxWidth);
  require(up.shape == gate.shape, "Experts: up has shape {}, expected {} like gate", up.shape,
          gate.shape);
  const Shape down_shape{experts, hidden, intermediate};
  require(down.shape == down_shape, "Experts: down has shape {}, expected {}", down.shape,
          down_shape);
  require<TypeError>(up.encoding == gate.encoding, "Experts: up is {}, expected {} like gate",
                     name_of(up.encoding), name_of(gate.encoding));
  require(up.device == gate.device && down.device == gate.device,
          "Experts: gate, up and down are on {}, {} and {}, expected one device", gate.device,
          up.device, down.device);

  const auto has_bias = [&](std::string_view name, const std::optional<Tensor>& bias,
                            std::int64_t width) {
    if (bias) Argument("Experts", name, *bias).floating().shaped({experts, width});
    return bias.has_value();
  };
  const bool gate_bias = has_bias("gate_bias", weights.biases.gate, intermediate);
  const bool up_bias = has_bias("up_bias", weights.biases.up, intermediate);
  require(gated || !gate_bias, "Experts: gate_bias is given, but no gate");

  const Device device = options.device.value_or(gate.device);
  const bool fp8 = options.activations == Activations::kFp8;
  require(!fp8 || !device.is_cpu(),
          "Experts: activations is \"fp8\" on the cpu, expected a Hopper GPU");
  require<TypeError>(
      !fp8 || (gate.encoding == Encoding::kNvfp4 && down.encoding == Encoding::kNvfp4),
      "Experts: gate is {} and down is {}, expected nvfp4 for fp8 activations",
      name_of(gate.encoding), name_of(down.encoding));

  return {.experts = static_cast<int>(experts),
          .hidden = hidden,
          .intermediate = intermediate,
          .gate_up = {gate.encoding, std::min(gate.group, up.group)},
          .down = {down.encoding, down.group},
          .activation = weights.activation,
          .batch_invariant = options.batch_invariant,
          .device = device,
          .fp8 = fp8,
          .gate_up_biases = gate_bias || up_bias,
          .down_biases = has_bias("down_bias", weights.biases.down, hidden),
          .weights_on_input = weights.weights_on_input};
}

std::vector<float> ops::deal_biases(std::span<const float> biases, int experts, int parts, int run,
                                    std::int64_t padded) {
  if (biases.empty()) return {};
  const std::int64_t rows = std::ssize(biases) / experts / parts;
  std::vector<float> dealt(experts * padded);
  for (std::int64_t i = 0; i < std::ssize(biases); ++i) {
    const std::int64_t row = i % rows;
    const std::int64_t part = i / rows % parts;
    dealt[i / rows / parts * padded + (row / run * parts + part) * run + row % run] = biases[i];
  }
  return dealt;
}

std::string ops::matrix_name(std::string_view projection, std::int64_t index) {
  if (projection == kPackedProjection) return fmt::format("pack: matrix {} of weight", index);
  if (projection.starts_with("latent.")) return fmt::format("MoE: {}", projection);
  return fmt::format("Experts: {} of expert {}", projection, index);
}

void ops::fail_not_finite(std::string_view projection, int expert, Encoding encoding) {
  fail("{} has a {}block scale that is NaN{}, expected finite ones",
       matrix_name(projection, expert), encoding == Encoding::kFp8 ? "code or a " : "",
       is_fp4(encoding) ? "" : " or infinite");
}

void ops::fail_global_scale(std::string_view projection, std::int64_t expert, float scale) {
  fail("{} has the global scale {}, expected a finite number", matrix_name(projection, expert),
       scale);
}

}  // namespace expertile
