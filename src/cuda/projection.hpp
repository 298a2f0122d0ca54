// One of a layer's GEMM kernels, and its launch.
#pragma once

#include <cstdint>

#include "cuda/gemm/weights.hpp"
#include "device/gemm/config.hpp"
#include "device/layer/schedule.hpp"
#include "jit/kernel.hpp"

namespace expertile::cuda {

/// What a GEMM does in a layer, which decides its token source and epilogue.
enum class GemmRole : std::uint8_t {
  kGateUp,  ///< Gathers tokens; stores activations, tiled.
  kDown,    ///< Reads those; stores rows of the tokens' type.
  kLogits,  ///< Gathers tokens; stores rows of float32. A latent projection is one too.
};

struct GemmSpec {
  GemmRole role;
  WeightShape weights;
  DType dtype;
  device::TileConfig config;
  const tile::Formula* activation = nullptr;  ///< Of kGateUp.
  bool biased = false;
  bool weighs_tokens = false;  ///< By `row_scales`, as fp8 weights always do.

  jit::KernelSource source() const;
};

class Gemm {
 public:
  Gemm(const jit::Gpu& gpu, const GemmSpec& spec);

  const GemmSpec& spec() const { return spec_; }

  void operator()(const device::GemmParams& params, Stream stream) const;

 private:
  GemmSpec spec_;
  jit::Kernel kernel_;
  int resident_blocks_;
};

}  // namespace expertile::cuda
