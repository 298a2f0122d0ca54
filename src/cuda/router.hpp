// A layer's router on a GPU: its matrix product on the GEMM's main loop, then the choice.
#pragma once

#include <vector>

#include "cuda/projection.hpp"
#include "cuda/route.hpp"
#include "ops/router.hpp"

namespace expertile::cuda {

class Router final : public ops::Router {
 public:
  /// Every kernel that such a router can launch.
  static std::vector<jit::KernelSource> sources(const ops::SelectorSpec& selector, int hidden,
                                                const jit::GpuFacts& gpu);

  Router(const jit::Gpu& gpu, const ops::RouterSpec& spec, Stream stream);

  void reserve(Arena& arena, std::int64_t tokens) const override;
  void run(const ops::RouterCall& call, Arena arena, Stream stream) const override;

 private:
  /// The product for one type of token.
  struct Product {
    DType dtype;
    int terms;
    PackedWeights weights;
    std::vector<Gemm> gemms;  ///< From the narrowest tile to the widest.
  };

  std::vector<Product> build_products(const ops::RouterSpec& spec, Stream stream) const;
  int k_parts(const Gemm& gemm, int terms, std::int64_t tokens) const;
  float* take_logits(Arena& arena, std::int64_t tokens) const;

  const jit::Gpu& gpu_;
  int logits_;  ///< Of a token.
  bool batch_invariant_;
  std::vector<Product> products_;
  Selector selector_;
};

}  // namespace expertile::cuda
