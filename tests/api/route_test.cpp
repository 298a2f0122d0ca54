#include <fmt/format.h>
#include <gmock/gmock.h>

#include <array>
#include <limits>
#include <numeric>

#include "expertile/expertile.hpp"
#include "reference/reference.hpp"
#include "support/devices.hpp"
#include "support/tensors.hpp"

namespace expertile::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr std::array kScores{Score::kSoftmax, Score::kSigmoid, Score::kSqrtSoftplus};

constexpr Routing kDeepSeekV3{.top_k = 8,
                              .score = Score::kSigmoid,
                              .renormalize = true,
                              .scale = 2.5F,
                              .groups = 8,
                              .top_groups = 4};

struct Chosen {
  std::vector<std::int32_t> ids;
  std::vector<float> weights;

  bool operator==(const Chosen&) const = default;
};

Tensor row_of(const std::vector<double>& values, DType dtype = DType::kFloat32) {
  return tensor_of(dtype, {1, std::ssize(values)}, values);
}

class RouteTest : public DeviceTest {
 protected:
  /// Views that are on the device already keep their strides.
  static Tensor placed(const Tensor& tensor) {
    return tensor.device() == device() ? tensor : tensor.to(device());
  }

  static Chosen run(const Tensor& logits, const Routing& routing,
                    const std::optional<Tensor>& bias = {}) {
    const Shape shape{logits.shape()[0], routing.top_k};
    const Tensor ids = filled(DType::kInt32, shape, -1).to(device());
    const Tensor weights = filled(DType::kFloat32, shape, kNan).to(device());
    route(placed(logits), routing, bias ? std::optional(placed(*bias)) : std::nullopt, ids,
          weights);
    return {vector_of<std::int32_t>(ids), vector_of<float>(weights)};
  }

  /// Tokens whose choice float32 cannot decide are left out, and must be few.
  static void expect_like_reference(const Tensor& logits, const Routing& routing,
                                    const std::optional<Tensor>& bias = {}) {
    SCOPED_TRACE(fmt::format("{} {}, top {}, {} of {} groups", logits.shape().str(),
                             routing.score.name(), routing.top_k, routing.top_groups,
                             routing.groups));
    const Chosen chosen = run(logits, routing, bias);
    const reference::Routes expected = reference::route(logits, routing, bias);
    int undecided = 0;
    for (std::size_t i = 0; i < chosen.ids.size(); ++i) {
      if (chosen.ids[i] != expected.ids[i]) {
        ASSERT_LT(expected.margins[i / routing.top_k], 1e-6) << "slot " << i;
        ++undecided;
      } else {
        ASSERT_NEAR(chosen.weights[i], expected.weights[i], 5e-6 * expected.weights[i]) << i;
      }
    }
    EXPECT_LE(undecided, std::ssize(chosen.ids) / 100);
  }
};

TEST_P(RouteTest, MatchesFloat64ForRealModels) {
  for (const std::int64_t tokens : {1, 37, 1100}) {
    const auto logits = [&](int experts) { return normal(DType::kFloat32, {tokens, experts}, 1); };
    const auto bias = [](int experts) { return normal(DType::kFloat32, {experts}, 2, 0.1); };
    expect_like_reference(logits(8), {.top_k = 2, .renormalize = true});
    expect_like_reference(logits(128), {.top_k = 8, .renormalize = true});
    expect_like_reference(
        logits(160),
        {.top_k = 6, .scale = 16, .groups = 8, .top_groups = 3, .group_rank = GroupRank::kMax});
    expect_like_reference(logits(256), kDeepSeekV3, bias(256));
    expect_like_reference(
        logits(384), {.top_k = 6, .score = Score::kSqrtSoftplus, .renormalize = true}, bias(384));
    expect_like_reference(logits(512), {.top_k = 22, .score = Score::kSigmoid}, bias(512));
    expect_like_reference(logits(1024), {.top_k = 32});
  }
}

TEST_P(RouteTest, TakesGroupsOfAnySize) {
  for (const auto& [experts, groups, top_groups] :
       {std::array{12, 12, 5}, {15, 5, 2}, {6, 2, 2}, {210, 3, 1}, {1024, 512, 9}}) {
    expect_like_reference(normal(DType::kFloat32, {33, experts}, 3),
                          {.top_k = 5, .groups = groups, .top_groups = top_groups});
  }
}

TEST_P(RouteTest, TakesHalfPrecisionLogitsAndBias) {
  expect_like_reference(normal(DType::kBFloat16, {50, 256}, 4), kDeepSeekV3,
                        normal(DType::kFloat16, {256}, 5, 0.1));
  expect_like_reference(normal(DType::kFloat16, {50, 64}, 6), {.top_k = 6});
}

TEST_P(RouteTest, TakesAnyNumberOfExperts) {
  for (const int experts : {1, 3, 60, 513}) {
    std::vector<double> rising(experts);
    for (int i = 0; i < experts; ++i) rising[i] = static_cast<double>(i) / experts;
    std::vector<std::int32_t> expected(std::min(experts, 10));
    std::iota(expected.rbegin(), expected.rend(), experts - expected.size());
    EXPECT_EQ(run(row_of(rising), {.top_k = static_cast<int>(expected.size())}).ids, expected);
  }
}

TEST_P(RouteTest, FollowsTheOneOrder) {
  EXPECT_THAT(
      run(row_of({-0.0, 0.0, -kNan, 5, kNan, 5}), {.top_k = 6, .score = Score::kSigmoid}).ids,
      ElementsAre(2, 4, 3, 5, 0, 1));
}

TEST_P(RouteTest, TellsSaturatedScoresApart) {
  EXPECT_THAT(
      run(row_of({20, 40, 30, -200, -150, -300}), {.top_k = 6, .score = Score::kSigmoid}).ids,
      ElementsAre(1, 2, 0, 4, 3, 5));
}

TEST_P(RouteTest, GivesDistinctIdsWhateverTheLogits) {
  std::vector<double> logits;
  for (const double value : {kNan, -kInfinity, kInfinity}) logits.insert(logits.end(), 8, value);
  for (int i = 0; i < 8; ++i) logits.push_back(i);
  for (const Score score : kScores) {
    const Chosen chosen =
        run(tensor_of(DType::kFloat32, {4, 8}, logits),
            {.top_k = 3, .score = score, .renormalize = true}, filled(DType::kFloat32, {8}, 0));
    EXPECT_THAT(chosen.ids, ElementsAre(0, 1, 2, 0, 1, 2, 0, 1, 2, 7, 6, 5));
    EXPECT_NEAR(chosen.weights[9] + chosen.weights[10] + chosen.weights[11], 1, 1e-6);
  }
}

TEST_P(RouteTest, NeverChoosesFromADroppedGroup) {
  const Routing routing{.top_k = 2,
                        .score = Score::kSigmoid,
                        .groups = 2,
                        .top_groups = 1,
                        .group_rank = GroupRank::kMax};
  const Chosen chosen =
      run(row_of({0, 0, 0, 0}), routing, tensor_of(DType::kFloat32, {4}, {-2, -2, -kInfinity, -1}));
  EXPECT_THAT(chosen.ids, ElementsAre(3, 2));
  EXPECT_THAT(chosen.weights, ElementsAre(0.5F, 0.5F));
}

TEST_P(RouteTest, RenormalisesScoresThatUnderflow) {
  const Tensor logits = row_of({-301, -300, 0, -302, -3e38, -303, -304, -305});
  const Tensor bias = tensor_of(DType::kFloat32, {8}, {3, 4, 0, 2, 0, 0, 0, 0});
  for (const Score score : kScores) {
    expect_like_reference(logits, {.top_k = 3, .score = score, .renormalize = true}, bias);
  }
}

TEST_P(RouteTest, RoundsScoresToTheInputTypeOnRequest) {
  const Tensor logits = row_of({7, 8, 4}, DType::kBFloat16);
  Routing routing{.top_k = 3, .score = Score::kSigmoid};
  EXPECT_THAT(run(logits, routing).ids, ElementsAre(1, 0, 2));
  routing.precision = Precision::kInput;
  EXPECT_EQ(run(logits, routing), (Chosen{{0, 1, 2}, {1, 1, 251.0F / 256}}));
}

TEST_P(RouteTest, GivesATokenTheSameBitsInAnyBatch) {
  for (const int experts : {128, 160}) {
    const Tensor logits = normal(DType::kFloat32, {1100, experts}, 7);
    Chosen all = run(logits, {.top_k = 8});
    all.ids.resize(20 * 8);
    all.weights.resize(20 * 8);
    EXPECT_EQ(run(logits.slice(0, 0, 20), {.top_k = 8}), all);
  }
}

TEST_P(RouteTest, ReadsStridedInputs) {
  const Tensor logits = normal(DType::kFloat32, {9, 256}, 8);
  const Tensor bias = normal(DType::kFloat32, {512}, 9, 0.1);
  const auto views = [&](const Tensor& from_logits, const Tensor& from_bias) {
    const Device on = from_logits.device();
    return std::pair(
        Tensor(from_logits.data_as<float>() + 1, DType::kFloat32, {8, 256}, {1, 8}, on),
        Tensor(from_bias.data_as<float>() + 511, DType::kFloat32, {256}, {-2}, on));
  };
  const Tensor placed_logits = placed(logits);
  const Tensor placed_bias = placed(bias);
  const auto [strided_logits, strided_bias] = views(placed_logits, placed_bias);
  const auto [host_logits, host_bias] = views(logits, bias);
  EXPECT_EQ(run(strided_logits, kDeepSeekV3, strided_bias),
            run(host_logits.to(Device::cpu()), kDeepSeekV3, host_bias.to(Device::cpu())));
}

TEST_P(RouteTest, TakesNoTokens) {
  EXPECT_EQ(run(Tensor::empty(DType::kFloat32, {0, 8}), {.top_k = 2}), Chosen{});
}

TEST_P(RouteTest, NamesWhatIsWrong) {
  EXPECT_THAT([] { run(row_of({1, 2}), {.top_k = 3}); },
              ThrowsMessage<ValueError>(HasSubstr("top_k is 3, expected at most the 2 experts")));
  EXPECT_THAT([] { run(row_of({1, 2, 3}), {.top_k = 1, .groups = 2}); },
              ThrowsMessage<ValueError>(HasSubstr("groups is 2, expected a divisor")));
  EXPECT_THAT([] { run(row_of({1, 2}, DType::kFloat64), {.top_k = 1}); },
              ThrowsMessage<TypeError>(HasSubstr("logits is float64")));
}

EXPERTILE_ON_EVERY_DEVICE(RouteTest);

}  // namespace
}  // namespace expertile::test
