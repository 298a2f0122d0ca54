// How a grouped GEMM is cut up and dealt out: a pure function of shapes and of the GPU.
#pragma once

#include <cstdint>

#include "cuda/gemm/tiles.hpp"
#include "ops/grouped_gemm.hpp"

namespace expertile::cuda {

enum class Dealing : std::uint8_t {
  kInTurn,   ///< Blocks take whole tiles in turn, which needs no counter.
  kClaimed,  ///< A whole tile goes to whichever block is free.
  kSplit,    ///< Blocks get equal shares, and split tiles along K where those meet.
};

struct GroupedPlan {
  device::TileConfig tile;
  Dealing dealing;
  int blocks;
  int span_rows = tile.tokens;  ///< Fewer than fit may give a better number of tiles.
  bool weights_read_once = false;
};

/// The configurations that a first call with such a B compiles.
Tiles grouped_tiles(UnitFormat b, bool b_packed, const jit::GpuFacts& gpu);

/// The plan that should be fastest.
GroupedPlan plan_grouped_gemm(const ops::GroupedGemmCall& call, const jit::GpuFacts& gpu);

}  // namespace expertile::cuda
