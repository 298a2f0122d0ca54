#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/kernels.hpp"
#include "numeric/strided.hpp"

namespace expertile::cpu {

inline constexpr int kRegionAlignment = 4;

/// Some rows of a matrix, over some blocks of columns. Whatever lies beyond the matrix is zero.
struct Region {
  std::int64_t first_row;
  int rows;
  std::int64_t first_block;  ///< A multiple of kRegionAlignment.
  std::int64_t blocks;
};

/// The rows of a panel, from `first_row` on.
struct PanelRows {
  std::byte* panel;
  int panel_rows;
  int first_row;
  int group = ops::Packing::kLeastGroup;
};

/// A view of one matrix as its owner stores it, which reads it into the forms that kernels take.
class StoredMatrix {
 public:
  StoredMatrix(ops::Encoding encoding, const ops::Matrix& matrix);
  /// Matrix `index` of a stack, or the only one.
  StoredMatrix(const Tensor& dense, std::int64_t index);
  StoredMatrix(const QuantizedTensor& quantized, std::int64_t index);

  float global_scale() const { return global_scale_; }

  /// Writes a region in the layout of layout.hpp, in which all is finite. Returns a bit for each
  /// row of the region that has a scale or a code that is not.
  std::uint32_t pack(const Region& region, const PanelRows& to) const;

  /// Writes the rows of a region as `type`, `stride` bytes apart, without the global scale. The
  /// matrix has all those rows, and is aligned.
  void read(const Region& region, const Kernels& kernels, DType type, std::byte* to,
            std::int64_t stride) const;

 private:
  struct ScaleRow;

  StoredMatrix(ops::Encoding encoding, const Tensor& values, std::int64_t index);
  void set_scales(const Tensor& scales, ScaleLayout layout, std::int64_t index);

  const std::byte* address(std::int64_t row, std::int64_t element) const {
    return values_ + row * row_step_ + element * element_step_;
  }
  /// The rows of a region that the matrix has.
  int rows_in(const Region& region) const;
  ScaleRow scale_row(std::int64_t row) const;

  std::uint32_t pack_nvfp4(const Region& region, const PanelRows& to) const;
  std::uint32_t pack_groups(const Region& region, const PanelRows& to) const;
  template <class Element, class Unit>
  void pack_dense(const Region& region, const PanelRows& to) const;
  void decode(std::int64_t row, std::int64_t first_block, std::int64_t blocks, float* to) const;

  ops::Encoding encoding_;
  std::int64_t rows_;
  std::int64_t columns_;
  // An element is a dense value or a byte of codes. Steps are in bytes.
  const std::byte* values_;
  std::int64_t row_step_;
  std::int64_t element_step_;

  Strided scales_;
  bool swizzled_ = false;
  std::int64_t scale_columns_ = 1;  ///< Under one scale.
  /// Row-major scales have the three strides below. Swizzled ones start at an index into `scales_`.
  std::int64_t first_scale_ = 0;
  std::int64_t scale_row_step_ = 0;
  std::int64_t scale_step_ = 0;
  float global_scale_ = 1;
};

}  // namespace expertile::cpu
