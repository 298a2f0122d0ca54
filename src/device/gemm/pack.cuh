// Packs one expert's projection into the order of layout.hpp. A block writes one unit's K block.
//
// A format that needs the survey of a whole matrix is packed twice: the first run completes it.
#pragma once

#include "device/gemm/formats.cuh"
#include "device/gemm/pack_params.hpp"

namespace expertile::device {

/// Reads a thread's two rows from the stored matrices, with zeros past their edges.
class StoredPair {
 public:
  /// A scale, as significand * 2^exponent.
  struct SplitScale {
    bool is_zero;
    float significand;  ///< From 1 up to 2 in size, even for zero.
    int exponent;
    /// A scale that the survey did not count multiplies only zeros, and is held to its span.
    int octaves_below_largest;
    ScaleSurvey& survey;

    __device__ void count() const {
      raise(survey.largest_from_below, ScaleSurvey::kReach + exponent);
      raise(survey.least_from_above, ScaleSurvey::kReach - exponent);
    }
  };

  __device__ StoredPair(const PackParams& params, Encoding encoding, int first_row)
      : params_(params), encoding_(encoding), first_row_(first_row) {}

  __device__ uint32_t dense_bits(int half, int k) const { return value<uint16_t>(half, k, k); }

  /// Two codes of four bits.
  __device__ uint32_t code_byte(int half, int k) const { return value<uint8_t>(half, k, k / 2); }

  __device__ uint32_t e4m3_code(int half, int k) const {
    const uint32_t code = value<uint8_t>(half, k, k);
    if (nvfp4::is_nan_scale(code)) survey(half).not_finite = 1;
    return code;
  }

  /// Its bits.
  __device__ uint32_t scale(int half, int k) const {
    if (!inside(half, k)) return 0;
    const StoredMatrix& from = params_.matrices[matrix(half)];
    const ScaleBlock block = scale_block(encoding_);
    const int column = k / (is_int4(encoding_) ? from.scale_columns : block.columns);
    const int64_t index =
        from.swizzled_scales
            ? nvfp4::swizzled_index(row(half), column, params_.k / block.columns)
            : row(half) / block.rows * from.scale_row_stride + column * from.scale_column_stride;
    const uint32_t bits = load_scale(encoding_, from.scales, index);
    if (!is_finite(scale_value(encoding_, bits))) survey(half).not_finite = 1;
    return bits;
  }

  __device__ SplitScale split_scale(int half, int k) const {
    const float value = scale_value(encoding_, scale(half, k));
    int above = 0;
    const float significand = 2 * frexpf(value == 0 ? 1 : value, &above);
    ScaleSurvey& all = survey(half);
    return {value == 0, significand, above - 1,
            min(max(all.largest() - (above - 1), 0), all.span()), all};
  }

 private:
  __device__ int matrix(int half) const { return params_.matrix_count == 2 ? half : 0; }
  __device__ ScaleSurvey& survey(int half) const { return params_.surveys[matrix(half)]; }
  __device__ int row(int half) const {
    return params_.matrix_count == 2 ? first_row_ / 2 : first_row_ + half;
  }
  __device__ bool inside(int half, int k) const {
    return row(half) < params_.rows && k < params_.k;
  }

  template <class Stored>
  __device__ uint32_t value(int half, int k, int column) const {
    if (!inside(half, k)) return 0;
    const StoredMatrix& from = params_.matrices[matrix(half)];
    return static_cast<const Stored*>(
        from.values)[row(half) * from.row_stride + column * from.column_stride];
  }

  /// Few threads hold a new maximum, so looking first spares the one address most of the atomics.
  __device__ static void raise(int& maximum, int value) {
    if (value > __ldcg(&maximum)) atomicMax(&maximum, value);
  }

  const PackParams& params_;
  Encoding encoding_;
  int first_row_;
};

template <class Unit>
struct Pack {
  using Params = PackParams;
  static constexpr int kThreads = kWarpgroup;
  static constexpr int kBlocksPerSm = 1;

  __device__ static void run(const Params& params) {
    const int k_blocks = params.k_blocks;
    const int unit = blockIdx.x / k_blocks;
    Unit::pack(params.packed + int64_t{blockIdx.x} * Unit::kBytes, threadIdx.x,
               blockIdx.x % k_blocks * Unit::kDepth,
               StoredPair(params, Unit::kEncoding, pair_row(unit, threadIdx.x)));
  }
};

}  // namespace expertile::device
