// The ways in which weights are stored, and what a quantised one is worth:
//
//   nvfp4   e2m1 * e4m3
//   mxfp4   e2m1 * 2^(byte - 127)
//   int4    (nibble - 8) * bfloat16, float16 or float32
//   fp8     e4m3 * float32
#pragma once

#include "numeric/half.hpp"
#include "numeric/nvfp4.hpp"

namespace expertile {

enum class Encoding : uint8_t {
  kNvfp4,
  kMxfp4,
  kInt4,  ///< With bfloat16 scales.
  kInt4Float16,
  kInt4Float32,
  kFp8,
  kBFloat16,
  kFloat16,
  kFloat32,
};

EXPERTILE_SHARED constexpr bool is_quantized(Encoding encoding) {
  return encoding <= Encoding::kFp8;
}

EXPERTILE_SHARED constexpr bool is_int4(Encoding encoding) {
  return encoding >= Encoding::kInt4 && encoding <= Encoding::kInt4Float32;
}

/// Code times scale then has at most six significant bits, and is exact in bfloat16.
EXPERTILE_SHARED constexpr bool is_fp4(Encoding encoding) { return encoding <= Encoding::kMxfp4; }

/// The columns in an element of the stored codes or dense values.
EXPERTILE_SHARED constexpr int columns_per_element(Encoding encoding) {
  return encoding < Encoding::kFp8 ? 2 : 1;
}

/// The weights that share a scale. A stored int4 scale may cover several blocks of a row.
struct ScaleBlock {
  int rows;
  int columns;
  int scale_bytes;
};

EXPERTILE_SHARED constexpr ScaleBlock scale_block(Encoding encoding) {
  if (encoding == Encoding::kNvfp4) return {1, nvfp4::kBlock, 1};
  if (encoding == Encoding::kMxfp4) return {1, 32, 1};
  if (is_int4(encoding)) return {1, 32, encoding == Encoding::kInt4Float32 ? 4 : 2};
  return {128, 128, 4};
}

/// The columns under one stored scale, in a row of `columns` that has `scales` of them.
EXPERTILE_SHARED constexpr int64_t columns_per_scale(Encoding encoding, int64_t columns,
                                                     int64_t scales) {
  return is_int4(encoding) && scales > 0 ? columns / scales : scale_block(encoding).columns;
}

inline constexpr int kInt4Zero = 8;
inline constexpr uint8_t kE8m0One = 127;
inline constexpr uint8_t kE8m0Nan = 255;

EXPERTILE_SHARED constexpr bool is_finite(float value) {
  return (bit_cast<uint32_t>(value) & 0x7F800000) != 0x7F800000;
}

EXPERTILE_SHARED constexpr float e8m0_value(uint32_t byte) {
  if (byte == 0) return 0x1p-127F;
  return bit_cast<float>(byte == kE8m0Nan ? 0x7FC00000 : byte << 23);
}

/// The bits of scale `index`. `scales` need not be aligned.
EXPERTILE_SHARED uint32_t load_scale(Encoding encoding, const void* scales, int64_t index) {
  const int size = scale_block(encoding).scale_bytes;
  uint32_t bits = 0;
  for (int i = 0; i < size; ++i) {
    bits |= uint32_t{static_cast<const uint8_t*>(scales)[index * size + i]} << 8 * i;
  }
  return bits;
}

EXPERTILE_SHARED float scale_value(Encoding encoding, uint32_t bits) {
  if (encoding == Encoding::kNvfp4) return nvfp4::scale_value(bits);
  if (encoding == Encoding::kMxfp4) return e8m0_value(bits);
  if (encoding == Encoding::kInt4Float16) return to_float(Float16{static_cast<uint16_t>(bits)});
  return bit_cast<float>(encoding == Encoding::kInt4 ? bits << 16 : bits);
}

/// Of a code of four bits.
EXPERTILE_SHARED constexpr float nibble_value(Encoding encoding, int nibble) {
  return is_int4(encoding) ? static_cast<float>(nibble - kInt4Zero) : nvfp4::code_value(nibble);
}

/// Code `column` of a run whose bytes lie `step` apart.
EXPERTILE_SHARED float code_value(Encoding encoding, const uint8_t* codes, int64_t step,
                                  int column) {
  if (encoding == Encoding::kFp8) return nvfp4::scale_value(codes[column * step]);
  return nibble_value(encoding, codes[column / 2 * step] >> (column % 2 * 4) & 15);
}

}  // namespace expertile
