// What comes before and after the GEMM of a matrix that every token meets.
#pragma once

#include "device/layer/linear_params.hpp"
#include "numeric/half.hpp"

namespace expertile::device {

/// An RMS norm, with a block for each token.
template <class T>
struct NormalizeRows {
  using Params = NormalizeRowsParams;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerSm = 4;

  __device__ static void run(const Params& params) {
    const int64_t first = int64_t{blockIdx.x} * params.width;
    const T* const from = static_cast<const T*>(params.from) + first;
    float squares = 0;
    for (int i = threadIdx.x; i < params.width; i += kThreads) {
      squares = fmaf(to_float(from[i]), to_float(from[i]), squares);
    }
    const float factor = rsqrtf(sum_of_block(squares) / params.width + params.epsilon);
    for (int i = threadIdx.x; i < params.width; i += kThreads) {
      static_cast<T*>(params.to)[first + i] =
          from_float<T>(to_float(from[i]) * factor * params.weights[i]);
    }
  }

 private:
  __device__ static float sum_of_block(float value) {
    __shared__ float of_warps[kThreads / 32];
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(~0U, value, distance);
    }
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (const float part : of_warps) sum += part;
    return sum;
  }
};

/// Rounds the GEMM's padded rows to contiguous ones. The grid is tokens by stretches of a row.
template <class T>
struct NarrowRows {
  using Params = NarrowRowsParams;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerSm = 4;

  __device__ static void run(const Params& params) {
    const int64_t token = blockIdx.x;
    const int column = blockIdx.y * kThreads + threadIdx.x;
    if (column >= params.width) return;
    T& y = static_cast<T*>(params.y)[token * params.width + column];
    const float before = params.adds ? to_float(y) : 0.0F;
    y = from_float<T>(params.sums[token * params.sum_stride + column] + before);
  }
};

}  // namespace expertile::device
