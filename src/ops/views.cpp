#include "ops/views.hpp"

#include <algorithm>

#include "ops/encoding.hpp"

namespace expertile::ops {

Strided strided(const Tensor& tensor) {
  static_assert(StridedLayout::kMaxRank == Shape::kMaxRank);
  StridedLayout layout;
  int used = 0;
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    const std::int64_t extent = tensor.shape()[axis];
    const std::int64_t stride = tensor.strides()[axis];
    if (extent == 1) continue;
    if (used > 0 && stride == layout.extents[used - 1] * layout.strides[used - 1]) {
      layout.extents[used - 1] *= extent;
    } else {
      layout.extents[used] = extent;
      layout.strides[used++] = stride;
    }
  }
  layout.rank = std::max(used, 1);
  return {tensor.data(), layout};
}

QuantizedMatrices matrices_of(const QuantizedTensor& quantized) {
  const Tensor& global = quantized.global_scale();
  const bool by_value = global.size() == 1 && global.device().is_cpu();
  const Encoding encoding = encoding_of(quantized);
  const Shape shape = quantized.shape();
  const std::int64_t row_blocks = quantized.scales_shape(ScaleLayout::kRowMajor)[-1];
  return {.encoding = encoding,
          .codes = strided(quantized.codes()),
          .scales = strided(quantized.scales()),
          .global_scales = by_value ? Strided{} : strided(global),
          .only_global_scale = by_value ? *global.data_as<float>() : 0,
          .swizzled = quantized.scale_layout() == ScaleLayout::kSwizzled,
          .rows = shape[-2],
          .columns = shape[-1],
          .row_blocks = row_blocks,
          .block_columns = columns_per_scale(encoding, shape[-1], row_blocks)};
}

}  // namespace expertile::ops
