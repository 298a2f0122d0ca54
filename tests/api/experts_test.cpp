#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <thread>

#include "expertile/expertile.hpp"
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
constexpr DType kF32 = DType::kFloat32;
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Batch {
  Tensor x;
  Tensor ids;
  Tensor weights;

  Batch(const Experts& experts, DType dtype, std::int64_t tokens, int top_k)
      : x(normal(dtype, {tokens, experts.hidden_size()}, 11)),
        ids(random_ids(tokens, top_k, experts.count(), 12)),
        weights(normal(kF32, {tokens, top_k}, 13)) {}

  Tensor through(const Experts& experts) const { return run(experts, x, ids, weights); }
};

class ExpertsTest : public DeviceTest {
 protected:
  static void expect_matches_float64(const ExpertWeights& weights, DType dtype, int top_k,
                                     std::initializer_list<std::int64_t> token_counts) {
    const Experts experts = build(weights, device());
    for (const std::int64_t tokens : token_counts) {
      const Batch batch(experts, dtype, tokens, top_k);
      const auto expected = reference::experts(weights, batch.x, batch.ids, batch.weights);
      EXPECT_LE(reference::max_row_error(batch.through(experts), expected), tolerance(dtype))
          << tokens << " tokens of " << name_of(dtype);
    }
  }

  /// Channel 0 of each token through `single_weight_experts`; the other channels must be zero.
  static std::vector<double> first_channels(const ExpertWeights& weights, const Tensor& ids,
                                            const Tensor& id_weights) {
    const std::int64_t tokens = ids.shape()[0];
    const Tensor y =
        run(build(weights, device()), sixes_in_channel_zero(kBf16, tokens), ids, id_weights);
    EXPECT_THAT(reference::values(y.slice(1, 1, 128)), Each(0.0));
    return reference::values(y.slice(1, 0, 1));
  }

  const ExpertWeights small = random_experts(8, 128, 128, 1);
  const ExpertWeights four = single_weight_experts({1, 2, 3, 4});
};
EXPERTILE_ON_EVERY_DEVICE(ExpertsTest);

TEST_P(ExpertsTest, QuantisedWeightsMatchFloat64) {
  const ExpertWeights weights = random_experts(16, 512, 384, 2);
  for (const DType dtype : {kBf16, DType::kFloat16}) {
    expect_matches_float64(weights, dtype, 4, {1, 2, 7, 33, 200, 700});
  }
}

TEST_P(ExpertsTest, WidthsNeedOnlyBeWholeBlocks) {
  expect_matches_float64(random_experts(5, 336, 80, 3), kBf16, 3, {1, 9, 40, 600});
}

TEST_P(ExpertsTest, DenseWeightsOfAnyWidthMatchFloat64) {
  expect_matches_float64(random_experts(6, 256, 192, 4, kBf16), kBf16, 2, {1, 20, 900});
  expect_matches_float64(random_experts(3, 203, 77, 5, DType::kFloat16), DType::kFloat16, 2,
                         {1, 20, 400});
}

TEST_P(ExpertsTest, TakesTheMostExpertsAndChoices) {
  expect_matches_float64(random_experts(kMaxExperts, 128, 128, 6), kBf16, kMaxTopK, {1, 70});
}

// Channel c of the result is one weight of `down`, since the activations are a unit vector.
TEST_P(ExpertsTest, DecodesEveryCodeUnderEveryScaleExactly) {
  constexpr std::int64_t kScales = 254;
  std::vector<double> codes;
  std::vector<double> scales;
  for (std::int64_t row = 0; row < kScales * 16; ++row) {
    // Each row holds one code in all its 16 places, so every place of a fragment is tried.
    codes.insert(codes.end(), 8, static_cast<double>(row % 16 * 0x11));
    const std::int64_t scale = row / 16;
    scales.push_back(static_cast<double>(scale < 0x7F ? scale : scale + 1));
  }
  const std::int64_t hidden = kScales * 16;
  const QuantizedTensor down(tensor_of(DType::kUInt8, {1, hidden, 8}, codes),
                             tensor_of(DType::kUInt8, {1, hidden, 1}, scales));
  for (const DType dtype : {kBf16, DType::kFloat16}) {
    // silu(32) * (1 / 32) is 1 in any precision that we use.
    std::vector<double> identity(16 * hidden);
    for (std::int64_t i = 0; i < 16; ++i) identity[i * hidden + i] = 1;
    const auto times = [&](double factor) {
      std::vector<double> scaled = identity;
      for (double& value : scaled) value *= factor;
      return tensor_of(dtype, {1, 16, hidden}, scaled);
    };
    const Tensor y = run(build({times(32), times(1.0 / 32), down}, device()), times(1)[0],
                         filled(DType::kInt32, {16, 1}, 0), filled(kF32, {16, 1}, 1));
    const reference::Values weights = reference::values(down);
    const reference::Values results = reference::values(y);
    for (std::int64_t i = 0; i < 16 * hidden; ++i) {
      ASSERT_EQ(results[i], weights[i % hidden * 16 + i / hidden]) << name_of(dtype) << " " << i;
    }
  }
}

TEST_P(ExpertsTest, GateAndUpKeepTheirOwnGlobalScales) {
  EXPECT_THAT(first_channels(single_weight_experts({1}, 0.25F), filled(DType::kInt32, {1, 1}, 0),
                             filled(kF32, {1, 1}, 1)),
              ElementsAre(36));
}

TEST_P(ExpertsTest, SkipsIdsOutOfRangeWhateverTheirWeight) {
  const Tensor weights = tensor_of(kF32, {2, 2}, {0.5, kNan, kNan, kNan});
  for (const Tensor& ids : {tensor_of(DType::kInt32, {2, 2}, {1, -1, -1, 4}),
                            tensor_of(DType::kInt64, {2, 2}, {1, 0x1p32, -0x1p32, 0x1p32 + 1})}) {
    EXPECT_THAT(first_channels(four, ids, weights), ElementsAre(144, 0));
    EXPECT_THAT(first_channels(four, ids.slice(0, 0, 1), weights.slice(0, 0, 1)), ElementsAre(144));
    EXPECT_THAT(first_channels(four, ids.slice(0, 1, 2), weights.slice(0, 1, 2)), ElementsAre(0));
  }
}

TEST_P(ExpertsTest, ARepeatedIdCountsEachTime) {
  for (const DType dtype : {kF32, kBf16, DType::kFloat16}) {
    EXPECT_THAT(first_channels(four, filled(DType::kInt32, {1, 2}, 2),
                               tensor_of(dtype, {1, 2}, {0.5, 0.25})),
                ElementsAre(324));
  }
}

TEST_P(ExpertsTest, SumsInFloat32) {
  EXPECT_THAT(first_channels(four, tensor_of(DType::kInt32, {1, 3}, {0, 1, 3}),
                             tensor_of(kF32, {1, 3}, {256, 0.25, -64})),
              ElementsAre(72));
}

TEST_P(ExpertsTest, TakesMoreThanAHundredThousandTokens) {
  constexpr std::int64_t kTokens = 100'003;
  std::vector<double> ids;
  std::vector<double> expected;
  for (std::int64_t t = 0; t < kTokens; ++t) {
    const auto expert = static_cast<double>(t % 7 % 4);
    ids.insert(ids.end(), {expert, 0, -1});
    expected.push_back(144 * (expert + 1) + 144);
  }
  EXPECT_EQ(first_channels(four, tensor_of(DType::kInt32, {kTokens, 3}, ids),
                           filled(kF32, {kTokens, 3}, 1)),
            expected);
}

TEST_P(ExpertsTest, TakesNoTokensAndNoChoices) {
  const Experts experts = build(small, device());
  EXPECT_EQ(Batch(experts, kBf16, 0, 2).through(experts).shape(), Shape({0, 128}));
  EXPECT_THAT(reference::values(Batch(experts, kBf16, 3, 0).through(experts)), Each(0.0));
}

TEST_P(ExpertsTest, ANanStaysInItsToken) {
  const Experts experts = build(small, device());
  Batch batch(experts, kBf16, 50, 2);
  const Tensor clean = batch.through(experts);
  reference::Values x = reference::values(batch.x);
  for (std::size_t i = 25UL * 128; i < x.size(); ++i) x[i] = i % 2 == 0 ? kNan : INFINITY;
  batch.x = tensor_of(kBf16, batch.x.shape(), x);
  EXPECT_TRUE(same_bits(batch.through(experts).slice(0, 0, 25), clean.slice(0, 0, 25)));
}

TEST_P(ExpertsTest, RepeatsItsBitsFromSeveralThreads) {
  const Experts experts = build(small, device());
  const Batch batch(experts, kBf16, 1500, 4);
  const Tensor first = batch.through(experts);
  const auto repeat = [&] {
    for (int i = 0; i < 5; ++i) EXPECT_TRUE(same_bits(batch.through(experts), first));
  };
  const std::jthread other(repeat);
  repeat();
}

TEST_P(ExpertsTest, BatchInvariantResultsIgnoreTheRestOfTheBatch) {
  const Experts experts = build(random_experts(16, 512, 384, 2), device(), true);
  const Batch batch(experts, kBf16, 900, 4);
  const Tensor whole = batch.through(experts);
  for (const std::int64_t count : {1, 5, 60, 250}) {
    const auto part = [&](const Tensor& tensor) { return tensor.slice(0, 100, 100 + count); };
    EXPECT_TRUE(
        same_bits(run(experts, part(batch.x), part(batch.ids), part(batch.weights)), part(whole)));
  }
}

TEST_P(ExpertsTest, StridedAndMisalignedInputsGiveTheSameBits) {
  const Experts experts = build(small, device());
  const Tensor x = normal(kBf16, {3, 7, 129}, 1).to(device()).slice(2, 1, 129).slice(1, 0, 5);
  const Tensor ids = random_ids(15, 3, 8, 2).to(device()).slice(1, 1, 3);
  const Tensor one = filled(kF32, {1}, 0.5).to(device());
  const Tensor weights(one.data(), kF32, {15, 2}, {0, 0}, device());
  const Tensor expected = run(experts, x.to(device()), ids.to(device()), weights.to(device()));
  EXPECT_TRUE(same_bits(run(experts, x, ids, weights), expected));

  const Tensor odd = normal(kBf16, {15 * 128 + 1}, 3).to(device());
  const Tensor shifted = odd.slice(0, 1, odd.size()).reshape({15, 128});
  EXPECT_TRUE(same_bits(
      run(experts, shifted, ids, weights),
      run(experts, tensor_of(kBf16, {15, 128}, reference::values(shifted)), ids, weights)));
}

TEST_P(ExpertsTest, HowWeightsAreHeldDoesNotMatter) {
  const ExpertWeights weights = random_experts(5, 336, 80, 3);
  const auto rebuilt = [&](const auto& change) {
    const auto changed = [&](const Projection& projection) -> Projection {
      return change(std::get<QuantizedTensor>(projection));
    };
    return build({changed(*weights.gate), changed(weights.up), changed(weights.down)}, device());
  };
  const Experts plain = build(weights, device());
  const Batch batch(plain, kBf16, 30, 2);
  const Tensor expected = batch.through(plain);

  const auto on_device = [](const QuantizedTensor& stack) { return to(stack, device()); };
  const auto as_list = [](const QuantizedTensor& stack) {
    std::vector<Weight> list;
    for (int e = 0; e < 5; ++e) {
      list.emplace_back(
          QuantizedTensor(stack.codes()[e], stack.scales()[e], stack.global_scale()[e]));
    }
    return list;
  };
  EXPECT_TRUE(same_bits(batch.through(rebuilt(on_device)), expected));
  EXPECT_TRUE(same_bits(batch.through(rebuilt(swizzled)), expected));
  EXPECT_TRUE(same_bits(batch.through(rebuilt(as_list)), expected));
}

TEST_P(ExpertsTest, TakesTransposedDenseWeights) {
  const auto transposed = [](const Tensor& stack) {
    const Shape& shape = stack.shape();
    return Tensor(stack.data(), stack.dtype(), {shape[0], shape[2], shape[1]},
                  {shape[1] * shape[2], 1, shape[2]}, stack.device());
  };
  for (const Device holder : {Device::cpu(), device()}) {
    const Tensor in = normal(kBf16, {6, 256, 192}, 1, 0.06).to(holder);
    const Tensor out = normal(kBf16, {6, 192, 256}, 2, 0.07).to(holder);
    expect_matches_float64({transposed(in), transposed(in), transposed(out)}, kBf16, 2, {10});
  }
}

TEST_P(ExpertsTest, RefusesScalesThatAreNotFinite) {
  const QuantizedTensor up = random_nvfp4({8, 128, 128}, 1);
  up.scales()[5][77].data_as<std::uint8_t>()[3] = 0xFF;
  EXPECT_THAT([&] { build({small.gate, up, small.down}, device()); },
              ThrowsMessage<ValueError>(HasSubstr("up of expert 5 has a block scale that is NaN")));
  const QuantizedTensor down(up.codes(), up.scales(), INFINITY);
  EXPECT_THAT([&] { build({small.gate, small.up, down}, device()); },
              ThrowsMessage<ValueError>(HasSubstr("down of expert 0 has the global scale inf")));
}

TEST_P(ExpertsTest, ErrorsNameTheArgument) {
  EXPECT_THAT(
      [&] { build({small.gate, small.up, random_nvfp4({8, 128, 64}, 1)}, device()); },
      ThrowsMessage<ValueError>("Experts: down has shape [8, 128, 64], expected [8, 128, 128]"));

  const Experts experts = build(small, device());
  const Batch batch(experts, kBf16, 4, 2);
  EXPECT_THAT([&] { run(experts, batch.x.slice(1, 0, 64), batch.ids, batch.weights); },
              ThrowsMessage<ValueError>("Experts: x has shape [4, 64], expected [..., 128]"));
  EXPECT_THAT([&] { run(experts, batch.x, batch.weights, batch.weights); },
              ThrowsMessage<TypeError>("Experts: ids is float32, expected int32 or int64"));
  EXPECT_THAT([&] { run(experts, batch.x, batch.ids, batch.weights.slice(0, 0, 3)); },
              ThrowsMessage<ValueError>("Experts: weights has shape [3, 2], expected [4, 2]"));
  EXPECT_THAT([&] { run(experts, filled(DType::kInt32, {4, 128}, 0), batch.ids, batch.weights); },
              ThrowsMessage<TypeError>(HasSubstr("Experts: x is int32")));
  EXPECT_THAT(
      [&] {
        experts(batch.x.to(device()), batch.ids.to(device()), batch.weights.to(device()),
                Tensor::empty(kBf16, {4, 128}, device()), {});
      },
      ThrowsMessage<ValueError>(HasSubstr("Experts: workspace has 0 bytes, expected at least")));
}

TEST_P(ExpertsTest, WorkspaceGrowsWithTheBatchUpToOneGibibyte) {
  const Experts experts = build(small, device());
  std::size_t previous = 0;
  for (std::int64_t tokens = 0; tokens < std::int64_t{1} << 40; tokens += tokens / 3 + 1) {
    const std::size_t bytes = experts.workspace_size(tokens, 8);
    ASSERT_GE(bytes, previous) << tokens;
    previous = bytes;
  }
  EXPECT_LE(previous, std::size_t{1} << 30);
}

}  // namespace
}  // namespace expertile::test
