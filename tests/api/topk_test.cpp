#include "support/topk.hpp"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <random>

#include "expertile/error.hpp"
#include "support/cpu_targets.hpp"
#include "support/devices.hpp"
#include "support/tensors.hpp"

namespace expertile::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

class TopKTest : public DeviceTest {
 protected:
  struct Found {
    Tensor values;
    Tensor indices;
  };

  /// Outputs and workspace start as rubbish, and the workspace is misaligned and has guard bytes.
  static Found run(const Tensor& x, std::int64_t k, const TopKOptions& options = {}) {
    constexpr std::int64_t kGuard = 65;
    const Tensor placed = x.device() == device() ? x : x.to(device());
    const Shape shape = topk_shape(placed, k, options);
    const auto bytes = static_cast<std::int64_t>(topk_workspace_size(placed, k, options));
    const Tensor space = filled(DType::kUInt8, {bytes + 2 * kGuard}, 0xA5).to(device());
    Found found{filled(x.dtype(), shape, 77).to(device()),
                filled(DType::kInt64, shape, -1).to(device())};
    topk(placed, k, options, found.values, found.indices,
         {space.data_as<char>() + kGuard, static_cast<std::size_t>(bytes)});
    for (const std::int64_t first : {std::int64_t{0}, kGuard + bytes}) {
      EXPECT_THAT(vector_of<std::uint8_t>(space.slice(0, first, first + kGuard)),
                  testing::Each(0xA5));
    }
    return found;
  }

  static std::vector<std::int64_t> indices(const std::vector<double>& row, std::int64_t k,
                                           const TopKOptions& options = {}) {
    return vector_of<std::int64_t>(
        run(tensor_of(DType::kFloat32, {std::ssize(row)}, row), k, options).indices);
  }

  /// A case with `rows` rows of up to `longest` elements, and all else drawn from `seed`.
  static void check_drawn(std::uint32_t seed, std::int64_t rows, std::int64_t longest) {
    std::mt19937 random(seed);
    const auto up_to = [&](std::int64_t most) {  // As often short as long.
      return std::llround(std::pow(most, std::uniform_real_distribution()(random)));
    };
    const DType dtype = kTopKTypes.at(random() % kTopKTypes.size());
    const auto pattern = static_cast<Pattern>(random() % kPatterns);
    const std::int64_t length = longest / up_to(32);
    const std::int64_t k = random() % 8 == 0 ? length : up_to(length);
    const int dim = static_cast<int>(random() % 3);
    const TopKOptions options{dim, random() % 3 != 0, random() % 4 != 0};
    Shape shape{1, 1, 1};
    shape[dim] = length;
    shape[(dim + 1) % 3] = up_to(rows);
    shape[(dim + 2) % 3] = up_to(rows / shape[(dim + 1) % 3]);

    const Tensor x = patterned(dtype, shape, pattern, seed);
    const Found found = run(x, k, options);
    EXPECT_TRUE(is_topk(x, options, found.values, found.indices))
        << fmt::format("seed {}: {} {}, k {}, dim {}, pattern {}", seed, name_of(dtype),
                       shape.str(), k, dim, static_cast<int>(pattern));
  }
};

TEST_P(TopKTest, EqualsAStableSortOfShortRows) {
  for (std::uint32_t seed = 0; seed < 100; ++seed) check_drawn(seed, 300, 33);
  for (std::uint32_t seed = 100; seed < 400; ++seed) check_drawn(seed, 40, 1536);
}

TEST_P(TopKTest, EqualsAStableSortOfLongRows) {
  for (std::uint32_t seed = 1000; seed < 1150; ++seed) check_drawn(seed, 4, 40'000);
  for (std::uint32_t seed = 2000; seed < 2040; ++seed) check_drawn(seed, 2, 600'000);
}

TEST_P(TopKTest, FollowsTheOneOrderAtEveryLength) {
  for (const std::size_t length : {6, 200, 5000, 70'000}) {
    std::vector<double> row{-0.0, 0.0, -kNan, 5, kNan, 5};
    row.resize(length, -1);
    EXPECT_THAT(indices(row, 6), ElementsAre(2, 4, 3, 5, 0, 1)) << length;
  }
  EXPECT_THAT(indices({0.0, -0.0, -kNan, 5, kNan, 5}, 6, {.largest = false}),
              ElementsAre(0, 1, 3, 5, 2, 4));
}

TEST_P(TopKTest, TakesKFromZeroToTheLength) {
  const std::vector<double> row{-kInfinity, 2, -kInfinity};
  EXPECT_THAT(indices(row, 0), IsEmpty());
  EXPECT_THAT(indices(row, 3), ElementsAre(1, 0, 2));
  EXPECT_THAT(indices(row, 2), ElementsAre(1, 0));
  EXPECT_THAT([&] { indices(row, 4); },
              ThrowsMessage<ValueError>(HasSubstr("topk: k is 4, expected 0 to 3")));
  EXPECT_THROW(indices(row, -1), ValueError);
}

TEST_P(TopKTest, TakesScalarsAndEmptyArrays) {
  EXPECT_THAT(vector_of<float>(run(filled(DType::kFloat32, {}, 3), 1).values), ElementsAre(3));
  EXPECT_EQ(run(Tensor::empty(DType::kFloat32, {0, 128}), 8).values.shape(), (Shape{0, 8}));
  EXPECT_EQ(run(Tensor::empty(DType::kInt32, {4, 0}), 0).values.shape(), (Shape{4, 0}));
}

TEST_P(TopKTest, ReadsAnyStrides) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    const Tensor host = patterned(dtype, {200'000}, Pattern::kNormal, 1);
    const Tensor placed = host.to(device());
    for (const std::int64_t length : {100, 3000, 40'000}) {
      for (const Shape& strides : {Shape{length + 3, 0, 1}, {1, 2, -2}, {7, length, 0}}) {
        const auto view = [&](const Tensor& all) {
          return Tensor(all[90'001].data(), dtype, {2, 2, length}, strides, all.device());
        };
        const Found found = run(view(placed), 20);
        EXPECT_TRUE(is_topk(view(host).to(Device::cpu()), {}, found.values, found.indices))
            << length << " " << strides.str();
      }
    }
  }
}

TEST_P(TopKTest, NamesWhatIsWrong) {
  const Tensor x = Tensor::empty(DType::kFloat32, {2, 100'000}, device());
  const Tensor values = Tensor::empty(DType::kFloat32, {2, 3}, device());
  const Tensor indices = Tensor::empty(DType::kInt64, {2, 3}, device());
  const auto refuses = [](const char* text) { return ThrowsMessage<Error>(HasSubstr(text)); };
  EXPECT_THAT([&] { topk_shape(x, 1, {.dim = 2}); }, refuses("dim is 2, expected -2 to 1"));
  EXPECT_THAT([&] { topk_shape(Tensor::empty(DType::kUInt8, {4}), 1); }, refuses("x is uint8"));
  EXPECT_THAT([&] { topk(x, 4, {}, values, indices, {}); }, refuses("values has shape [2, 3]"));
  EXPECT_THAT([&] { topk(x, 3, {}, values, values, {}); }, refuses("indices is float32"));
  EXPECT_THAT([&] { topk(x, 3, {}, values, indices, {}); }, refuses("workspace has 0 bytes"));
  const Tensor endless(x.data(), x.dtype(), {std::int64_t{1} << 40}, {0}, device());
  EXPECT_THAT([&] { topk_shape(endless, 1); }, refuses("expected at most 2^36"));
}

EXPERTILE_ON_EVERY_DEVICE(TopKTest);

testing::AssertionResult is_right_on_the_cpu(const Tensor& x, std::int64_t k,
                                             const TopKOptions& options) {
  const Tensor values = Tensor::empty(x.dtype(), x.shape().with_last(k));
  const Tensor indices = Tensor::empty(DType::kInt64, values.shape());
  std::vector<char> workspace(topk_workspace_size(x, k, options));
  topk(x, k, options, values, indices, {workspace.data(), workspace.size()});
  return is_topk(x, options, values, indices) << " for " << x.shape().str() << ", k " << k;
}

// The sizes at which the CPU changes its method are multiples of the vector's length.
TEST_P(CpuTarget, TopKEqualsAStableSort) {
  std::uint32_t seed = 0;
  for (std::int64_t length = 1; length < 4000; length += 1 + length / 2) {
    for (std::int64_t k = length; k > 0; k /= 3, ++seed) {
      const DType dtype = kTopKTypes.at(seed % kTopKTypes.size());
      const Tensor x =
          patterned(dtype, {3, length}, static_cast<Pattern>(seed / 7 % kPatterns), seed);
      EXPECT_TRUE(is_right_on_the_cpu(x, k, {.dim = 1, .largest = seed % 5 != 0}));
    }
  }
}

TEST_P(CpuTarget, TopKOfALargePartEqualsAStableSort) {
  for (std::uint32_t seed = 0; seed < kTopKTypes.size() * kPatterns; ++seed) {
    const Tensor x = patterned(kTopKTypes.at(seed / kPatterns), {1, 40'001},
                               static_cast<Pattern>(seed % kPatterns), seed);
    const TopKOptions options{.dim = 1, .largest = seed % 3 != 0, .sorted = seed % 5 != 0};
    EXPECT_TRUE(is_right_on_the_cpu(x, seed % 7 == 0 ? 40'000 : 8200, options)) << "seed " << seed;
  }
}

TEST_P(CpuTarget, TopKSurvivesASampleThatMisleads) {
  std::vector<double> row(8192 * 4);  // Zero, but for the elements that are sampled.
  for (std::size_t i = 0; i < 4096; ++i) row[8 * i + i * i % 61 % 8] = 1 + static_cast<double>(i);
  EXPECT_TRUE(
      is_right_on_the_cpu(tensor_of(DType::kFloat32, {1, std::ssize(row)}, row), 8192, {.dim = 1}));
}

}  // namespace
}  // namespace expertile::test
