#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "expertile/expertile.hpp"
#include "expertile/tile.hpp"
#include "jit/kernel.hpp"
#include "reference/reference.hpp"
#include "support/devices.hpp"
#include "support/layers.hpp"
#include "support/tensors.hpp"

namespace expertile::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr DType kBf16 = DType::kBFloat16;
constexpr std::int64_t kHidden = 512;
constexpr std::int64_t kExperts = 16;

LayerWeights deepseek_like(DType router_type = kBf16) {
  return {.router_weight = normal(router_type, {kExperts, kHidden}, 1, 0.05),
          .router_bias = normal(DType::kFloat32, {kExperts}, 2, 0.1),
          .routing = {.top_k = 4,
                      .score = Score::kSigmoid,
                      .renormalize = true,
                      .scale = 2.5F,
                      .groups = 4,
                      .top_groups = 2},
          .experts = random_experts(kExperts, kHidden, 384, 3),
          .shared = random_experts(1, kHidden, 384, 4)};
}

void expect_matches_float64(const MoE& layer, const LayerWeights& weights, const Tensor& x) {
  SCOPED_TRACE(testing::Message() << x.shape().str() << " of " << name_of(x.dtype()));
  const auto [y, aux] = run(layer, x);
  const reference::Routes exact = reference::route(weights, x);
  const reference::Routes given = reference::route(weights, x, aux.ids);
  const std::vector<std::int32_t> ids = vector_of<std::int32_t>(aux.ids);
  const reference::Values id_weights = reference::values(aux.weights);
  for (std::size_t slot = 0; slot < ids.size(); ++slot) {
    if (exact.margins[slot / weights.routing.top_k] > 1e-5) {
      ASSERT_EQ(ids[slot], exact.ids[slot]) << slot;
    }
    ASSERT_NEAR(id_weights[slot], given.weights[slot], 1e-5) << slot;
  }
  EXPECT_EQ(vector_of<std::int64_t>(aux.tokens_per_expert), given.tokens_per_expert);
  EXPECT_NEAR(reference::values(aux.balance_loss)[0], given.balance_loss, 1e-5);
  EXPECT_LE(reference::max_row_error(y, reference::layer(weights, x, aux.ids)),
            tolerance(x.dtype()));
}

class MoETest : public DeviceTest {};
EXPERTILE_ON_EVERY_DEVICE(MoETest);

TEST_P(MoETest, TakesTileFunctions) {
  const LayerWeights built_in = deepseek_like();
  LayerWeights custom = built_in;
  custom.routing.score =
      Score("own", [](const tile::Value& logits, const tile::Value& /*experts*/) {
        return 0.5 + 0.5 * tile::libdevice("tanh", {logits / 2});
      });
  custom.experts.activation = Activation("own", [](const tile::Value& gate, const tile::Value& up) {
    return up * gate / (1 + tile::math("exp", {-gate}));
  });
  expect_matches_float64(MoE(custom, {.device = device()}), built_in,
                         normal(kBf16, {40, kHidden}, 9));

  const auto sums = [](const tile::Value& up) { return tile::sum(up); };
  EXPECT_THAT([&] { Activation("sums", sums); },
              ThrowsMessage<ValueError>(testing::ContainsRegex(
                  "moe_test.cpp:[0-9]+: the activation sums must be elementwise")));
}

TEST_P(MoETest, MatchesFloat64ForAnyTypesOfRouterAndToken) {
  for (const DType router_type : {kBf16, DType::kFloat16, DType::kFloat32}) {
    const LayerWeights weights = deepseek_like(router_type);
    const MoE layer(weights, {.device = device()});
    for (const DType dtype : {kBf16, DType::kFloat16}) {
      for (const std::int64_t tokens : {1, 13, 200}) {
        expect_matches_float64(layer, weights, normal(dtype, {tokens, kHidden}, 5));
      }
    }
  }
}

TEST_P(MoETest, TheSharedExpertMayDifferOrBeMissing) {
  LayerWeights weights = deepseek_like();
  for (const auto& shared :
       {std::optional(random_experts(1, kHidden, 200, 6, kBf16)),
        std::optional(random_experts(1, kHidden, 3 * 384L, 6)), std::optional<ExpertWeights>()}) {
    weights.shared = shared;
    const MoE layer(weights, {.device = device()});
    expect_matches_float64(layer, weights, normal(kBf16, {kHidden}, 7));
    expect_matches_float64(layer, weights, normal(kBf16, {3, 111, kHidden}, 8));
  }
}

/// As Kimi K3 has it. The experts' width fills no K block, and the layer's no band.
LayerWeights latent_like() {
  constexpr std::int64_t kOuter = 400;
  constexpr std::int64_t kLatent = 208;
  LayerWeights weights{.router_weight = normal(kBf16, {kExperts, kOuter}, 1, 0.05),
                       .router_bias = {},
                       .routing = {.top_k = 4, .score = Score::kSigmoid, .renormalize = true},
                       .experts = random_experts(kExperts, kLatent, 96, 3),
                       .shared = random_experts(1, kOuter, 192, 4, kBf16),
                       .router_extras = {.shared_gate = normal(kBf16, {kOuter}, 5, 0.05)},
                       .latent = Latent{normal(kBf16, {kLatent, kOuter}, 6, 0.05),
                                        random_nvfp4({kOuter, kLatent}, 7, 0.02),
                                        normal(kBf16, {kLatent}, 8), 0.01F}};
  weights.experts.activation = Situ{2, 3};
  return weights;
}

TEST_P(MoETest, RoutedExpertsMayWorkInALatentSpace) {
  LayerWeights weights = latent_like();
  for (const bool bare : {false, true}) {
    if (bare && weights.latent) {
      weights.latent->norm.reset();
      weights.shared.reset();
      weights.router_extras = {};
    }
    const MoE layer(weights, {.batch_invariant = bare, .device = device()});
    for (const int tokens : {1, 20, 333}) {
      expect_matches_float64(layer, weights, normal(kBf16, {tokens, layer.hidden_size()}, 9));
    }
    const Tensor x = normal(kBf16, {9000, layer.hidden_size()}, 10);
    const Tensor last = x.slice(0, 8998, 9000);
    const Tensor among_many = run(layer, x).y.slice(0, 8998, 9000);
    const auto [alone, aux] = run(layer, last);
    EXPECT_LE(reference::max_row_error(among_many, reference::layer(weights, last, aux.ids)),
              tolerance(kBf16));
    EXPECT_TRUE(!bare || same_bits(among_many, alone));
  }
}

TEST_P(MoETest, TheScaleMultipliesRoutedExpertsOnce) {
  const MoE layer({.router_weight = filled(kBf16, {4, 128}, 0),
                   .router_bias = {},
                   .routing = {.top_k = 1, .renormalize = true, .scale = 2.5F},
                   .experts = single_weight_experts({1, 2, 3, 4}),
                   .shared = single_weight_experts({2})},
                  {.device = device()});
  const Tensor y = run(layer, sixes_in_channel_zero(kBf16, 2)).y;
  EXPECT_THAT(reference::values(y.slice(1, 0, 1)), ElementsAre(648, 648));
}

TEST_P(MoETest, StatisticsCoverEveryBatchOfALargeCall) {
  const LayerWeights weights{.router_weight = normal(kBf16, {8, 128}, 1, 0.1),
                             .router_bias = {},
                             .routing = {.top_k = 7},
                             .experts = random_experts(8, 128, 16, 2),
                             .shared = {}};
  expect_matches_float64(MoE(weights, {.device = device()}), weights,
                         normal(DType::kFloat16, {40'000, 128}, 3));
}

TEST_P(MoETest, NoTokensGiveZeroStatistics) {
  const auto [y, aux] =
      run(MoE(deepseek_like(), {.device = device()}), filled(kBf16, {0, kHidden}, 0));
  EXPECT_EQ(y.shape(), Shape({0, kHidden}));
  EXPECT_THAT(reference::values(aux.tokens_per_expert), Each(0.0));
  EXPECT_THAT(reference::values(aux.balance_loss), ElementsAre(0.0));
}

TEST_P(MoETest, BatchInvarianceCoversTheRouter) {
  const MoE layer(deepseek_like(), {.batch_invariant = true, .device = device()});
  const Tensor x = normal(kBf16, {700, kHidden}, 9);
  const LayerResult whole = run(layer, x);
  for (const std::int64_t count : {1, 12, 90}) {
    const LayerResult part = run(layer, x.slice(0, 3, 3 + count));
    EXPECT_TRUE(same_bits(part.y, whole.y.slice(0, 3, 3 + count)));
    EXPECT_TRUE(same_bits(part.aux.weights, whole.aux.weights.slice(0, 3, 3 + count)));
  }
}

// On a GPU, `time_runs` captures the calls in a graph and replays it.
TEST_P(MoETest, ChainedCallsInOneWorkspaceEqualSeparateOnesAndCompileNothing) {
  const MoE layer(deepseek_like(), {.device = device()});
  const int compiled = jit::compilation_count();
  for (const std::int64_t tokens : {1, 30, 500}) {
    const Tensor x = normal(kBf16, {tokens, kHidden + 1}, 10).to(device()).slice(1, 0, kHidden);
    const Tensor middle = Tensor::empty(kBf16, x.shape(), device());
    const Tensor y = Tensor::empty(kBf16, x.shape(), device());
    const Guarded scratch(layer.workspace_size(tokens), device());
    time_runs(device(), 3, [&](Stream stream) {
      layer(x, middle, scratch.workspace(), stream);
      layer(middle, y, scratch.workspace(), stream);
    });
    EXPECT_TRUE(same_bits(y, run(layer, run(layer, x).y).y));
  }
  EXPECT_EQ(jit::compilation_count(), compiled);
}

TEST_P(MoETest, RefusesPartsThatDoNotFit) {
  const LayerWeights weights = deepseek_like();
  const Experts experts = build(weights.experts, device());
  EXPECT_THAT(
      [&] { MoE(weights.router_weight.slice(0, 0, 8), weights.routing, experts); },
      ThrowsMessage<ValueError>("MoE: router_weight has shape [8, 512], expected [16, 512]"));
  EXPECT_THAT([&] { MoE(weights.router_weight, weights.routing, experts, experts); },
              ThrowsMessage<ValueError>("MoE: shared holds 16 experts, expected 1"));
  EXPECT_THAT([&] { MoE(weights.router_weight, {.top_k = 17}, experts); },
              ThrowsMessage<ValueError>(HasSubstr("top_k is 17, expected at most the 16 experts")));
}

}  // namespace
}  // namespace expertile::test
