// Choosing experts from logits, on a GPU.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/arena.hpp"
#include "jit/kernel.hpp"
#include "ops/router.hpp"

namespace expertile::cuda {

/// What a layer's router product leaves: logit (t, e) is the sum, in order, of `parts` floats
/// `data[part * part_stride + t * row_stride + e]`. Rows are aligned to 16 bytes, and there
/// are at most `kMostLogitParts`.
struct LogitParts {
  const float* data = nullptr;
  int parts = 1;
  std::int64_t part_stride = 0;
  std::int64_t row_stride = 0;
};

/// The second half of a layer's router, with all its kernels loaded.
class Selector {
 public:
  static std::vector<jit::KernelSource> sources(const ops::SelectorSpec& spec);

  Selector(const jit::Gpu& gpu, const ops::SelectorSpec& spec, Stream stream);

  void reserve(Arena& arena, std::int64_t tokens) const;
  /// Does all that `call` asks for, but reads `logits` in place of its tokens.
  void run(const LogitParts& logits, const ops::RouterCall& call, Arena arena, Stream stream) const;

 private:
  int experts_;
  Routing routing_;
  int multiprocessors_;
  std::shared_ptr<void> bias_;
  std::shared_ptr<void> logit_bias_;
  std::shared_ptr<void> expert_scales_;
  std::shared_ptr<void> expert_table_;
  std::int64_t table_rows_;
  /// By whether the tokens are many, then by whether they are bfloat16.
  std::array<std::array<jit::Kernel, 2>, 2> kernels_;
  jit::Kernel balance_;
};

/// The kernels that `route` uses for few tokens and for many.
std::vector<jit::KernelSource> route_sources(int experts, const Routing& routing, DType logits,
                                             std::optional<DType> bias);

void route(const jit::Gpu& gpu, const Tensor& logits, const Routing& routing,
           const std::optional<Tensor>& bias, const Tensor& ids, const Tensor& weights,
           Stream stream);

}  // namespace expertile::cuda
