// Quantising and dequantising on a GPU. Each compiles its kernels on its first call.
#pragma once

#include <vector>

#include "expertile/quantize.hpp"
#include "jit/kernel.hpp"

namespace expertile::cuda {

/// In the order in which they run.
std::vector<jit::KernelSource> quantize_sources(DType dtype, Format format);
jit::KernelSource dequantize_source();
jit::KernelSource copy_scales_source();

void quantize(const jit::Gpu& gpu, const Tensor& weight, const QuantizedTensor& out, Stream stream);
void dequantize(const jit::Gpu& gpu, const QuantizedTensor& weight, const Tensor& out,
                Stream stream);
void copy_scales(const jit::Gpu& gpu, const QuantizedTensor& weight, ScaleLayout layout,
                 const Tensor& out, Stream stream);

}  // namespace expertile::cuda
