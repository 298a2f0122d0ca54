// The arguments of the packing kernel. The host includes this too.
#pragma once

#include "numeric/encoding.hpp"

namespace expertile::device {

/// An [N, K] matrix as its owner stores it. Strides count elements.
struct StoredMatrix {
  const void* values;
  int64_t row_stride;
  int64_t column_stride;
  const void* scales;
  int64_t scale_row_stride;
  int64_t scale_column_stride;
  int scale_columns;  ///< The k under one scale.
  bool swizzled_scales;
};

/// What packing finds out about a matrix. It starts as zeros.
///
/// The scales of every format but NVFP4 span all of float32. They are packed relative to the
/// matrix's largest power of two, which joins the global scale.
struct ScaleSurvey {
  /// Exponents are counted from this far below 2^0, and from as far above it.
  static constexpr int kReach = 256;

  int not_finite;
  // Of the scales that multiply something other than zero.
  int largest_from_below;
  int least_from_above;

  EXPERTILE_SHARED bool is_empty() const { return largest_from_below == 0; }
  EXPERTILE_SHARED int largest() const { return is_empty() ? 0 : largest_from_below - kReach; }
  /// In octaves.
  EXPERTILE_SHARED int span() const {
    return is_empty() ? 0 : largest() - (kReach - least_from_above);
  }
};

EXPERTILE_SHARED constexpr bool needs_survey(Encoding encoding) {
  return is_quantized(encoding) && encoding != Encoding::kNvfp4;
}

/// The widest survey that is decoded exactly, for float16 or for bfloat16 tokens. Powers that go
/// into the weights end where the type's subnormals do. Scales that go into the sums must leave
/// float32 room for 2^36, the largest sum of float16 tokens and codes.
EXPERTILE_SHARED constexpr int widest_span(Encoding encoding, bool float16) {
  if (!is_int4(encoding)) return float16 ? 22 : 131;
  return encoding == Encoding::kInt4 && !float16 ? 141 : 90;
}

struct PackParams {
  StoredMatrix matrices[2];
  int matrix_count;  ///< 2 to alternate the rows of gate and up.
  int rows;          ///< Of each.
  int k;
  int k_blocks;
  uint8_t* packed;
  ScaleSurvey* surveys;  ///< One for each matrix.
};

}  // namespace expertile::device
