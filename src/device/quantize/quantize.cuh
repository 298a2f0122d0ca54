// Quantising to NVFP4 is FindLargest, RoundBlocks and WriteGlobalScales in turn, after `largest` is
// zeroed. The other formats take one kernel each.
#pragma once

#include "device/quantize/params.hpp"
#include "device/vector.cuh"
#include "numeric/block_rounding.hpp"

namespace expertile::device {

/// The part of a MatrixGrid that one thread block takes.
class MatrixRun {
 public:
  __device__ MatrixRun(const MatrixGrid& grid, uint32_t run) : pieces_(grid.pieces) {
    const auto per_matrix = static_cast<uint32_t>(grid.runs_per_matrix());
    matrix_ = run / per_matrix;
    first_ = static_cast<int64_t>(run % per_matrix) * MatrixGrid::kPiecesPerRun + threadIdx.x;
  }

  __device__ int64_t matrix() const { return matrix_; }

  /// Calls `visit` with each of this thread's pieces, numbered within the matrix and in the whole.
  template <class Visit>
  __device__ __forceinline__ void for_each_piece(Visit visit) const {
#pragma unroll 1
    for (int i = 0; i < MatrixGrid::kPiecesPerThread; ++i) {
      const int64_t piece = first_ + i * MatrixGrid::kThreads;
      if (piece < pieces_) visit(piece, matrix_ * pieces_ + piece);
    }
  }

 private:
  int64_t pieces_;
  int64_t matrix_;
  int64_t first_;
};

template <class Piece>
__device__ __forceinline__ bool is_aligned_for(const void* address) {
  return reinterpret_cast<uint64_t>(address) % alignof(Piece) == 0;
}

/// Elements from `block * kCount` on, which lie in one row.
template <class T, int kCount>
__device__ __forceinline__ void load_block(const Strided& weight, int64_t block,
                                           float (&values)[kCount]) {
  struct alignas(16) Whole {
    T values[kCount];
  };
  const T* const first = &weight.at<T>(block * kCount);
  const int64_t step = weight.layout.strides[0];
  if (step == 1 && is_aligned_for<Whole>(first)) {
    const Whole whole = *reinterpret_cast<const Whole*>(first);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = to_float(whole.values[i]);
  } else {
    const T* element = first;
#pragma unroll
    for (int i = 0; i < kCount; ++i, element += step) values[i] = to_float(*element);
  }
}

/// Writes the codes of a block, at once if `all_codes` is aligned.
template <class Word, int kCount>
__device__ __forceinline__ void store_block(uint8_t* all_codes, int64_t block,
                                            const Word (&codes)[kCount]) {
  Vector<Word, kCount> whole;
#pragma unroll
  for (int i = 0; i < kCount; ++i) whole.values[i] = codes[i];
  if (is_aligned_for<decltype(whole)>(all_codes)) {
    reinterpret_cast<decltype(whole)*>(all_codes)[block] = whole;
  } else {
    memcpy(all_codes + block * sizeof(whole), &whole, sizeof(whole));
  }
}

template <class T>
struct FindLargest {
  using Params = QuantizeParams;
  static constexpr int kThreads = MatrixGrid::kThreads;
  static constexpr int kBlocksPerSm = 6;

  static __device__ void run(const Params& params) {
    const MatrixRun run(params.grid, blockIdx.x);
    nvfp4::Magnitude largest = 0;
    run.for_each_piece([&](int64_t /*within*/, int64_t block) {
      float values[nvfp4::kBlock];
      load_block<T>(params.weight, block, values);
      largest = nvfp4::largest_magnitude(values, nvfp4::kBlock, largest);
    });
    largest = __reduce_max_sync(~0U, largest);
    // Few warps hold a new maximum, so looking first spares the one address most of the atomics.
    uint32_t* const of_matrix = params.largest + run.matrix();
    if (threadIdx.x % 32 == 0 && largest > __ldcg(of_matrix)) atomicMax(of_matrix, largest);
  }
};

template <class T>
struct RoundBlocks {
  using Params = QuantizeParams;
  static constexpr int kThreads = MatrixGrid::kThreads;
  static constexpr int kBlocksPerSm = 4;

  static __device__ void run(const Params& params) {
    // Backwards, so as to start with the weights that FindLargest has left in L2.
    const MatrixRun run(params.grid, gridDim.x - 1 - blockIdx.x);
    const nvfp4::Quantizer<T> quantizer(params.largest[run.matrix()]);
    run.for_each_piece([&](int64_t /*within*/, int64_t block) {
      float values[nvfp4::kBlock];
      load_block<T>(params.weight, block, values);
      const nvfp4::Block rounded = quantizer(values);
      params.scales[block] = rounded.scale;
      store_block<uint64_t, 1>(params.codes, block, {rounded.codes});
    });
  }
};

template <class T>
struct WriteGlobalScales {
  using Params = QuantizeParams;
  static constexpr int kThreads = MatrixGrid::kThreads;
  static constexpr int kBlocksPerSm = 1;

  static __device__ void run(const Params& params) {
    const int64_t matrix = static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x;
    if (matrix >= params.grid.matrices) return;
    uint32_t& slot = params.largest[matrix];
    slot = bit_cast<uint32_t>(nvfp4::Quantizer<T>(slot).global_scale());
  }
};

/// `Round` is one of block_rounding.hpp.
template <class T, template <class> class Round>
struct RoundOwnBlocks {
  using Params = QuantizeParams;
  static constexpr int kThreads = MatrixGrid::kThreads;
  static constexpr int kBlocksPerSm = 2;

  static __device__ void run(const Params& params) {
    const MatrixRun run(params.grid, blockIdx.x);
    run.for_each_piece([&](int64_t within, int64_t block) {
      float values[kRoundedColumns];
      load_block<T>(params.weight, block, values);
      const auto rounded = Round<T>()(values);
      reinterpret_cast<decltype(rounded.scale)*>(params.scales)[block] = rounded.scale;
      store_block(params.codes, block, rounded.codes);
      if (within == 0) params.largest[run.matrix()] = bit_cast<uint32_t>(1.0F);
    });
  }
};

/// A thread block takes the weights under one scale, and holds them in its registers.
template <class T>
struct RoundFp8Blocks {
  using Params = QuantizeParams;
  static constexpr int kThreads = Params::kFp8Threads;
  static constexpr int kBlocksPerSm = 1;

  static __device__ void run(const Params& params) {
    constexpr int kSide = scale_block(Encoding::kFp8).rows;
    constexpr int kCount = kSide * kSide / kThreads;
    const int64_t matrix = blockIdx.x / params.grid.pieces;
    const int64_t piece = blockIdx.x % params.grid.pieces;
    const int64_t across = ceil_div(params.columns, kSide);
    const int64_t row = piece / across * kSide + threadIdx.x * kCount / kSide;
    const int64_t column = piece % across * kSide + threadIdx.x * kCount % kSide;
    const bool inside = row < params.rows && column < params.columns;
    const int64_t own = ((matrix * params.rows + row) * params.columns + column) / kCount;

    float values[kCount] = {};
    if (inside) load_block<T>(params.weight, own, values);
    __shared__ nvfp4::Magnitude of_warps[kThreads / 32];
    of_warps[threadIdx.x / 32] = __reduce_max_sync(~0U, nvfp4::largest_magnitude(values, kCount));
    __syncthreads();
    const RoundToFp8 round(__reduce_max_sync(~0U, of_warps[threadIdx.x % 32]));

    uint8_t codes[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) codes[i] = round(values[i]);
    if (inside) store_block(params.codes, own, codes);
    if (threadIdx.x != 0) return;
    reinterpret_cast<float*>(params.scales)[blockIdx.x] = round.scale();
    if (piece == 0) params.largest[matrix] = bit_cast<uint32_t>(1.0F);
  }
};

struct Dequantize {
  using Params = DequantizeParams;
  static constexpr int kThreads = MatrixGrid::kThreads;
  static constexpr int kBlocksPerSm = 6;

  static __device__ void run(const Params& params) {
    const MatrixRun run(params.grid, blockIdx.x);
    run.for_each_piece([&](int64_t within, int64_t piece) {
      float values[Params::kPiece];
      params.weight.decode<Params::kPiece>(run.matrix(), within * Params::kPiece, values);
      float* const out = params.out + piece * Params::kPiece;
      if (is_aligned_for<float4>(params.out)) {
        *reinterpret_cast<float4*>(out) = {values[0], values[1], values[2], values[3]};
      } else {
#pragma unroll
        for (int i = 0; i < Params::kPiece; ++i) out[i] = values[i];
      }
    });
  }
};

struct CopyScales {
  using Params = CopyScalesParams;
  static constexpr int kThreads = MatrixGrid::kThreads;
  static constexpr int kBlocksPerSm = 4;

  static __device__ void run(const Params& params) {
    const MatrixRun run(params.grid, blockIdx.x);
    run.for_each_piece([&](int64_t quad, int64_t /*piece*/) {
      params.weight.copy_scale_quad(run.matrix(), quad, params.to_swizzled, params.out);
    });
  }
};

}  // namespace expertile::device
