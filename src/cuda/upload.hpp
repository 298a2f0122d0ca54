#pragma once

#include <memory>
#include <vector>

#include "jit/gpu.hpp"

namespace expertile::cuda {

/// A copy on the GPU, or null for no values. Waits for `stream`.
template <class T>
std::shared_ptr<void> upload(const jit::Gpu& gpu, const std::vector<T>& values, Stream stream) {
  if (values.empty()) return nullptr;
  std::shared_ptr<void> memory = gpu.allocate(values.size() * sizeof(T));
  gpu.copy(memory.get(), values.data(), values.size() * sizeof(T), stream);
  gpu.synchronize(stream);
  return memory;
}

}  // namespace expertile::cuda
