// The grouped GEMM's plans: which is chosen, and that each is right when it is forced.
#include <gtest/gtest.h>

#include "cuda/grouped/grouped_gemm.hpp"
#include "support/devices.hpp"
#include "support/gpus.hpp"
#include "support/kernel_quality.hpp"
#include "support/layers.hpp"
#include "support/products.hpp"
#include "support/tensors.hpp"

namespace expertile::test {
namespace {

using cuda::Dealing;
using ops::Encoding;

/// A plan looks only at shapes.
Tensor shaped(const Shape& shape) {
  static std::uint16_t unread;
  return {&unread, DType::kBFloat16, shape};
}

/// For `count` like products of dense tokens and packed NVFP4 weights.
cuda::GroupedPlan plan_for(std::int64_t count, std::int64_t m, std::int64_t n, std::int64_t k) {
  const GemmGroup group{shaped({count, m, k}), shaped({count, n, k}), shaped({count, m, n})};
  return cuda::plan_grouped_gemm(
      {.groups = {&group, 1}, .a = Encoding::kBFloat16, .b_packed = true}, h100());
}

TEST(GroupedPlan, TilesFollowTheRowsOfAGroup) {
  EXPECT_LE(plan_for(64, 2, 4096, 4096).tile.tokens, 32);
  EXPECT_EQ(plan_for(64, 30, 4096, 4096).tile.tokens, 32);
  EXPECT_EQ(plan_for(8, 4096, 4096, 4096).tile.rows(), 256);
}

TEST(GroupedPlan, SplitsKOnlyWhereTilesAreFewAndDeep) {
  EXPECT_EQ(plan_for(1, 8, 1024, 16384).dealing, Dealing::kSplit);
  EXPECT_EQ(plan_for(1, 8, 1024, 128).dealing, Dealing::kInTurn);
  EXPECT_EQ(plan_for(8, 4096, 4096, 4096).dealing, Dealing::kClaimed);
}

TEST(GroupedPlan, AStackIsNotPlannedForOneEvenWave) {
  const GemmGroup stack{shaped({1024, 7168}), shaped({8, 4096, 7168}), shaped({1024, 4096})};
  const Tensor offsets = shaped({8});
  const cuda::GroupedPlan plan = cuda::plan_grouped_gemm(
      {.groups = {&stack, 1}, .offsets = &offsets, .a = Encoding::kBFloat16, .b_packed = true},
      h100());
  EXPECT_NE(plan.dealing, Dealing::kInTurn);
  EXPECT_GT(plan.tile.tokens, 32);
}

class GroupedKernels : public CompileTest {
 protected:
  static void expect_clean_on(const jit::GpuFacts& gpu, const ops::GroupedGemmCall& call) {
    std::vector sources{cuda::prepare_source(call)};
    for (const device::TileConfig& tile : cuda::grouped_tiles(call.b, call.b_packed, gpu)) {
      sources.push_back(cuda::grouped_gemm_source(call, tile));
    }
    expect_clean(sources, gpu);
  }
};

TEST_F(GroupedKernels, Nvfp4) {
  expect_clean_on(h100(), {.a = Encoding::kBFloat16, .b_packed = true, .out = DType::kBFloat16});
  expect_clean_on(h100(), {.b_packed = false});
}

TEST_F(GroupedKernels, Dense) {
  expect_clean_on(h100(), {.b = Encoding::kFloat16, .b_packed = true, .out = DType::kFloat32});
  expect_clean_on(h100(), {.a = Encoding::kBFloat16, .b = Encoding::kBFloat16});
}

TEST_F(GroupedKernels, Portable) {
  expect_clean_on(a100(), {.a = Encoding::kFloat16, .b_packed = false});
  expect_clean_on(rtx3090(), {.a = Encoding::kBFloat16, .b = Encoding::kBFloat16});
  expect_clean_on(b200(), {.b_packed = true});
}

class GpuGroupedPlans : public GpuTest {
 protected:
  /// Each tile, or `only` one, and each way of dealing them out.
  static void expect_right_under_each(const std::vector<Product>& products,
                                      const std::optional<std::vector<double>>& ends = {},
                                      const std::optional<device::TileConfig>& only = {}) {
    const Device device = Device::cuda();
    const jit::Gpu gpu(0);
    std::vector<GemmGroup> groups;
    for (const Product& product : products) groups.push_back(product.group);
    const Tensor offsets =
        ends ? tensor_of(DType::kInt32, {std::ssize(*ends)}, *ends).to(device) : Tensor();
    const ops::GroupedGemmCall call = ops::describe_grouped_gemm(groups, ends ? &offsets : nullptr);

    for (const device::TileConfig& tile : cuda::grouped_tiles(call.b, call.b_packed, gpu.facts())) {
      if (only && tile != *only) continue;
      for (const auto& [dealing, blocks] :
           {std::pair{Dealing::kInTurn, 5}, std::pair{Dealing::kClaimed, 7},
            std::pair{Dealing::kSplit, 11}, std::pair{Dealing::kSplit, 200}}) {
        const cuda::GroupedPlan plan{tile, dealing, blocks};
        const Guarded scratch(cuda::grouped_gemm_workspace_size(gpu, call, plan), device);
        for (const GemmGroup& group : groups)
          gpu.fill(group.out.data(), 0xFF, group.out.bytes(), {});
        cuda::grouped_gemm(gpu, call, plan, Arena(scratch.workspace().data), {});
        for (const Product& product : products) {
          ASSERT_TRUE(is_right(product, ends)) << cuda::source_of(tile) << ", " << blocks;
        }
      }
    }
  }

  /// No K fills its last stage, and the longest wraps every ring of them. Some tiles are split
  /// among several blocks, and there are more blocks than a GPU can hold at once.
  static void expect_right(const GemmTypes& types) {
    SCOPED_TRACE(types);
    const Device device = Device::cuda();
    expect_right_under_each({random_product(types, {5, 6736}, {72, 6736}, device),
                             random_product(types, {161, 208}, {260, 208}, device),
                             random_product(types, {3, 0}, {8, 0}, device),
                             random_product(types, {33, 1104}, {132, 1104}, device)});
    std::vector<double> ends{0};
    for (int rows = 1; rows < 165; rows += 16) ends.push_back(ends.back() + rows);
    ends.insert(ends.begin() + 3, 30, ends[2]);
    const auto rows = static_cast<std::int64_t>(ends.back()) + 9;
    expect_right_under_each(
        {random_product(types, {rows, 336}, {std::ssize(ends), 20, 336}, device)}, ends);
  }
};

TEST_F(GpuGroupedPlans, PackedNvfp4) {
  expect_right({DType::kBFloat16, kNvfp4, true, DType::kBFloat16});
}

TEST_F(GpuGroupedPlans, PackedInt4InGroupsOf128) {
  std::vector<Product> products;
  for (const auto& [m, k] : {std::pair{5, 6784}, {161, 384}, {33, 1152}}) {
    products.emplace_back(
        normal(DType::kBFloat16, {m, k}, 1).to(Device::cuda()),
        to(random_quantized({Format::kInt4, DType::kBFloat16, 128}, {260, k}, 2), Device::cuda()),
        GemmTypes{.a = DType::kBFloat16, .b = {}, .packed = true, .out = DType::kFloat32});
  }
  expect_right_under_each(products);
}

TEST_F(GpuGroupedPlans, OddNumbersOfTiles) {
  const GemmTypes types{DType::kBFloat16, kNvfp4, true, DType::kBFloat16};
  for (const device::TileConfig& tile :
       cuda::grouped_tiles(Encoding::kNvfp4, types.packed, jit::gpu_facts(0))) {
    std::vector<Product> products;
    for (const std::int64_t spans : {1, 3, 5}) {
      products.push_back(random_product(types, {spans * tile.tokens, 128}, {3L * tile.rows(), 128},
                                        Device::cuda()));
    }
    expect_right_under_each(products, {}, tile);
  }
}

TEST_F(GpuGroupedPlans, StoredNvfp4) { expect_right({kNvfp4, kNvfp4, false}); }

TEST_F(GpuGroupedPlans, StoredDense) {
  expect_right({DType::kBFloat16, DType::kBFloat16, false, DType::kBFloat16});
}

}  // namespace
}  // namespace expertile::test
