// The format trait of NVFP4 weights for fp8 tokens: code times scale is rounded to e4m3, by looking
// the code up in its scale's row of a table.
//
// A K block is 128 bytes of a token, as ever, and so 128 k. A thread takes 32 neighbouring k of its
// two rows, which is two scale blocks of each, and eight of them in each step. quantize_rows.cuh
// puts the tokens in the same order. A unit is 2 x 128 x 16 bytes of codes (for each row and
// thread, a word for each step), then 128 x 4 bytes of scales.
#pragma once

#include "device/gemm/layout.hpp"
#include "device/vector.cuh"
#include "numeric/float8.hpp"
#include "numeric/nvfp4_rounding.hpp"

namespace expertile::device {

/// The eight magnitudes under each positive scale, as e4m3. An eighth of each, so that all fit.
struct Fp8Table {
  static constexpr float kGain = 8.0F;

  uint2 rows[127]{};

  constexpr __device__ Fp8Table() noexcept {
    for (int scale = 0; scale < 127; ++scale) {
      for (int code = 0; code < 8; ++code) {
        const float value = nvfp4::code_value(code) * nvfp4::scale_value(scale) / kGain;
        (code < 4 ? rows[scale].x : rows[scale].y) |=
            nvfp4::round_to_minifloat<3, -6>(value, nvfp4::kMaxScale) << (code % 4 * 8);
      }
    }
  }
};

__device__ const Fp8Table kFp8Table;

class Nvfp4AsFp8Unit {
 public:
  using Element = Float8E4M3;
  static constexpr Encoding kEncoding = Encoding::kNvfp4;
  static constexpr int kBytes = kNvfp4AsFp8UnitBytes;
  static constexpr int kDepth = 2 * kBlockK;
  static constexpr float kGain = Fp8Table::kGain;

  Nvfp4AsFp8Unit() = default;
  __device__ Nvfp4AsFp8Unit(const uint8_t* unit, int thread)
      : codes_{reinterpret_cast<const Codes*>(unit)[thread],
               reinterpret_cast<const Codes*>(unit)[kWarpgroup + thread]},
        scales_(reinterpret_cast<const uint32_t*>(unit + kCodeBytes)[thread]) {}

  /// A word's nibbles hold the eight magnitudes in order. Their top bits are the signs: of the
  /// first four in the odd nibbles, where e4m3 wants them, and of the others in the even ones.
  __device__ void decode(int step, uint32_t (&fragment)[4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 table =
          __ldg(&kFp8Table.rows[__byte_perm(scales_, 0, 0x4440 + step / 2 * 2 + half)]);
      const uint32_t word = codes_[half].values[step];
      const uint32_t magnitudes = word & 0x77777777;
      fragment[half] = and_or(word, kSigns, pick_bytes(table, magnitudes));
      fragment[half + 2] = and_or(word << 4, kSigns, pick_bytes(table, magnitudes >> 16));
    }
  }

  /// Writes one thread's share. `Pair` gives its two rows: see pack.cuh.
  template <class Pair>
  __device__ static void pack(uint8_t* unit, int thread, int first_k, const Pair& pair) {
    uint32_t scales = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Codes codes{};
#pragma unroll
      for (int step = 0; step < kStepsPerBlock; ++step) {
        const int k = first_k + thread % 4 * 32 + step * 8;
        const uint32_t scale = pair.scale(half, k);
        if ((scale & 0x7F) == 0) continue;
        scales |= (scale & 0x7F) << (8 * (step / 2 * 2 + half));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const uint32_t code = pair.code_byte(half, k + i) >> (i % 2 * 4);
          const uint32_t sign = (code >> 3 ^ scale >> 7) & 1;
          codes.values[step] |= (code & 7) << (4 * i) | sign << (i % 4 * 8 + (i < 4 ? 7 : 3));
        }
      }
      reinterpret_cast<Codes*>(unit)[half * kWarpgroup + thread] = codes;
    }
    reinterpret_cast<uint32_t*>(unit + kCodeBytes)[thread] = scales;
  }

 private:
  using Codes = Vector<uint32_t, kStepsPerBlock>;
  static constexpr int kCodeBytes = 2 * kWarpgroup * sizeof(Codes);
  static constexpr uint32_t kSigns = 0x80808080;

  Codes codes_[2];
  uint32_t scales_;
};

}  // namespace expertile::device
