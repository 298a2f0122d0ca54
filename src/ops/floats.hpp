#pragma once

#include <cstring>
#include <vector>

#include "expertile/tensor.hpp"
#include "numeric/half.hpp"

namespace expertile::ops {

/// The values of a float16, bfloat16 or float32 tensor of any device, strides and alignment, in
/// row-major order. Waits for `stream`.
inline std::vector<float> floats_of(const Tensor& tensor, Stream stream = {}) {
  const Tensor host = tensor.to(Device::cpu(), stream);
  std::vector<float> floats(host.size());
  const auto widen = [&]<class T>(T value) {
    for (std::size_t i = 0; i < floats.size(); ++i) {
      std::memcpy(&value, host.data_as<std::byte>() + i * sizeof(T), sizeof(T));
      floats[i] = to_float(value);
    }
  };
  if (host.dtype() == DType::kFloat16) widen(Float16{});
  if (host.dtype() == DType::kBFloat16) widen(BFloat16{});
  if (host.dtype() == DType::kFloat32) widen(float{});
  return floats;
}

}  // namespace expertile::ops
