// What every use of the GEMM kernel needs to know of a tile configuration.
#pragma once

#include <array>
#include <string>

#include "device/gemm/config.hpp"
#include "jit/kernel.hpp"
#include "ops/experts.hpp"

namespace expertile::cuda {

/// How weights lie in a stage, and what they are decoded to.
struct UnitFormat : ops::Packing {
  bool to_fp8 = false;

  // NOLINTBEGIN(misc-explicit-constructor): either alone means exact weights.
  UnitFormat(Encoding encoding) : Packing(encoding) {}
  UnitFormat(Packing packing, bool to_fp8 = false) : Packing(packing), to_fp8(to_fp8) {}
  // NOLINTEND(misc-explicit-constructor)

  /// The k in a K block.
  int depth() const { return device::kBlockK * (to_fp8 ? 2 : 1); }
};

int unit_bytes(UnitFormat weights);

/// `config`, for the shared memory of this GPU and a main loop that it has.
device::TileConfig fitted(device::TileConfig config, const jit::GpuFacts& gpu);

/// From the narrowest to the widest.
using Tiles = std::array<device::TileConfig, 4>;

/// On Hopper, the caller's own configurations for such weights; elsewhere, the portable ones. The
/// other quantised formats get those of NVFP4, cut to fit.
Tiles tiles_for(UnitFormat weights, const jit::GpuFacts& gpu, const Tiles& hopper_nvfp4,
                const Tiles& hopper_dense);

/// As a template argument.
std::string source_of(const device::TileConfig& config);

jit::Launch gemm_launch(const device::TileConfig& config, UnitFormat weights, std::int64_t blocks);

/// The time that an SM takes for one K block of a tile, when tiles compute `width` tokens on
/// average.
double block_nanoseconds(const device::TileConfig& config, UnitFormat weights, double width);

/// The time of a kernel that reads `bytes` from memory, and whose tiles would take the busiest SM
/// `busiest_sm` nanoseconds if they were all in L2.
double kernel_nanoseconds(double busiest_sm, double bytes, int stages_in_flight,
                          const jit::GpuFacts& gpu);

/// Of a warpgroup that has an SM to itself, with no other to fill its stalls.
inline constexpr double kLoneWarpgroupSlowdown = 1.35;
/// What an SM can read from L2.
inline constexpr double kSmBytesPerNanosecond = 60;

}  // namespace expertile::cuda
