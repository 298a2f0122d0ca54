// From a program to CUDA C++, over the vocabulary of device/tile.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tile/facts.hpp"
#include "tile/ir.hpp"

namespace expertile::tile {

/// What the emitted text needs to have included.
inline constexpr std::string_view kCudaHeader = "device/tile/tile.cuh";
inline constexpr std::string_view kCudaKernelType = "TracedKernel";

struct CudaKernel {
  /// Defines kCudaKernelType, whose parameters are a 64-bit word for each of the program's.
  std::string definitions;
  std::int64_t shared_bytes = 0;
};

/// Throws a ValueError if a tile is too large for that many warps.
CudaKernel emit_kernel(const Program& program, const std::vector<Pattern>& parameters, int warps);

}  // namespace expertile::tile
