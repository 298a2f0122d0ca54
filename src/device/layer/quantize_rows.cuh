// Rounds rows to e4m3, each under a scale of its own, for `Nvfp4AsFp8Unit`. Rows are padded with
// zeros to whole K blocks, in which byte 16 c + 4 t + e holds k = 32 t + 4 c + e.
#pragma once

#include "device/gemm/layout.hpp"
#include "device/layer/params.hpp"
#include "device/ptx/launch.cuh"
#include "device/vector.cuh"
#include "numeric/nvfp4_rounding.hpp"

namespace expertile::device {

/// A team of threads takes a row of `kWidth` elements, a multiple of 16, and reads it twice.
template <class T, int kWidth, int kStride>
struct QuantizeRows {
  using Params = QuantizeRowsParams;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerSm = 4;

  __device__ static void run(const Params& params) {
    const int thread = threadIdx.x % kTeam;
    // From the last row back: L2 still has the rows that were written last, and will have those
    // that are read first.
    const int wanted = (gridDim.x - 1 - blockIdx.x) * (kThreads / kTeam) + threadIdx.x / kTeam;
    const int row = min(wanted, params.rows - 1);
    const T* const from = static_cast<const T*>(params.from) + int64_t{row} * kStride;
    // In this order, since the GEMM behind us reads its schedule at once.
    wait_for_previous_kernel();
    release_next_kernel();

    float largest = kSmallest;
#pragma unroll 4
    for (int chunk = thread; chunk < kChunks; chunk += kTeam) {
      float values[16];
      load(values, from, chunk);
#pragma unroll
      for (const float value : values) largest = fmaxf(largest, fabsf(value));
    }
    largest = largest_of_team(largest);
    if (wanted != row) return;

    const float factor = nvfp4::kMaxScale / largest;
    auto* const to = static_cast<Vector<uint32_t, 4>*>(params.to) + int64_t{row} * kChunks;
#pragma unroll 4
    for (int chunk = thread; chunk < kChunks; chunk += kTeam) {
      float values[16];
      load(values, from, chunk);
      Vector<uint32_t, 4> bytes;
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        const float* const four = values + 4 * t;
        bytes.values[t] = narrow_to_e4m3(four[0] * factor, four[1] * factor) |
                          narrow_to_e4m3(four[2] * factor, four[3] * factor) << 16;
      }
      to[chunk] = bytes;
    }
    write_scales(params, row, thread, largest / nvfp4::kMaxScale);
  }

 private:
  static constexpr int kTeam = Params::team(kWidth);
  static constexpr int kChunks = round_up(kWidth, kTokenBlockBytes) / 16;
  /// So that a row of zeros has a finite factor.
  static constexpr float kSmallest = 1e-30F;

  __device__ static void load(float (&values)[16], const T* row, int chunk) {
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const int k = chunk / 8 * kTokenBlockBytes + 32 * t + chunk % 8 * 4;
      const bool inside = kWidth % kTokenBlockBytes == 0 || k < kWidth;
      const auto pairs =
          inside ? *reinterpret_cast<const Vector<uint32_t, 2>*>(row + k) : Vector<uint32_t, 2>{};
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        values[4 * t + e] = to_float(T{static_cast<uint16_t>(pairs.values[e / 2] >> (e % 2 * 16))});
      }
    }
  }

  /// Positive floats rank as their bits do.
  __device__ static float largest_of_team(float value) {
    uint32_t bits = __reduce_max_sync(~0U, bit_cast<uint32_t>(value));
    if constexpr (kTeam > 32) {
      __shared__ uint32_t of_warps[kTeam / 32];
      if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = bits;
      __syncthreads();
      bits = __reduce_max_sync(~0U, of_warps[threadIdx.x % (kTeam / 32)]);
    }
    return bit_cast<float>(bits);
  }

  /// A token's scale goes to each row of the output that it has.
  __device__ static void write_scales(const Params& params, int row, int thread, float scale) {
    const Schedule::Routed& routed = params.routed;
    const int slot = row * routed.ids.top_k + thread;
    if (thread < routed.ids.top_k && routed.ids[slot] >= 0) {
      params.row_scales[params.slot_rows == nullptr ? slot : params.slot_rows[slot]] = scale;
    }
    if (thread < params.common_experts) {
      params.row_scales[routed.slots + thread * params.rows + row] = scale;
    }
  }
};

}  // namespace expertile::device
