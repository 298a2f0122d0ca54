// Experts on a GPU: sort, gate and up, down, combine.
#pragma once

#include <vector>

#include "cuda/plan.hpp"
#include "cuda/projection.hpp"
#include "cuda/sort.hpp"
#include "ops/experts.hpp"

namespace expertile::cuda {

WeightShape gate_up_shape(const ops::ExpertsSpec& spec);
WeightShape down_shape(const ops::ExpertsSpec& spec);
/// Of a row of activations, with its padding.
std::int64_t activation_width(const ops::ExpertsSpec& spec);

/// Built in experts.cpp, and run in batch.cpp.
class Experts final : public ops::ExpertsKernel {
 public:
  static std::vector<TilePair> default_tiles(const ops::ExpertsSpec& spec,
                                             const jit::GpuFacts& gpu);
  /// Every kernel that such experts can launch.
  static std::vector<jit::KernelSource> sources(const ops::ExpertsSpec& spec,
                                                std::span<const TilePair> tiles);

  /// Each call uses the best of `tiles`.
  Experts(const jit::Gpu& gpu, const ops::ExpertsSpec& spec, const ops::ExpertMatrices& matrices,
          std::vector<TilePair> tiles, Stream stream);

  std::size_t weight_bytes() const override;
  void check_token_type(std::string_view operation, DType dtype) const override;
  std::int64_t max_tokens(int top_k, const ExpertsKernel* shared) const override;
  void reserve(Arena& arena, std::int64_t tokens, int top_k,
               const ExpertsKernel* shared) const override;
  void run(const ops::ExpertsCall& call, Arena arena, Stream stream) const override;

 private:
  /// What is compiled for one type of token; a GEMM for each of `tiles_`.
  struct Kernels {
    DType dtype;
    std::vector<Gemm> gate_up;
    std::vector<Gemm> down;
    jit::Kernel combine;
    jit::Kernel quantize_tokens{};  ///< Only for fp8, as is the next.
    jit::Kernel quantize_activations{};
  };
  struct Rows;
  struct Buffers;
  class Projections;

  std::vector<Kernels> load_kernels() const;
  const Kernels& kernels_for(DType dtype) const;
  /// How many of our experts `shared` amounts to, if our kernels can run it too; else zero.
  int merged_parts(const Experts* shared) const;

  const jit::Gpu& gpu_;
  std::vector<TilePair> tiles_;
  std::vector<Kernels> kernels_;
  jit::Kernel sort_;
  jit::Kernel weigh_rows_;  ///< Only with weights on the input.
  PackedWeights gate_up_;
  PackedWeights down_;
  std::shared_ptr<void> gate_up_biases_;
  std::shared_ptr<void> down_biases_;
};

}  // namespace expertile::cuda
