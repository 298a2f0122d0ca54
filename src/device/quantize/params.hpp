#pragma once

#include "numeric/quantized_matrices.hpp"

namespace expertile::device {

/// How a grid covers equal matrices: each thread block takes a run of pieces from one of them, and
/// each of its threads a few of those.
struct MatrixGrid {
  static constexpr int kThreads = 256;
  static constexpr int kPiecesPerThread = 4;
  static constexpr int kPiecesPerRun = kThreads * kPiecesPerThread;

  int64_t matrices;
  int64_t pieces;  ///< Of each matrix.

  EXPERTILE_SHARED int64_t runs_per_matrix() const { return ceil_div(pieces, kPiecesPerRun); }
  EXPERTILE_SHARED int64_t runs() const { return matrices * runs_per_matrix(); }
};

struct QuantizeParams {
  static constexpr int kFp8Threads = 1024;

  MatrixGrid grid;  ///< A piece is what shares a scale.
  Strided weight;
  int64_t rows;
  int64_t columns;
  uint8_t* codes;
  uint8_t* scales;
  /// The global scales' memory. NVFP4 keeps each matrix's largest magnitude there at first.
  uint32_t* largest;
};

struct DequantizeParams {
  static constexpr int kPiece = 4;  ///< Values, which make one 16-byte store.

  MatrixGrid grid;
  QuantizedMatrices weight;
  float* out;
};

struct CopyScalesParams {
  MatrixGrid grid;  ///< A piece is a quad of scales.
  QuantizedMatrices weight;
  bool to_swizzled;
  uint8_t* out;
};

}  // namespace expertile::device
