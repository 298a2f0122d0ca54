// Every kernel that a layer can launch is compiled here, with or without a GPU.
#include <gtest/gtest.h>

#include "cuda/combine.hpp"
#include "cuda/experts.hpp"
#include "cuda/linear.hpp"
#include "cuda/router.hpp"
#include "support/kernel_quality.hpp"

namespace expertile::test {
namespace {

using ops::Encoding;

class LayerKernels : public CompileTest {
 protected:
  static void expect_clean_experts(std::int64_t hidden, std::int64_t intermediate,
                                   Encoding encoding, const jit::GpuFacts& gpu = h100()) {
    const ops::ExpertsSpec spec{.experts = 8,
                                .hidden = hidden,
                                .intermediate = intermediate,
                                .gate_up = encoding,
                                .down = encoding,
                                .device = Device::cuda()};
    expect_clean(cuda::Experts::sources(spec, cuda::Experts::default_tiles(spec, gpu)), gpu);
  }
};

TEST_F(LayerKernels, Nvfp4) { expect_clean_experts(2048, 768, Encoding::kNvfp4); }

TEST_F(LayerKernels, Nvfp4WithRaggedEdges) { expect_clean_experts(2896, 1872, Encoding::kNvfp4); }

TEST_F(LayerKernels, Dense) { expect_clean_experts(7168, 2048, Encoding::kBFloat16); }

TEST_F(LayerKernels, DenseWithRaggedEdges) { expect_clean_experts(203, 77, Encoding::kFloat16); }

TEST_F(LayerKernels, Fp8) {
  const ops::ExpertsSpec spec{
      .hidden = 7168, .intermediate = 1872, .device = Device::cuda(), .fp8 = true};
  expect_clean(cuda::Experts::sources(spec, cuda::Experts::default_tiles(spec, h100())));
}

TEST_F(LayerKernels, WithEveryOption) {
  ops::ExpertsSpec spec{.hidden = 2880,
                        .intermediate = 1872,
                        .activation = ClampedSwiglu{7, 1.702F, 1},
                        .device = Device::cuda(),
                        .gate_up_biases = true,
                        .down_biases = true};
  const std::vector widest{cuda::Experts::default_tiles(spec, h100()).back()};
  std::vector sources = cuda::Experts::sources(spec, widest);
  sources.resize(2);  // Both projections, for one type of token.
  spec.activation = Activation::kRelu2;
  spec.weights_on_input = true;
  sources.push_back(cuda::Experts::sources(spec, widest).front());
  sources.push_back(cuda::weigh_rows_source());
  expect_clean(sources);
}

// These differ from NVFP4 only in the main loop, where registers are shortest in the widest tile.
TEST_F(LayerKernels, OtherFormats) {
  for (const jit::GpuFacts& gpu : {h100(), l40()}) {
    std::vector<jit::KernelSource> sources;
    for (const ops::Packing packing : {ops::Packing{Encoding::kMxfp4},
                                       {Encoding::kInt4},
                                       {Encoding::kInt4, 128},
                                       {Encoding::kFp8}}) {
      const cuda::WeightShape shape{packing, 2880,
                                    gpu.runs_wgmma() ? 2816 : round_up(2880, packing.group)};
      const cuda::TilePair widest = cuda::candidate_tiles(shape, shape, gpu).back();
      const cuda::GemmSpec spec{cuda::GemmRole::kDown, shape, DType::kBFloat16, widest.down};
      sources.push_back(spec.source());
      if (gpu.runs_wgmma()) sources.push_back(cuda::PackedWeights::source(shape));
    }
    expect_clean(sources, gpu);
  }
}

TEST_F(LayerKernels, LatentProjection) {
  std::vector sources =
      cuda::Linear::sources({.name = "", .rows = 7168, .columns = 3584, .norm = {1}}, h100());
  sources.erase(sources.begin(), sources.end() - 3);  // The widest GEMM and its two neighbours.
  expect_clean(sources);
}

TEST_F(LayerKernels, Router) {
  expect_clean(cuda::Router::sources({.experts = 256}, 7168, h100()));
  expect_clean(cuda::Router::sources({.experts = 60, .gates_shared = true}, 2896, h100()));
}

TEST_F(LayerKernels, Portable) {
  expect_clean_experts(2896, 1872, Encoding::kNvfp4, a100());
  expect_clean_experts(7168, 2048, Encoding::kFloat16, l40());
  expect_clean_experts(2048, 768, Encoding::kNvfp4, rtx5090());
  expect_clean(cuda::Router::sources({.experts = 256}, 7168, rtx3090()), rtx3090());
}

}  // namespace
}  // namespace expertile::test
