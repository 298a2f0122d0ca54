// How packed weights and tiled tokens lie in memory. The host includes this too.
//
// Weights are wgmma's register operand, so they are stored in the order in which threads want them:
//
//     weights[expert][unit][K block][format's bytes for 64 rows x 64 k]
//
// In a unit, the four threads of quad q (thread / 4) share two rows, a "pair". Two units form a
// band of 128 rows, dealt so that a thread which takes both holds four neighbouring outputs:
//
//     row = 128 * (unit / 2) + 4 * q + 2 * (unit % 2) + {0, 1}
//
// Gate and up are packed as one matrix with alternating rows, so a pair is one channel's gate and
// up. Rows and K are padded with zeros. No tile configuration shows in this layout.
#pragma once

#include "numeric/encoding.hpp"

namespace expertile::device {

inline constexpr int kWarpgroup = 128;
inline constexpr int kUnitRows = 64;
inline constexpr int kBandRows = 128;
inline constexpr int kBlockK = 64;
inline constexpr int kStepK = 16;  ///< The depth of one wgmma.
inline constexpr int kStepsPerBlock = kBlockK / kStepK;
inline constexpr int kTokenBlockBytes = kBlockK * 2;
/// `pack` pads K to a multiple of this many blocks; a layer's weights, to whole blocks.
inline constexpr int kPaddedBlocks = 2;
/// Decoded NVFP4 values are short of this factor: see nvfp4.cuh.
inline constexpr float kNvfp4Gain = 128.0F;

/// A unit's codes or values, then its scales. `group` is the k under one of INT4's.
EXPERTILE_SHARED constexpr int unit_bytes(Encoding encoding, int group = 32) {
  constexpr int kWeights = kUnitRows * kBlockK;
  if (!is_quantized(encoding)) return 2 * kWeights;
  if (encoding == Encoding::kFp8) return kWeights + 16;
  const ScaleBlock block = scale_block(encoding);
  return kWeights / 2 + kWeights / (is_int4(encoding) ? group : block.columns) * block.scale_bytes;
}

inline constexpr int kNvfp4UnitBytes = unit_bytes(Encoding::kNvfp4);
inline constexpr int kNvfp4AsFp8UnitBytes = 2 * kNvfp4UnitBytes;
inline constexpr int kDenseUnitBytes = unit_bytes(Encoding::kBFloat16);

EXPERTILE_SHARED constexpr int unit_count(int rows) { return 2 * ceil_div(rows, kBandRows); }

EXPERTILE_SHARED constexpr int pair_row(int unit, int thread) {
  return unit / 2 * kBandRows + thread / 4 * 4 + unit % 2 * 2;
}

/// The first of the two k, within a step, that register `i` of a fragment holds for row `i % 2`.
EXPERTILE_SHARED constexpr int fragment_k(int thread, int i) { return i / 2 * 8 + thread % 4 * 2; }

/// Tokens are wgmma's shared-memory operand: for each K block, a row of 128 bytes for each token,
/// with its 16-byte chunks permuted against bank conflicts. Returns the byte of element `k`.
EXPERTILE_SHARED constexpr int swizzled_offset(int token, int k) {
  return token * kTokenBlockBytes + ((k * 2) ^ ((token & 7) << 4));
}

}  // namespace expertile::device
