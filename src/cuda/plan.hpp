// Which tiles run a batch: a pure function of shapes and of the GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "cuda/gemm/weights.hpp"
#include "device/gemm/config.hpp"
#include "jit/gpu.hpp"

namespace expertile::cuda {

/// The tile configurations of the two projections. They share the spans, and so their rule.
struct TilePair {
  device::TileConfig gate_up;
  device::TileConfig down;
};

/// What one batch asks of some experts.
struct Load {
  WeightShape gate_up;
  WeightShape down;
  std::int64_t tokens;
  int experts;         ///< Among which the tokens are routed...
  int top_k;           ///< ...to this many each.
  int common_experts;  ///< That every token meets as well.
};

struct Plan {
  std::size_t tiles;  ///< Which of the candidates.
  bool sorts;         ///< If not, each slot is a span of its own.
  bool hands_over;    ///< Whether down starts on the spans that gate and up have finished.
};

/// The pairs that a layer compiles, from the narrowest to the widest.
std::vector<TilePair> candidate_tiles(const WeightShape& gate_up, const WeightShape& down,
                                      const jit::GpuFacts& gpu);

/// The plan that should be fastest on average, over even and skewed routing.
Plan choose_plan(std::span<const TilePair> candidates, const Load& load, const jit::GpuFacts& gpu);

}  // namespace expertile::cuda
