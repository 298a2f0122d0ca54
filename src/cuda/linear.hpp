// A matrix that every token meets, on a GPU: a norm if it has one, the GEMM, and the rounding.
#pragma once

#include <vector>

#include "cuda/plan.hpp"
#include "cuda/projection.hpp"
#include "ops/linear.hpp"

namespace expertile::cuda {

class Linear final : public ops::Linear {
 public:
  /// Every kernel that such a matrix can launch.
  static std::vector<jit::KernelSource> sources(const ops::LinearSpec& spec,
                                                const jit::GpuFacts& gpu);

  Linear(const jit::Gpu& gpu, const ops::LinearSpec& spec, const ops::Matrix& matrix,
         Stream stream);

  void check_token_type(DType dtype) const override;
  void reserve(Arena& arena, std::int64_t tokens) const override;
  void run(const ops::LinearCall& call, Arena arena, Stream stream) const override;

 private:
  /// What is compiled for one type of token; a GEMM for each of `tiles_`.
  struct Kernels {
    DType dtype;
    jit::Kernel normalize;  ///< Only with a norm.
    std::vector<Gemm> gemms;
    jit::Kernel narrow;
  };
  struct Buffers {
    std::uint16_t* normalized;
    float* sums;
  };

  std::vector<Kernels> load_kernels() const;
  Buffers take_buffers(Arena& arena, std::int64_t tokens) const;

  const jit::Gpu& gpu_;
  ops::LinearSpec spec_;
  WeightShape shape_;
  std::vector<TilePair> tiles_;
  std::vector<Kernels> kernels_;
  PackedWeights weights_;
  std::shared_ptr<void> norm_;
};

}  // namespace expertile::cuda
