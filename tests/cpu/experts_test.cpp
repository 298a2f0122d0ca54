// What is particular to the CPU's experts, on every instruction set that this machine can run.
#include <gmock/gmock.h>
#include <omp.h>

#include <cmath>
#include <cstring>

#include "cpu/kernels.hpp"
#include "reference/reference.hpp"
#include "support/cpu_targets.hpp"
#include "support/tensors.hpp"

namespace expertile::test {
namespace {

constexpr DType kFloatTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

INSTANTIATE_TEST_SUITE_P(, CpuTarget, testing::ValuesIn(runnable_targets()),
                         [](const auto& info) { return hwy::TargetName(info.param); });

/// The workspace starts as NaN, so that a buffer read before it is written shows.
Tensor run(const MoE& layer, const Tensor& x) {
  std::vector<std::byte> workspace(layer.workspace_size(x.shape()[0]), std::byte{0xFF});
  Tensor y = filled(x.dtype(), x.shape(), NAN);
  layer(x, y, {workspace.data(), workspace.size()});
  return y;
}

LayerWeights layer_of(const ExpertWeights& experts, int count, std::int64_t hidden, int top_k) {
  return {.router_weight = normal(DType::kBFloat16, {count, hidden}, 9, 1 / std::sqrt(hidden)),
          .router_bias = {},
          .routing = {.top_k = top_k},
          .experts = experts,
          .shared = {}};
}

/// bfloat16 tokens may have their activations rounded too, before the result is.
double tolerance(DType dtype) {
  return dtype == DType::kFloat32 ? 2e-6 : dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-7;
}

void expect_close_for_every_token_type(const LayerWeights& weights, std::int64_t tokens) {
  const MoE layer(weights);
  for (const DType dtype : kFloatTypes) {
    const Tensor x = normal(dtype, {tokens, layer.experts().hidden_size()}, 5);
    EXPECT_LE(reference::max_row_error(run(layer, x), reference::layer(weights, x)),
              tolerance(dtype))
        << name_of(dtype) << " tokens";
  }
}

TEST_P(CpuTarget, Nvfp4MatchesTheReference) {
  LayerWeights weights = layer_of(random_experts(5, 208, 80, 1), 5, 208, 2);
  expect_close_for_every_token_type(weights, 41);
  weights.shared = random_experts(1, 208, 37, 2, DType::kFloat16);
  expect_close_for_every_token_type(weights, 200);
}

// Tokens fill AMX's registers wholly and in part, and columns end within one, after a whole
// stretch.
TEST_P(CpuTarget, LargeGroupsMatchTheReference) {
  LayerWeights weights = layer_of(random_experts(1, 304, 272, 1), 1, 304, 1);
  weights.shared = random_experts(1, 304, 37, 2, DType::kBFloat16);
  for (const int tokens : {16, 49, 96}) expect_close_for_every_token_type(weights, tokens);
}

TEST_P(CpuTarget, DenseWeightsOfAnyWidthMatchTheReference) {
  for (const DType dtype : kFloatTypes) {
    SCOPED_TRACE(name_of(dtype));
    expect_close_for_every_token_type(layer_of(random_experts(3, 67, 51, 3, dtype), 3, 67, 2), 29);
  }
}

// Token t makes activation t exactly 32 and the others zero, so that y is 32 times a column of
// down.
TEST_P(CpuTarget, DecodesEveryCodeAndScaleExactly) {
  constexpr std::int64_t kWidth = 256;
  std::vector<double> identity(kWidth * kWidth);
  std::vector<double> codes(kWidth * kWidth / 2);
  std::vector<double> scales(kWidth * kWidth / 16);
  for (int i = 0; i < kWidth; ++i) identity[i * kWidth + i] = 1;
  for (std::size_t i = 0; i < codes.size(); ++i) {
    const std::size_t code = 2 * i + i / 8;  // Each block starts one code further on.
    codes[i] = static_cast<double>(code % 16 + (code + 1) % 16 * 16);
  }
  for (std::size_t i = 0; i < scales.size(); ++i) {
    const std::size_t row = i / 16;
    scales[i] = row % 128 == 127 ? 0 : static_cast<double>(row);
  }
  const QuantizedTensor down(tensor_of(DType::kUInt8, {1, kWidth, kWidth / 2}, codes),
                             tensor_of(DType::kUInt8, {1, kWidth, kWidth / 16}, scales), 0x1p-5F);
  const ExpertWeights experts{filled(DType::kFloat32, {1, kWidth, kWidth}, 32),
                              tensor_of(DType::kFloat32, {1, kWidth, kWidth}, identity), down};
  const MoE layer(layer_of(experts, 1, kWidth, 1));

  const reference::Values expected = reference::values(down);
  for (const DType dtype : kFloatTypes) {
    const reference::Values y =
        reference::values(run(layer, tensor_of(dtype, {kWidth, kWidth}, identity)));
    for (std::int64_t i = 0; i < kWidth * kWidth; ++i) {
      ASSERT_EQ(y[i], 32 * expected[i % kWidth * kWidth + i / kWidth]) << name_of(dtype) << i;
    }
  }
}

TEST_P(CpuTarget, KeepsSpecialFloat16Weights) {
  const Tensor down = tensor_of(DType::kFloat16, {1, 4, 1}, {-INFINITY, NAN, 65504, 0x1p-24});
  const ExpertWeights experts{filled(DType::kFloat16, {1, 1, 4}, 8),
                              filled(DType::kFloat16, {1, 1, 4}, 0x1p-7), down};
  EXPECT_THAT(
      reference::values(run(MoE(layer_of(experts, 1, 4, 1)), filled(DType::kFloat32, {1, 4}, 1))),
      testing::ElementsAre(-INFINITY, testing::IsNan(), 65504, 0x1p-24));
}

TEST_P(CpuTarget, SwigluHoldsAtExtremeGates) {
  const Tensor one = filled(DType::kFloat32, {1, 1, 1}, 1);
  const MoE layer(layer_of({one, one, one}, 1, 1, 1));
  const Tensor x = tensor_of(DType::kFloat32, {5, 1}, {-0x1p60, -200, 200, 0x1p60, -20});
  EXPECT_THAT(vector_of<float>(run(layer, x)),
              testing::ElementsAre(0, 0, 40000, 0x1p120F, testing::FloatEq(8.24461447e-7F)));
}

// The first n tokens fill a tile of each size.
TEST_P(CpuTarget, BitsDependOnNeitherBatchNorThreads) {
  LayerWeights weights = layer_of(random_experts(3, 96, 48, 4), 3, 96, 2);
  weights.shared = random_experts(1, 96, 32, 5, DType::kBFloat16);
  const MoE layer(weights, {.batch_invariant = true});
  const int threads = omp_get_max_threads();
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    const Tensor x = normal(dtype, {150, 96}, 6);
    const Tensor y = run(layer, x);
    for (int tokens = 1; tokens <= 13; ++tokens) {
      omp_set_num_threads(1 + tokens % 5);
      EXPECT_TRUE(same_bits(run(layer, x.slice(0, 0, tokens)), y.slice(0, 0, tokens))) << tokens;
    }
    omp_set_num_threads(threads);
  }
}

TEST_P(CpuTarget, PackedWeightsTakeTheirStoredSize) {
  const ExpertWeights weights = random_experts(2, 96, 48, 7);
  EXPECT_EQ(Experts(weights).weight_bytes(), 2 * 3 * 96 * 48 * 9 / 16);
}

TEST(CpuExperts, TakesWeightsOfAnyAlignment) {
  const Tensor weight = normal(DType::kFloat32, {1, 20, 20}, 8);
  std::vector<std::byte> file(weight.bytes() + 1);
  std::memcpy(&file[1], weight.data(), weight.bytes());
  const Tensor mapped(&file[1], weight.dtype(), weight.shape());
  const Tensor x = normal(DType::kFloat32, {3, 20}, 9);
  EXPECT_TRUE(same_bits(run(MoE(layer_of({mapped, mapped, mapped}, 1, 20, 1)), x),
                        run(MoE(layer_of({weight, weight, weight}, 1, 20, 1)), x)));
}

TEST(CpuExperts, WorkspaceStaysBelowOneGibibyte) {
  constexpr std::int64_t kWidest = std::int64_t{1} << 17;
  for (const auto& [hidden, intermediate] :
       {std::pair<std::int64_t, std::int64_t>{kWidest, 1}, {1, kWidest}}) {
    const Tensor in = filled(DType::kBFloat16, {1, intermediate, hidden}, 0);
    const ExpertWeights experts{in, in, in.reshape({1, hidden, intermediate})};
    const MoE layer(layer_of(experts, 1, hidden, 1));
    EXPECT_LT(layer.workspace_size(1'000'000), 1U << 30);
    EXPECT_LT(layer.experts().workspace_size(1'000'000, kMaxTopK), 1U << 30);
  }
}

}  // namespace
}  // namespace expertile::test
