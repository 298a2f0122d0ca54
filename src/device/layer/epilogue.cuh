// Epilogues: what becomes of a thread's finished sums. One is made for each tile and thread, with
// the first weight row that the thread holds; `store` then gets neighbouring rows for one token.
// Tokens count from the thread's `first_token()`, so that they are constants. One that is not
// `present` lies past the tile's last, and nothing of it may be read or written.
#pragma once

#include "device/gemm/sums.cuh"
#include "device/layer/scheduler.cuh"
#include "device/vector.cuh"

namespace expertile::device {

/// A row-major matrix of the GEMM's columns, with their padding.
template <class Out>
class StoreRows {
 public:
  __device__ StoreRows(const GemmParams& params, const ExpertTile& tile, int weight_row)
      : stride_(params.columns.padded() * sizeof(Out)),
        out_(static_cast<uint8_t*>(params.out) + int64_t{tile.first_row + first_token()} * stride_ +
             (weight_row - params.columns.first) * sizeof(Out)) {}

  template <int kCount>
  __device__ void store(int token, bool present, const float (&sums)[kCount]) const {
    store_narrowed(present, reinterpret_cast<Out*>(out_ + int64_t{token} * stride_), sums);
  }

 private:
  int stride_;
  uint8_t* out_;
};

/// A thread's channels of a projection with `kN` rows. `Activation` is a formula of the tile
/// language, which makes a channel of each pair of gate and up rows, or of each row.
template <class Activation, int kN>
class Channels {
 public:
  static constexpr int kRowsEach = Activation::kInputs;

  __device__ explicit Channels(int weight_row) : first_(weight_row / kRowsEach) {}

  template <class Out, int kCount>
  __device__ __forceinline__ void store(bool present, Out* to, const float (&sums)[kCount]) const {
    float channels[kCount / kRowsEach];
#pragma unroll
    for (int i = 0; i < kCount / kRowsEach; ++i) {
      if constexpr (kRowsEach == 2) {
        channels[i] = Activation::of(sums[2 * i], sums[2 * i + 1]);
      } else {
        channels[i] = Activation::of(sums[i]);
      }
      // The next GEMM reads the padding of its last K block, where an activation may give NaN.
      if (kWidth % kBlockK != 0 && first_ + i >= kWidth) channels[i] = 0.0F;
    }
    store_narrowed(present, to, channels);
  }

 private:
  static constexpr int kWidth = kN / kRowsEach;

  int first_;
};

/// Writes activations as `TiledTokens` reads them.
template <class Out, class Activation, int kN>
class StoreActivated {
 public:
  __device__ StoreActivated(const GemmParams& params, const ExpertTile& tile, int weight_row)
      : channels_(weight_row) {
    constexpr int kBlockRows = kBlockK * Activation::kInputs;
    uint8_t* const block =
        static_cast<uint8_t*>(params.out) +
        (int64_t{params.schedule.rows()} * (weight_row / kBlockRows) + tile.first_row) *
            kTokenBlockBytes;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      first_[j] =
          block + swizzled_offset(first_token() + j, weight_row % kBlockRows / Activation::kInputs);
    }
    pin(first_);
  }

  template <int kCount>
  __device__ void store(int token, bool present, const float (&sums)[kCount]) const {
    uint8_t* const to = first_[token % 2] + token / 8 * 8 * kTokenBlockBytes;
    channels_.store(present, reinterpret_cast<Out*>(to), sums);
  }

 private:
  Channels<Activation, kN> channels_;
  uint8_t* first_[2];  ///< The swizzle repeats every eight tokens, of which a thread has two.
};

/// Writes activations as a row-major matrix.
template <class Out, class Activation, int kN>
class StoreActivatedRows {
 public:
  __device__ StoreActivatedRows(const GemmParams& params, const ExpertTile& tile, int weight_row)
      : channels_(weight_row),
        out_(static_cast<Out*>(params.out) + (int64_t{tile.first_row} + first_token()) * kStride +
             weight_row / Activation::kInputs) {}

  template <int kCount>
  __device__ void store(int token, bool present, const float (&sums)[kCount]) const {
    channels_.store(present, out_ + token * kStride, sums);
  }

 private:
  static constexpr int kStride = round_up(kN, kBandRows) / Activation::kInputs;

  Channels<Activation, kN> channels_;
  Out* out_;
};

/// Adds the expert's bias of each of `kN` rows, ahead of another epilogue.
template <class Epilogue, int kN>
class Biased {
 public:
  __device__ Biased(const GemmParams& params, const ExpertTile& tile, int weight_row)
      : next_(params, tile, weight_row) {
    const float* const biases = params.biases + tile.expert * round_up(kN, kBandRows);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // A thread with four rows starts at a multiple of four. One with two leaves the rest unused.
      biases_[i] = __ldg(reinterpret_cast<const float2*>(biases + (weight_row | 2 * i)));
    }
  }

  template <int kCount>
  __device__ void store(int token, bool present, const float (&sums)[kCount]) const {
    static_assert(kCount <= 4);
    float biased[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      biased[i] = __fadd_rn(sums[i], i % 2 == 0 ? biases_[i / 2].x : biases_[i / 2].y);
    }
    next_.store(token, present, biased);
  }

 private:
  Epilogue next_;
  float2 biases_[2];
};

/// Scales each token's sums, ahead of another epilogue: by what fp8 took out of it, by a weight on
/// the expert's input, or by both.
template <class Epilogue>
class Rescaled {
 public:
  __device__ Rescaled(const GemmParams& params, const ExpertTile& tile, int weight_row)
      : next_(params, tile, weight_row) {
    const int lane = thread_index_now() % 32;
#pragma unroll
    for (int i = 0; i < kMostTokens / 32; ++i) {
      const int token = 32 * i + lane;
      scales_[i] = token < tile.work.rows ? params.row_scales[tile.first_row + token] : 0.0F;
    }
  }

  template <int kCount>
  __device__ void store(int token, bool present, const float (&sums)[kCount]) const {
    const float scale = __shfl_sync(~0U, scales_[token / 32], token % 32 + first_token());
    float scaled[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) scaled[i] = sums[i] * scale;
    next_.store(token, present, scaled);
  }

 private:
  static constexpr int kMostTokens = 256;

  Epilogue next_;
  /// The warp's lanes read them all at once, so that the tile waits for memory only once.
  float scales_[kMostTokens / 32];
};

}  // namespace expertile::device
