#include "support/tensors.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "base/check.hpp"
#include "numeric/half.hpp"
#include "numeric/nvfp4.hpp"
#include "reference/reference.hpp"

namespace expertile::test {
namespace {

/// Element i is `next(i)`, called in order.
template <class Next>
Tensor generate(DType dtype, const Shape& shape, Next next) {
  Tensor tensor = Tensor::empty(dtype, shape);
  const auto fill = [&]<class T>(T /*type*/) {
    const std::int64_t size = tensor.size();
    for (std::int64_t i = 0; i < size; ++i) {
      if constexpr (std::is_class_v<T>) {
        tensor.data_as<T>()[i] = from_float<T>(static_cast<float>(next(i)));
      } else {
        tensor.data_as<T>()[i] = static_cast<T>(next(i));
      }
    }
  };
  if (dtype == DType::kFloat16) fill(Float16{});
  if (dtype == DType::kBFloat16) fill(BFloat16{});
  if (dtype == DType::kFloat32) fill(float{});
  if (dtype == DType::kFloat64) fill(double{});
  if (dtype == DType::kInt32) fill(std::int32_t{});
  if (dtype == DType::kInt64) fill(std::int64_t{});
  if (size_of(dtype) == 1) fill(std::uint8_t{});
  return tensor;
}

template <class Make>
ExpertWeights make_experts(std::int64_t experts, std::int64_t hidden, std::int64_t intermediate,
                           std::uint32_t seed, Make make) {
  return {make({experts, intermediate, hidden}, 3 * seed, 1 / std::sqrt(hidden)),
          make({experts, intermediate, hidden}, 3 * seed + 1, 1 / std::sqrt(hidden)),
          make({experts, hidden, intermediate}, 3 * seed + 2, 1 / std::sqrt(intermediate))};
}

}  // namespace

Tensor tensor_of(DType dtype, const Shape& shape, const std::vector<double>& values) {
  require(std::ssize(values) == shape.product(), "tensor_of: {} values for shape {}", values.size(),
          shape);
  return generate(dtype, shape, [&](std::int64_t i) { return values[i]; });
}

Tensor filled(DType dtype, const Shape& shape, double value) {
  return generate(dtype, shape, [&](std::int64_t) { return value; });
}

Tensor normal(DType dtype, const Shape& shape, std::uint32_t seed, double deviation) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> unit;
  return generate(dtype, shape, [&](std::int64_t) { return deviation * unit(engine); });
}

QuantizedTensor random_nvfp4(const Shape& shape, std::uint32_t seed, double deviation) {
  constexpr int kScaleOfOne = 0x38;
  constexpr double kUnscaledDeviation = 11.4;
  const QuantizedShapes shapes = quantized_shapes(shape);
  std::mt19937 engine(seed);
  std::uniform_real_distribution<double> global(0.7, 1.3);
  Tensor codes = generate(DType::kUInt8, shapes.codes, [&](std::int64_t) { return engine(); });
  Tensor scales = generate(DType::kFloat8E4M3, shapes.scales,
                           [&](std::int64_t) { return kScaleOfOne + engine() % 24; });
  return {codes, scales, generate(DType::kFloat32, shapes.global_scale, [&](std::int64_t) {
            return global(engine) * deviation / kUnscaledDeviation;
          })};
}

ExpertWeights random_experts(std::int64_t experts, std::int64_t hidden, std::int64_t intermediate,
                             std::uint32_t seed) {
  return make_experts(experts, hidden, intermediate, seed, random_nvfp4);
}

ExpertWeights random_experts(std::int64_t experts, std::int64_t hidden, std::int64_t intermediate,
                             std::uint32_t seed, DType dtype) {
  return make_experts(experts, hidden, intermediate, seed,
                      [&](const Shape& shape, std::uint32_t own_seed, double deviation) {
                        return normal(dtype, shape, own_seed, deviation);
                      });
}

QuantizedTensor random_quantized(const Quantization& how, const Shape& shape, std::uint32_t seed,
                                 double deviation) {
  if (how.format == Format::kNvfp4) return random_nvfp4(shape, seed, deviation);
  const bool fp8 = how.format == Format::kFp8;
  QuantizedShapes shapes = quantized_shapes(shape, how.format);
  if (how.format == Format::kInt4) {
    shapes.scales[-1] = shape[-1] / how.int4_group;
    shapes.scales_dtype = how.int4_scales;
  }
  std::mt19937 engine(seed);
  std::uniform_real_distribution<double> octaves(-1.5, 1.5);
  const double usual = deviation / (fp8 ? 130 : how.format == Format::kInt4 ? 6 : 3.8);
  const auto code = [&](std::int64_t) {
    return fp8 ? engine() % 127 + engine() % 2 * 128 : engine();
  };
  const auto scale = [&](std::int64_t) {
    const double exponent = std::log2(usual) + octaves(engine);
    if (how.format == Format::kMxfp4) return 127 + std::round(exponent);
    return std::exp2(exponent) * (engine() % 8 == 0 ? -1 : 1);
  };
  Tensor codes = generate(shapes.codes_dtype, shapes.codes, code);
  return {codes, generate(shapes.scales_dtype, shapes.scales, scale),
          filled(DType::kFloat32, shapes.global_scale, 1), how.format};
}

ExpertWeights random_experts(std::int64_t experts, std::int64_t hidden, std::int64_t intermediate,
                             std::uint32_t seed, const Quantization& how) {
  return make_experts(experts, hidden, intermediate, seed,
                      [&](const Shape& shape, std::uint32_t own_seed, double deviation) {
                        return random_quantized(how, shape, own_seed, deviation);
                      });
}

QuantizedTensor every_code_and_scale(float global_scale, Device device) {
  std::vector<double> codes;
  std::vector<double> scales;
  for (int scale = 0; scale < 256; ++scale) {
    if (scale % 128 == 127) continue;
    scales.push_back(scale);
    codes.insert(codes.end(), {0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE});
  }
  return {tensor_of(DType::kUInt8, {254, 8}, codes).to(device),
          tensor_of(DType::kUInt8, {254, 1}, scales).to(device), global_scale};
}

Tensor random_ids(std::int64_t tokens, int top_k, int experts, std::uint32_t seed) {
  std::mt19937 engine(seed);
  std::vector<int> order(experts);
  std::iota(order.begin(), order.end(), 0);
  return generate(DType::kInt32, {tokens, top_k}, [&](std::int64_t i) {
    const std::int64_t slot = i % top_k;
    std::swap(order[slot], order[slot + engine() % (experts - slot)]);
    return order[slot];
  });
}

QuantizedTensor to(const QuantizedTensor& quantized, Device device) {
  return {quantized.codes().to(device), quantized.scales().to(device),
          quantized.global_scale().to(device), quantized.format(), quantized.scale_layout()};
}

QuantizedTensor swizzled(const QuantizedTensor& quantized) {
  const Shape& shape = quantized.scales().shape();
  const std::int64_t rows = shape[-2];
  const std::int64_t blocks = shape[-1];
  const std::int64_t size = nvfp4::swizzled_size(rows, blocks);
  const auto plain = vector_of<std::uint8_t>(quantized.scales());
  const Tensor scales = filled(DType::kFloat8E4M3, {shape.without_last(2).product() * size}, 0x7F);
  for (std::int64_t i = 0; i < std::ssize(plain); ++i) {
    const std::int64_t within = nvfp4::swizzled_index(i / blocks % rows, i % blocks, blocks);
    scales.data_as<std::uint8_t>()[i / (rows * blocks) * size + within] = plain[i];
  }
  return {quantized.codes(), scales.to(quantized.device()), quantized.global_scale(),
          quantized.format(), ScaleLayout::kSwizzled};
}

testing::AssertionResult same_bits(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) {
    return testing::AssertionFailure()
           << fmt::format("{} {} against {} {}", a.dtype(), a.shape(), b.dtype(), b.shape());
  }
  const auto left = vector_of<std::uint8_t>(a);
  const auto right = vector_of<std::uint8_t>(b);
  const auto differing = std::ranges::mismatch(left, right).in1;
  if (differing == left.end()) return testing::AssertionSuccess();
  const std::size_t index = (differing - left.begin()) / size_of(a.dtype());
  return testing::AssertionFailure()
         << fmt::format("element {} of {} is {} against {}", index, a.shape(),
                        reference::values(a)[index], reference::values(b)[index]);
}

}  // namespace expertile::test
