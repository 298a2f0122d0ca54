// Reading a rank's share of a layer's experts, and rounding experts as they are read.
#include <algorithm>
#include <numeric>

#include "api/backend.hpp"
#include "base/check.hpp"
#include "expertile/checkpoint.hpp"
#include "io/layer.hpp"
#include "ops/encoding.hpp"
#include "ops/floats.hpp"

namespace expertile {
namespace {

using Matrices = std::vector<Weight>;

constexpr int kRows = 0;
constexpr int kColumns = 1;

struct Range {
  std::int64_t begin;
  std::int64_t end;
};

/// `part` of `extent`, which is cut only at multiples of `step`.
Range range_of(std::string_view name, Part part, std::int64_t extent, std::int64_t step) {
  const std::int64_t steps = ceil_div(extent, step);
  require(part.count >= 1 && part.count <= steps,
          "read_experts: {} is one of {}, expected one of 1 to {}: there are {}, in steps of {}",
          name, part.count, steps, extent, step);
  require(part.index >= 0 && part.index < part.count,
          "read_experts: {} has index {}, expected 0 to {}", name, part.index, part.count - 1);
  return {steps * part.index / part.count * step,
          std::min(extent, steps * (part.index + 1) / part.count * step)};
}

Shape shape_of(const Weight& matrix) {
  return std::visit([](const auto& weight) { return Shape(weight.shape()); }, matrix);
}

/// The weights along `axis` that share a scale.
std::int64_t block_along(int axis, const Weight& matrix) {
  const auto* const quantized = std::get_if<QuantizedTensor>(&matrix);
  if (quantized == nullptr) return 1;
  const Encoding encoding = ops::encoding_of(quantized->format());
  if (axis == kRows) return scale_block(encoding).rows;
  return columns_per_scale(encoding, quantized->shape()[-1], quantized->scales().shape()[-1]);
}

Weight slice(const Weight& matrix, int axis, Range range) {
  if (const auto* const dense = std::get_if<Tensor>(&matrix)) {
    return dense->slice(axis, range.begin, range.end);
  }
  const auto& whole = std::get<QuantizedTensor>(matrix);
  const auto cut = [&](const Tensor& tensor, std::int64_t step) {
    return tensor.slice(axis, range.begin / step, ceil_div(range.end, step));
  };
  return QuantizedTensor(cut(whole.codes(), whole.shape()[axis] / whole.codes().shape()[axis]),
                         cut(whole.scales(), block_along(axis, matrix)), whole.global_scale(),
                         whole.format());
}

void keep(Projection& projection, Range experts, int axis, Range channels) {
  Matrices kept;
  for (std::int64_t expert = experts.begin; expert < experts.end; ++expert) {
    kept.push_back(slice(std::get<Matrices>(projection)[expert], axis, channels));
  }
  projection = std::move(kept);
}

void keep(std::optional<Tensor>& bias, int axis, Range range) {
  if (bias) bias = bias->slice(axis, range.begin, range.end);
}

/// The dense matrices pass through the device one at a time.
void round_to(Format format, Projection& projection, Device device) {
  const Matrices& matrices = std::get<Matrices>(projection);
  if (const auto* const stored = std::get_if<QuantizedTensor>(&matrices.front())) {
    require(stored->format() == format,
            "read_experts: quantize is {}, expected none for experts that are stored as {}",
            name_of(format), name_of(stored->format()));
    return;
  }
  const auto& first = std::get<Tensor>(matrices.front());
  // In float16, NVFP4's factor overflows for small weights, and their blocks would be lost.
  const bool widens = format == Format::kNvfp4 && first.dtype() == DType::kFloat16;
  const Tensor staged =
      Tensor::empty(widens ? DType::kFloat32 : first.dtype(), first.shape(), device);
  const QuantizedShapes shapes =
      quantized_shapes({std::ssize(matrices), first.shape()[0], first.shape()[1]}, format);
  const Tensor codes = Tensor::empty(shapes.codes_dtype, shapes.codes, device);
  const Tensor scales = Tensor::empty(shapes.scales_dtype, shapes.scales, device);
  const Tensor global_scales = Tensor::empty(DType::kFloat32, shapes.global_scale, device);
  for (std::int64_t i = 0; i < std::ssize(matrices); ++i) {
    const Tensor rows = std::get<Tensor>(matrices[i]).to(Device::cpu());
    const std::vector<float> wide = widens ? ops::floats_of(rows) : std::vector<float>();
    api::backend_of(device).copy_bytes(staged.data(), widens ? wide.data() : rows.data(),
                                       staged.bytes(), {});
    quantize(staged, QuantizedTensor(codes[i], scales[i], global_scales[i], format));
  }
  synchronize(device);
  projection = QuantizedTensor(codes, scales, global_scales, format);
}

}  // namespace

ExpertWeights read_experts(const std::filesystem::path& folder, std::optional<int> layer,
                           const ReadOptions& options) {
  const bool whole = options.experts_part.count == 1 && options.width_part.count == 1;
  ExpertWeights weights = io::map_layer(folder, layer, /*scans_scales=*/whole).experts;

  const Matrices& up = std::get<Matrices>(weights.up);
  const std::int64_t width = shape_of(up.front())[kRows];
  // Dense weights too are cut in whole blocks where they can be, so that they can be quantised.
  const std::int64_t step =
      std::lcm(std::lcm(std::gcd(width, 32), block_along(kRows, up.front())),
               block_along(kColumns, std::get<Matrices>(weights.down).front()));
  const Range experts = range_of("experts_part", options.experts_part, std::ssize(up), 1);
  const Range channels = range_of("width_part", options.width_part, width, step);

  const auto take = [&](Projection& projection, std::optional<Tensor>& bias, int width_axis) {
    keep(projection, experts, width_axis, channels);
    keep(bias, 0, experts);
    if (width_axis == kRows) keep(bias, 1, channels);
    if (options.quantize) round_to(*options.quantize, projection, options.device);
  };
  if (weights.gate) take(*weights.gate, weights.biases.gate, kRows);
  take(weights.up, weights.biases.up, kRows);
  take(weights.down, weights.biases.down, kColumns);
  if (options.width_part.index > 0) weights.biases.down.reset();
  return weights;
}

}  // namespace expertile
