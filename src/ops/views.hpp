// Tensors as the plain data that code shared by host and device reads.
#pragma once

#include "expertile/quantize.hpp"
#include "numeric/quantized_matrices.hpp"

namespace expertile::ops {

Strided strided(const Tensor& tensor);
QuantizedMatrices matrices_of(const QuantizedTensor& quantized);

}  // namespace expertile::ops
