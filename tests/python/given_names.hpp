// What the manual's C++ examples take the reader to have: a namespace for each page.
#pragma once

#include <cstdint>
#include <cstring>
#include <expertile/expertile.hpp>
#include <expertile/tile.hpp>

namespace et = expertile;
namespace tl = expertile::tile;

inline et::Tensor zeros(const et::Shape& shape, et::DType dtype = et::DType::kBFloat16) {
  const et::Tensor host = et::Tensor::empty(dtype, shape);
  std::memset(host.data(), 0, host.bytes());
  return host.to(et::default_device());
}

inline const et::Stream stream;
inline const et::Tensor scratch_memory = zeros({16 << 20}, et::DType::kUInt8);
inline void* const scratch = scratch_memory.data();

namespace cpp {
inline const std::int64_t max_tokens = 16;
inline const std::int64_t tokens = 5;
inline const et::Tensor x_and_y = zeros({2, tokens, 4096});
inline void* const x_pointer = x_and_y[0].data();
inline void* const y_pointer = x_and_y[1].data();
inline void* const cuda_stream = nullptr;
}  // namespace cpp

namespace grouped_gemm {
inline const et::Tensor a0 = zeros({5, 64}), b0 = zeros({16, 64}), c0 = zeros({5, 16});
inline const et::Tensor a1 = zeros({9, 32}), b1 = zeros({8, 32}), c1 = zeros({9, 8});
}  // namespace grouped_gemm

namespace layer {
inline const et::Tensor gate = zeros({8, 64, 128}), up = gate, down = zeros({8, 128, 64});
}  // namespace layer

namespace tile_language {
inline const et::Tensor x = zeros({5000}, et::DType::kFloat32);
inline const et::Tensor y = zeros({5000}, et::DType::kFloat32);
}  // namespace tile_language

namespace topk {
inline const std::int64_t k = 3;
inline const et::Tensor x = zeros({5, 128});
inline const et::Tensor values = zeros({5, k});
inline const et::Tensor indices = zeros({5, k}, et::DType::kInt64);
}  // namespace topk
