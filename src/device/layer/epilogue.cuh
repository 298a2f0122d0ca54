// Epilogues: what becomes of a thread's finished sums. One is made for each tile and thread, with
// the first weight row that the thread holds; `store` then gets neighbouring rows for one token.
// Tokens count from the thread's `first_token()`, so that they are constants. One that is not
// `present` lies past the tile's last, and nothing of it may be read or written.
#pragma once

#include "device/gemm/activation.cuh"
#include "device/gemm/sums.cuh"
#include "device/layer/scheduler.cuh"
#include "device/vector.cuh"

namespace expertile::device {

/// A row-major matrix, as wide as the weights' rows with their padding.
template <class Out, int kN>
class StoreRows {
 public:
  __device__ StoreRows(const GemmParams& params, const ExpertTile& tile, int weight_row)
      : out_(static_cast<Out*>(params.out) + (int64_t{tile.first_row} + first_token()) * kStride +
             weight_row) {}

  template <int kCount>
  __device__ void store(int token, bool present, const float (&sums)[kCount]) const {
    store_narrowed(present, out_ + token * kStride, sums);
  }

 private:
  static constexpr int kStride = round_up(kN, kBandRows);

  Out* out_;
};

template <class Activation, class Out, int kCount>
__device__ __forceinline__ void store_activated(bool present, Out* to,
                                                const float (&sums)[kCount]) {
  float channels[kCount / 2];
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) channels[i] = Activation()(sums[2 * i], sums[2 * i + 1]);
  store_narrowed(present, to, channels);
}

/// Joins each pair of gate and up rows, and writes what `TiledTokens` reads. A band of weights
/// yields one K block.
template <class Out, class Activation>
class StoreActivated {
 public:
  __device__ StoreActivated(const GemmParams& params, const ExpertTile& tile, int weight_row) {
    uint8_t* const block =
        static_cast<uint8_t*>(params.out) +
        (int64_t{params.schedule.rows()} * (weight_row / kBandRows) + tile.first_row) *
            kTokenBlockBytes;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      first_[j] = block + swizzled_offset(first_token() + j, weight_row % kBandRows / 2);
    }
    pin(first_);
  }

  template <int kCount>
  __device__ void store(int token, bool present, const float (&sums)[kCount]) const {
    uint8_t* const to = first_[token % 2] + token / 8 * 8 * kTokenBlockBytes;
    store_activated<Activation>(present, reinterpret_cast<Out*>(to), sums);
  }

 private:
  uint8_t* first_[2];  ///< The swizzle repeats every eight tokens, of which a thread has two.
};

/// Joins each pair of gate and up rows, into a row-major matrix with a column for each.
template <class Out, class Activation, int kN>
class StoreActivatedRows {
 public:
  __device__ StoreActivatedRows(const GemmParams& params, const ExpertTile& tile, int weight_row)
      : out_(static_cast<Out*>(params.out) + (int64_t{tile.first_row} + first_token()) * kStride +
             weight_row / 2) {}

  template <int kCount>
  __device__ void store(int token, bool present, const float (&sums)[kCount]) const {
    store_activated<Activation>(present, out_ + token * kStride, sums);
  }

 private:
  static constexpr int kStride = round_up(kN, kBandRows) / 2;

  Out* out_;
};

/// Gives fp8 tokens their scales back, ahead of another epilogue.
template <class Epilogue>
class Rescaled {
 public:
  __device__ Rescaled(const GemmParams& params, const ExpertTile& tile, int weight_row)
      : next_(params, tile, weight_row),
        scales_(params.row_scales + tile.first_row + first_token()) {}

  template <int kCount>
  __device__ void store(int token, bool present, const float (&sums)[kCount]) const {
    const float scale = present ? __ldg(scales_ + token) : 0.0F;
    float scaled[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) scaled[i] = sums[i] * scale;
    next_.store(token, present, scaled);
  }

 private:
  Epilogue next_;
  const float* scales_;
};

}  // namespace expertile::device
