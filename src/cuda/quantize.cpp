#include "cuda/quantize.hpp"

#include <fmt/format.h>

#include "cuda/type_name.hpp"
#include "device/quantize/params.hpp"
#include "ops/views.hpp"

namespace expertile::cuda {
namespace {

using device::MatrixGrid;

constexpr std::string_view kHeader = "device/quantize/quantize.cuh";

MatrixGrid grid_of(const Shape& shape, int piece) {
  return {.matrices = shape.without_last(2).product(), .pieces = shape[-2] * shape[-1] / piece};
}

jit::Launch launch_of(std::int64_t blocks) {
  return {.blocks = blocks, .threads = MatrixGrid::kThreads};
}

}  // namespace

std::vector<jit::KernelSource> quantize_sources(DType dtype, Format format) {
  const auto of = [&](std::string_view kernel, std::string_view more = "") {
    return fmt::format("{}<{}{}>", kernel, type_name(dtype), more);
  };
  switch (format) {
    case Format::kMxfp4:
      return {{"quantize_mxfp4", kHeader, of("RoundOwnBlocks", ", RoundToMxfp4")}};
    case Format::kInt4:
      return {{"quantize_int4", kHeader, of("RoundOwnBlocks", ", RoundToInt4")}};
    case Format::kFp8:
      return {{"quantize_fp8", kHeader, of("RoundFp8Blocks")}};
    case Format::kNvfp4:
      break;
  }
  return {{"quantize_find_largest", kHeader, of("FindLargest")},
          {"quantize_round_blocks", kHeader, of("RoundBlocks")},
          {"quantize_global_scales", kHeader, of("WriteGlobalScales")}};
}

jit::KernelSource dequantize_source() { return {"dequantize", kHeader, "Dequantize"}; }

jit::KernelSource copy_scales_source() { return {"copy_scales", kHeader, "CopyScales"}; }

void quantize(const jit::Gpu& gpu, const Tensor& weight, const QuantizedTensor& out,
              Stream stream) {
  if (out.global_scale().size() == 0) return;
  // Of an empty matrix there is only the global scale to write. NVFP4's kernels make it 1.
  const Format format = weight.size() > 0 ? out.format() : Format::kNvfp4;
  std::vector<jit::Kernel> kernels;
  for (const jit::KernelSource& source : quantize_sources(weight.dtype(), format)) {
    kernels.emplace_back(gpu, source);
  }
  const MatrixGrid grid = grid_of(out.scales().shape(), 1);
  const device::QuantizeParams params{.grid = grid,
                                      .weight = ops::strided(weight),
                                      .rows = weight.shape()[-2],
                                      .columns = weight.shape()[-1],
                                      .codes = out.codes().data_as<std::uint8_t>(),
                                      .scales = out.scales().data_as<std::uint8_t>(),
                                      .largest = out.global_scale().data_as<std::uint32_t>()};
  if (format == Format::kFp8) {
    kernels[0]({.blocks = out.scales().size(), .threads = device::QuantizeParams::kFp8Threads},
               params, stream);
  } else if (format == Format::kNvfp4) {
    gpu.fill(params.largest, 0, out.global_scale().bytes(), stream);
    kernels[0](launch_of(grid.runs()), params, stream);
    kernels[1](launch_of(grid.runs()), params, stream);
    kernels[2](launch_of(ceil_div(grid.matrices, MatrixGrid::kThreads)), params, stream);
  } else {
    kernels[0](launch_of(grid.runs()), params, stream);
  }
}

void dequantize(const jit::Gpu& gpu, const QuantizedTensor& weight, const Tensor& out,
                Stream stream) {
  const device::DequantizeParams params{
      .grid = grid_of(out.shape(), device::DequantizeParams::kPiece),
      .weight = ops::matrices_of(weight),
      .out = out.data_as<float>()};
  jit::Kernel(gpu, dequantize_source())(launch_of(params.grid.runs()), params, stream);
}

void copy_scales(const jit::Gpu& gpu, const QuantizedTensor& weight, ScaleLayout layout,
                 const Tensor& out, Stream stream) {
  const QuantizedMatrices matrices = ops::matrices_of(weight);
  const device::CopyScalesParams params{
      .grid = {.matrices = out.shape().without_last(2).product(), .pieces = matrices.scale_quads()},
      .weight = matrices,
      .to_swizzled = layout == ScaleLayout::kSwizzled,
      .out = out.data_as<std::uint8_t>()};
  jit::Kernel(gpu, copy_scales_source())(launch_of(params.grid.runs()), params, stream);
}

}  // namespace expertile::cuda
