#pragma once

#include "numeric/encoding.hpp"
#include "numeric/strided.hpp"

namespace expertile {

/// A QuantizedTensor as plain data. `ops::matrices_of` makes one.
struct QuantizedMatrices {
  Encoding encoding = Encoding::kNvfp4;
  Strided codes;
  Strided scales;
  Strided global_scales;  ///< With no data, every matrix has `only_global_scale`.
  float only_global_scale = 0;
  bool swizzled = false;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_blocks = 0;     ///< The scales of a row...
  int64_t block_columns = 0;  ///< ...and the columns under each.

  EXPERTILE_SHARED float global_scale(int64_t matrix) const {
    return global_scales.data == nullptr ? only_global_scale : global_scales.at<float>(matrix);
  }

  /// Writes the kCount values from element `first` of a matrix, where kCount divides both `first`
  /// and 16.
  template <int kCount>
  EXPERTILE_SHARED void decode(int64_t matrix, int64_t first, float* values) const {
    const int64_t index =
        scale_index(swizzled, matrix, first / columns, first % columns / block_columns);
    const float scale =
        scale_value(encoding, load_scale(encoding, scales.data, scales.layout.offset_of(index)));
    const float global = global_scale(matrix);
    const uint8_t* const run =
        &codes.at<uint8_t>((matrix * rows * columns + first) / columns_per_element(encoding));
    for (int i = 0; i < kCount; ++i) {
      values[i] = code_value(encoding, run, codes.layout.strides[0], i) * scale * global;
    }
  }

  EXPERTILE_SHARED int64_t scale_index(bool in_swizzled, int64_t matrix, int64_t row,
                                       int64_t block) const {
    if (in_swizzled) {
      return matrix * nvfp4::swizzled_size(rows, row_blocks) +
             nvfp4::swizzled_index(row, block, row_blocks);
    }
    const int block_rows = scale_block(encoding).rows;
    return (matrix * ceil_div(rows, block_rows) + row / block_rows) * row_blocks + block;
  }

  /// A quad is four neighbouring one-byte scales of a row. These cover a matrix and its padding.
  EXPERTILE_SHARED int64_t scale_quads() const {
    return nvfp4::swizzled_size(rows, row_blocks) / nvfp4::kSwizzleColumns;
  }

  /// Writes one quad to its place in `out`, the contiguous scales of all the matrices.
  EXPERTILE_SHARED void copy_scale_quad(int64_t matrix, int64_t quad, bool to_swizzled,
                                        uint8_t* out) const {
    const int64_t row_quads = ceil_div(row_blocks, nvfp4::kSwizzleColumns);
    const int64_t row = quad / row_quads;
    const int64_t first = quad % row_quads * nvfp4::kSwizzleColumns;
    const int64_t from = scale_index(swizzled, matrix, row, first);
    const int64_t to = scale_index(to_swizzled, matrix, row, first);
    for (int i = 0; i < nvfp4::kSwizzleColumns; ++i) {
      if (row < rows && first + i < row_blocks) {
        out[to + i] = scales.at<uint8_t>(from + i);
      } else if (to_swizzled) {
        out[to + i] = 0;
      }
    }
  }
};

}  // namespace expertile
