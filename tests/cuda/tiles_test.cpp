// Each tile configuration, forced, on loads around every edge of its widths and spans.
#include <gtest/gtest.h>

#include "cuda/experts.hpp"
#include "reference/reference.hpp"
#include "support/devices.hpp"
#include "support/layers.hpp"
#include "support/tensors.hpp"

namespace expertile::test {
namespace {

std::vector<ops::Matrix> matrices_of(const Projection& projection, int experts) {
  std::vector<ops::Matrix> matrices;
  for (int e = 0; e < experts; ++e) {
    if (const auto* quantized = std::get_if<QuantizedTensor>(&projection)) {
      matrices.push_back({quantized->codes()[e], quantized->scales()[e], ScaleLayout::kRowMajor,
                          *quantized->global_scale()[e].data_as<float>()});
    } else {
      matrices.push_back({.values = std::get<Tensor>(projection)[e], .scales = {}});
    }
  }
  return matrices;
}

class GpuTiles : public GpuTest {
 protected:
  static constexpr std::array kLoads{0,  1,  7,  8,  9,  16,  17,  25,  32,  33,  48,  49, 0,
                                     64, 65, 81, 96, 97, 113, 128, 129, 144, 145, 289, 433};
  static constexpr int kExperts = kLoads.size();

  static void expect_all_agree(const ExpertWeights& weights, DType dtype) {
    const Device device = Device::cuda();
    const jit::Gpu gpu(0);
    const ops::ExpertsSpec spec = ops::describe_experts(weights, {.device = device});
    if (!weights.gate) FAIL() << "expected gated experts";
    const ops::ExpertMatrices matrices{matrices_of(*weights.gate, kExperts),
                                       matrices_of(weights.up, kExperts),
                                       matrices_of(weights.down, kExperts)};
    std::vector<double> chosen;
    for (int e = 0; e < kExperts; ++e) chosen.insert(chosen.end(), kLoads.at(e), e);
    const std::int64_t tokens = std::ssize(chosen);
    const Tensor x = normal(dtype, {tokens, spec.hidden}, 1).to(device);
    const Tensor ids = tensor_of(DType::kInt32, {tokens, 1}, chosen).to(device);
    const Tensor ones = filled(DType::kFloat32, {tokens, 1}, 1).to(device);

    const Tensor usual = run(build(weights, device), x, ids, ones);
    EXPECT_LE(reference::max_row_error(usual, reference::experts(weights, x, ids, ones)),
              tolerance(dtype));
    for (const cuda::TilePair& tiles : cuda::Experts::default_tiles(spec, gpu.facts())) {
      const cuda::Experts forced(gpu, spec, matrices, {tiles}, {});
      Arena sizes;
      forced.reserve(sizes, tokens, 1, nullptr);
      const Guarded scratch(sizes.bytes_needed(), device);
      const Guarded out(x.bytes(), device);
      forced.run({.tokens = tokens,
                  .top_k = 1,
                  .dtype = dtype,
                  .x = x.data(),
                  .ids = ids.data(),
                  .weights = ones.data(),
                  .y = out.workspace().data},
                 Arena(scratch.workspace().data), {});
      EXPECT_TRUE(same_bits(out.tensor(dtype, x.shape()), usual)) << tiles.down.tokens;
    }
  }
};

// Neither width fills its last band, tile, stage or K block, and K wraps every ring of stages.
TEST_F(GpuTiles, Nvfp4GivesTheSameBitsUnderEach) {
  const ExpertWeights weights = random_experts(kExperts, 2832, 272, 1);
  expect_all_agree(weights, DType::kBFloat16);
  expect_all_agree(weights, DType::kFloat16);
}

TEST_F(GpuTiles, Mxfp4GivesTheSameBitsUnderEach) {
  expect_all_agree(random_experts(kExperts, 2848, 288, 3, {Format::kMxfp4}), DType::kBFloat16);
}

TEST_F(GpuTiles, Int4GivesTheSameBitsUnderEach) {
  const ExpertWeights weights = random_experts(kExperts, 2848, 288, 4, {Format::kInt4});
  expect_all_agree(weights, DType::kBFloat16);
  expect_all_agree(weights, DType::kFloat16);
}

TEST_F(GpuTiles, Int4InWideGroupsGivesTheSameBitsUnderEach) {
  const auto in_groups = [](DType scales, int group) {
    return random_experts(kExperts, 21L * group, 3L * group, 6, {Format::kInt4, scales, group});
  };
  expect_all_agree(in_groups(DType::kBFloat16, 128), DType::kBFloat16);
  expect_all_agree(in_groups(DType::kFloat16, 128), DType::kFloat16);
  expect_all_agree(in_groups(DType::kBFloat16, 64), DType::kBFloat16);
}

TEST_F(GpuTiles, Fp8GivesTheSameBitsUnderEach) {
  expect_all_agree(random_experts(kExperts, 2848, 288, 5, {Format::kFp8}), DType::kBFloat16);
}

TEST_F(GpuTiles, DenseGivesTheSameBitsUnderEach) {
  expect_all_agree(random_experts(kExperts, 840, 264, 2, DType::kBFloat16), DType::kBFloat16);
}

}  // namespace
}  // namespace expertile::test
