// Making and comparing tensors. What is made is contiguous and on the host; `to` moves it.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <span>
#include <vector>

#include "expertile/moe.hpp"

namespace expertile::test {

/// `values`, rounded to `dtype`. For e4m3 they are the bytes.
Tensor tensor_of(DType dtype, const Shape& shape, const std::vector<double>& values);
Tensor filled(DType dtype, const Shape& shape, double value);
Tensor normal(DType dtype, const Shape& shape, std::uint32_t seed, double deviation = 1.0);

/// The elements in row-major order, from any device. `reference::values` converts them instead.
template <class T>
std::vector<T> vector_of(const Tensor& tensor) {
  const Tensor host = tensor.to(Device::cpu());
  const std::span elements(host.data_as<T>(), host.bytes() / sizeof(T));
  return {elements.begin(), elements.end()};
}

/// [..., N, K] with every code equally likely, scales over three octaves, and another global scale
/// for each matrix. The values' deviation is near `deviation`.
QuantizedTensor random_nvfp4(const Shape& shape, std::uint32_t seed, double deviation = 1.0);

/// Likewise in any format: `quantize`'s own, or for INT4 with scales of another type or group.
struct Quantization {
  Format format;
  DType int4_scales = DType::kBFloat16;
  int int4_group = 32;
};
QuantizedTensor random_quantized(const Quantization& how, const Shape& shape, std::uint32_t seed,
                                 double deviation = 1.0);

/// [254, 16]: a row of all the codes under each scale that is not NaN.
QuantizedTensor every_code_and_scale(float global_scale, Device device);

/// NVFP4 experts that give results of about the size of their tokens.
ExpertWeights random_experts(std::int64_t experts, std::int64_t hidden, std::int64_t intermediate,
                             std::uint32_t seed);
ExpertWeights random_experts(std::int64_t experts, std::int64_t hidden, std::int64_t intermediate,
                             std::uint32_t seed, const Quantization& how);
/// The same, dense.
ExpertWeights random_experts(std::int64_t experts, std::int64_t hidden, std::int64_t intermediate,
                             std::uint32_t seed, DType dtype);

/// int32 [tokens, top_k], distinct within a row.
Tensor random_ids(std::int64_t tokens, int top_k, int experts, std::uint32_t seed);

QuantizedTensor to(const QuantizedTensor& quantized, Device device);
/// The same values with swizzled scales, whose padding holds NaN.
QuantizedTensor swizzled(const QuantizedTensor& quantized);

/// Whether type, shape and every bit agree, on whichever devices the two are.
testing::AssertionResult same_bits(const Tensor& a, const Tensor& b);

}  // namespace expertile::test
