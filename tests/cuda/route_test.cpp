#include "cuda/route.hpp"

#include "ops/floats.hpp"
#include "reference/reference.hpp"
#include "support/devices.hpp"
#include "support/kernel_quality.hpp"
#include "support/tensors.hpp"

namespace expertile::test {
namespace {

using cuda::Selector;

constexpr Routing kGrouped{
    .top_k = 8, .score = Score::kSigmoid, .renormalize = true, .groups = 8, .top_groups = 4};

TEST_F(CompileTest, RoutingKernelsAreClean) {
  expect_clean(Selector::sources({.experts = 256, .routing = kGrouped, .bias = {0}}));
  expect_clean(
      Selector::sources({.experts = 8, .routing = {.top_k = 2, .precision = Precision::kInput}}));
  expect_clean(Selector::sources({.experts = 32,
                                  .routing = {.top_k = 4},
                                  .logit_bias = {0},
                                  .expert_scales = {0},
                                  .expert_table = {0}}));
  expect_clean(cuda::route_sources(384, {.top_k = 6, .score = Score::kSqrtSoftplus},
                                   DType::kFloat32, DType::kFloat32));
  expect_clean(cuda::route_sources(512, {.top_k = 22}, DType::kFloat16, DType::kBFloat16));
  expect_clean(cuda::route_sources(1024, {.top_k = 32, .score = Score::kSqrtSoftplus},
                                   DType::kBFloat16, std::nullopt));
}

/// A selector with its outputs and statistics, which start as rubbish.
struct SelectorRun {
  static constexpr int kExperts = 96;
  static constexpr Device kGpu = Device::cuda();

  explicit SelectorRun(std::int64_t tokens)
      : ids(filled(DType::kInt32, {tokens, kGrouped.top_k}, -1).to(kGpu)),
        weights(filled(DType::kFloat32, {tokens, kGrouped.top_k}, -1).to(kGpu)) {}

  /// `parts` is [P, T, E], and holds the tokens from `first` on.
  void select(const Tensor& parts, std::int64_t first) const {
    const std::int64_t tokens = parts.shape()[1];
    Arena measure;
    selector.reserve(measure, tokens);
    const Tensor workspace =
        Tensor::empty(DType::kUInt8, {static_cast<std::int64_t>(measure.bytes_needed())}, kGpu);
    const Tensor logits = parts.to(kGpu);
    selector.run({.data = logits.data_as<float>(),
                  .parts = static_cast<int>(parts.shape()[0]),
                  .part_stride = tokens * kExperts,
                  .row_stride = kExperts},
                 {.tokens = tokens,
                  .ids = ids.data_as<std::int32_t>() + first * kGrouped.top_k,
                  .weights = weights.data_as<float>() + first * kGrouped.top_k,
                  .statistics = ops::LoadStatistics{loads.data_as<std::int64_t>(),
                                                    score_sums.data_as<double>(),
                                                    loss.data_as<float>(), first}},
                 Arena(workspace.data()), {});
    synchronize(kGpu);
  }

  jit::Gpu gpu{0};
  Tensor bias = normal(DType::kBFloat16, {kExperts}, 1, 0.1);
  Selector selector{gpu, {kExperts, kGrouped, ops::floats_of(bias)}, {}};
  Tensor ids;
  Tensor weights;
  Tensor loads = filled(DType::kInt64, {kExperts}, 7).to(kGpu);
  Tensor score_sums = filled(DType::kFloat64, {kExperts}, 7).to(kGpu);
  Tensor loss = filled(DType::kFloat32, {}, 7).to(kGpu);
};

Tensor sum_in_order(const Tensor& parts) {
  Tensor sum = filled(DType::kFloat32, parts.shape().without_first(1), 0);
  for (std::int64_t i = 0; i < parts.size(); ++i) {
    sum.data_as<float>()[i % sum.size()] += parts.data_as<float>()[i];
  }
  return sum;
}

TEST_F(GpuTest, SelectorSumsPartsAndKeepsStatisticsOverBatches) {
  for (const auto& [part_count, tokens] : {std::pair{32, 2}, {9, 40}, {8, 700}, {1, 2200}}) {
    const Tensor parts =
        normal(DType::kFloat32, {part_count, tokens, SelectorRun::kExperts}, 2, 0.3);
    const SelectorRun run(tokens);
    run.select(parts.slice(1, 0, tokens / 2).to(Device::cpu()), 0);
    run.select(parts.slice(1, tokens / 2, tokens).to(Device::cpu()), tokens / 2);

    const Tensor logits = sum_in_order(parts);
    const SelectorRun plain(tokens);
    route(logits.to(Device::cuda()), kGrouped, run.bias.to(Device::cuda()), plain.ids,
          plain.weights);
    EXPECT_TRUE(same_bits(run.ids, plain.ids));
    EXPECT_TRUE(same_bits(run.weights, plain.weights));

    std::vector<std::int64_t> loads(SelectorRun::kExperts);
    for (const std::int32_t id : vector_of<std::int32_t>(run.ids)) ++loads.at(id);
    EXPECT_EQ(vector_of<std::int64_t>(run.loads), loads);
    EXPECT_NEAR(vector_of<float>(run.loss)[0],
                reference::route(logits, kGrouped, run.bias).balance_loss, 1e-5);
  }
}

TEST_F(GpuTest, SelectorZeroesTheStatisticsOfNoTokens) {
  const SelectorRun run(0);
  run.select(Tensor::empty(DType::kFloat32, {1, 0, SelectorRun::kExperts}), 0);
  EXPECT_THAT(vector_of<std::int64_t>(run.loads), testing::Each(0));
  EXPECT_EQ(vector_of<float>(run.loss)[0], 0);
}

}  // namespace
}  // namespace expertile::test
