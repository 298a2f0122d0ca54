// How weights are packed for the CPU: what the packer writes and the kernels read.
//
// A vector's lanes run across the rows of a matrix, and each token's value is broadcast to them. No
// sum ever crosses lanes, so a result depends on nothing but its own row and token.
//
//   strip   as many consecutive rows as a vector has float lanes
//   panel   two strips, read together from start to end: gate and up, or two of one matrix
//   group   the columns of a panel that share their scales: a line of those, then its blocks
//   block   16 columns of a panel, as a sequence of lines
//   line    one unit from each row of the panel
//
//   encoding      blocks in a group   the lines of a block
//   nvfp4         1                   2 of 32-bit words with eight codes each
//   mxfp4         2                   the same
//   int4          2, 4 or 8           the same
//   fp8           4, or what is left  8 of two codes each
//   bfloat16                          8 of 32-bit words with two values each
//   float16                           16 of values
//   float32                           16 of values
//
// MXFP4 and INT4 scales are as they were stored. FP8 has just a float for each strip. Rows and
// columns beyond the matrix are zero.
#pragma once

#include <cstdint>

#include "ops/experts.hpp"

namespace expertile::cpu {

inline constexpr int kBlockColumns = 16;
inline constexpr int kPanelStrips = 2;
inline constexpr int kMaxLanes = 16;

/// Of a panel with `rows` rows.
struct PanelLayout : ops::Packing {
  int rows;

  /// A power of two.
  constexpr int group_blocks() const {
    if (!is_quantized(encoding)) return 1;
    return encoding == Encoding::kFp8 ? 4 : scale_columns() / kBlockColumns;
  }

  /// Of a group.
  constexpr int scale_bytes() const {
    if (!is_quantized(encoding)) return 0;
    return scale_block(encoding).scale_bytes * (encoding == Encoding::kFp8 ? kPanelStrips : rows);
  }

  constexpr int block_bytes() const {
    if (is_quantized(encoding)) return rows * kBlockColumns / columns_per_element(encoding);
    return rows * kBlockColumns * (encoding == Encoding::kFloat32 ? 4 : 2);
  }

  /// Of the first `blocks` blocks, with their scales.
  constexpr std::int64_t bytes(std::int64_t blocks) const {
    return ceil_div(blocks, group_blocks()) * scale_bytes() + blocks * block_bytes();
  }
};

/// The nibble of a word that holds its column `column`, 0 to 7. Columns 2i and 2i + 1 lie 16 bits
/// apart, so that one shift and one look-up make a pair of bfloat16; columns 0 to 3 are the low
/// nibbles of the four bytes, so that one byte shuffle decodes them all.
constexpr int nibble_of_column(int column) { return column % 2 * 4 + (column & 2) + column / 4; }

/// An NVFP4 scale is an unsigned e5m3 with no subnormals: byte b is worth the float whose bits are
/// (b << 20) + kScaleBias. The sign of an e4m3 scale moves into its codes, and zero clears them.
/// Kernels decode codes as whole numbers, at twice their value, so the packed scale is halved.
inline constexpr int kScaleShift = 20;
inline constexpr std::uint32_t kScaleBias = (127U - 10) << 23;

/// Kernels decode FP8 codes through float16, at this much under their value.
inline constexpr float kFp8Gain = 256;

}  // namespace expertile::cpu
