#include "cuda/plan.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "cuda/grouped/plan.hpp"
#include "support/gpus.hpp"

namespace expertile::cuda {
namespace {

using test::h100;

struct Model {
  int hidden;
  int intermediate;
  int experts;
  int top_k;
  ops::Encoding encoding = ops::Encoding::kNvfp4;

  Load load(std::int64_t tokens, int common = 0) const {
    return {{encoding, 2 * intermediate, hidden},
            {encoding, hidden, intermediate},
            tokens,
            experts,
            top_k,
            common};
  }
  std::vector<TilePair> tiles() const {
    return candidate_tiles(load(1).gate_up, load(1).down, h100());
  }
  Plan plan(std::int64_t tokens, int common = 0) const {
    return choose_plan(tiles(), load(tokens, common), h100());
  }
  int tile_tokens(std::int64_t tokens, int common = 0) const {
    return tiles()[plan(tokens, common).tiles].down.tokens;
  }
};

constexpr Model kQwen{2048, 768, 128, 8};
constexpr Model kDeepSeek{7168, 2048, 256, 8};

TEST(Plan, EveryCandidateFitsAnSmAndSharesItsSpans) {
  for (const jit::GpuFacts& gpu : test::every_gpu()) {
    for (const UnitFormat format :
         {ops::Packing{Encoding::kNvfp4}, {Encoding::kInt4Float32, 128}, {Encoding::kBFloat16}}) {
      const auto expect_fits = [&](const device::TileConfig& tile) {
        EXPECT_GE(tile.stages(unit_bytes(format)), gpu.runs_wgmma() ? 3 : 2) << gpu.name;
        EXPECT_LE(tile.shared_bytes(unit_bytes(format)), gpu.shared_bytes_per_block) << gpu.name;
      };
      for (const TilePair& pair : candidate_tiles({format, 1536, 2048}, kQwen.load(1).down, gpu)) {
        EXPECT_EQ(pair.gate_up.tokens, pair.down.tokens);
        EXPECT_EQ(pair.gate_up.token_step, pair.down.token_step);
        EXPECT_EQ(pair.gate_up.twinned, pair.down.twinned);
        expect_fits(pair.gate_up);
      }
      std::ranges::for_each(grouped_tiles(format, true, gpu), expect_fits);
    }
  }
}

TEST(Plan, SortsWhereExpertsAreLikelyToRepeat) {
  EXPECT_FALSE(kQwen.plan(1).sorts);
  EXPECT_FALSE(kQwen.plan(2).sorts);
  EXPECT_TRUE(kQwen.plan(16).sorts);
  EXPECT_TRUE(kDeepSeek.plan(8192).sorts);
}

TEST(Plan, SortsALoneTokenWhoseLastWaveDownCanFill) {
  EXPECT_TRUE(kDeepSeek.plan(1, 1).hands_over);
  // Wider tiles would leave a last wave of a few, which down must wait for.
  EXPECT_EQ(kDeepSeek.tile_tokens(1, 1), 8);
}

TEST(Plan, HandsOverOnlyWhereKernelsCanOverlap) {
  const Load load = kQwen.load(1024);
  for (const jit::GpuFacts& gpu : test::every_gpu()) {
    EXPECT_EQ(choose_plan(candidate_tiles(load.gate_up, load.down, gpu), load, gpu).hands_over,
              gpu.compute_capability >= 90)
        << gpu.name;
  }
}

TEST(Plan, LeavesTheNarrowestTileBeforeAPopularExpertOutgrowsIt) {
  EXPECT_EQ(kQwen.tile_tokens(64), 32);
}

TEST(Plan, LeavesTheNarrowestTileWhereItsTilesAreShorterThanAClaim) {
  const Model split_eight_ways{7168, 256, 256, 8};
  EXPECT_EQ(split_eight_ways.tile_tokens(16), 32);
}

TEST(Plan, TilesFollowTheLoadOfAnExpert) {
  EXPECT_EQ(kQwen.tile_tokens(1), 8);
  EXPECT_EQ(kQwen.tile_tokens(1024), 96);
  EXPECT_EQ(kQwen.tile_tokens(8192), 144);
  EXPECT_EQ(kDeepSeek.tile_tokens(1024), 96);
  EXPECT_EQ(kDeepSeek.tile_tokens(1024, 1), 96);
  EXPECT_EQ(kDeepSeek.tile_tokens(8192, 1), 144);
}

TEST(Plan, TwinsTakeOnlyDenseExpertsThatNeedSeveralSpans) {
  const auto twinned = [](const Model& model, std::int64_t tokens) {
    return model.tiles()[model.plan(tokens, 1).tiles].down.twinned;
  };
  const Model dense{7168, 2048, 32, 4, ops::Encoding::kFloat16};
  EXPECT_FALSE(twinned(dense, 256));
  EXPECT_TRUE(twinned(dense, 2048));
  EXPECT_TRUE(twinned(dense, 8192));
  EXPECT_FALSE(twinned(kDeepSeek, 8192));
}

TEST(SpanRule, CoversEveryRowWithSpansThatFitAndAreNeverEmpty) {
  for (const device::SpanRule rule : {device::SpanRule{8, 8}, {144, 16}, {144, 16, 2}}) {
    for (int rows = 1; rows < 2000; ++rows) {
      const int count = rule.count(rows);
      ASSERT_EQ(count % rule.multiple, 0);
      ASSERT_LE(count, rule.most_spans(rows, 1));
      int covered = 0;
      for (int i = 0; i < count; ++i) {
        const auto [first, length] = rule.span(rows, count, i);
        ASSERT_TRUE(length > 0 && length <= rule.most_rows) << rows;
        ASSERT_TRUE(first == covered || length == rows) << rows;
        covered = first + length;
      }
      ASSERT_EQ(covered, rows);
    }
  }
}

TEST(Plan, ASharedExpertAloneGetsEnoughTilesToFillTheGpu) {
  const Model shared{7168, 2048, 1, 0};
  EXPECT_FALSE(shared.plan(128, 1).sorts);
  EXPECT_LE(shared.tile_tokens(128, 1), 32);
  EXPECT_EQ(shared.tile_tokens(16384, 1), 144);
}

TEST(Plan, ATokenMayHaveMoreChoicesThanThereAreExperts) {
  const Model few{128, 128, 2, 32};
  EXPECT_TRUE(few.plan(5000).sorts);
}

}  // namespace
}  // namespace expertile::cuda
