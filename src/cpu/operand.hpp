#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/arena.hpp"
#include "cpu/elements.hpp"
#include "cpu/kernels.hpp"
#include "cpu/panels.hpp"
#include "numeric/basics.hpp"

namespace expertile::cpu {

inline constexpr std::int64_t kCacheLineBytes = 64;
inline constexpr std::int64_t kMaxRowPadding = 2 * kCacheLineBytes;
/// From this many rows to a panel, the matrix unit repays its separate decoding.
inline constexpr std::int64_t kManyRows = 6;

/// An odd number of cache lines keeps the rows of a tile out of each other's cache sets.
constexpr std::int64_t padded_row_bytes(std::int64_t bytes) {
  return (ceil_div(bytes, kCacheLineBytes) | 1) * kCacheLineBytes;
}

/// Rows in a workspace that are to be multiplied by some panels, in the type that suits those.
class Operand {
 public:
  Operand(Arena& arena, const Kernels& kernels, const Panels& panels, DType token_type,
          std::int64_t rows, bool many_rows = false)
      : kernels_(kernels),
        panels_(panels),
        type_(kernels.operand_type(panels.packing().encoding, token_type, many_rows)),
        element_bytes_(static_cast<std::int64_t>(size_of(type_))),
        stride_(padded_row_bytes(columns() * element_bytes_)),
        data_(arena.take(rows * stride_)) {}

  DType type() const { return type_; }
  std::int64_t columns() const { return panels_.blocks() * kBlockColumns; }
  std::int64_t stride() const { return stride_; }
  std::byte* at(std::int64_t row, std::int64_t column = 0) const {
    return data_ + row * stride_ + column * element_bytes_;
  }

  /// Fills the rows from `x`, which is [rows, width].
  void load(const void* x, DType dtype, std::int64_t rows, std::int64_t width) const {
#pragma omp parallel for if (rows * width >= kMinParallelElements)
    for (std::int64_t row = 0; row < rows; ++row) {
      kernels_.convert(at(row), type_,
                       static_cast<const std::byte*>(x) + row * width * size_of(dtype), dtype,
                       width);
      std::memset(at(row, width), 0, (columns() - width) * element_bytes_);
    }
  }

  /// Multiplies one panel by rows `row_of(0)` to `row_of(count - 1)`.
  template <class RowOf>
  void multiply(int expert, std::int64_t panel, int count, RowOf row_of, Sums& sums) const {
    const void* rows[kMaxGroupRows];
    for (int i = 0; i < count; ++i) rows[i] = at(row_of(i));
    kernels_.multiply(panels_.packing(), panels_.panel(expert, panel), panels_.blocks(), type_,
                      std::span(rows, count), sums);
  }

 private:
  const Kernels& kernels_;
  const Panels& panels_;
  DType type_;
  std::int64_t element_bytes_;
  std::int64_t stride_;
  std::byte* data_;
};

}  // namespace expertile::cpu
