// From the public types to the encodings that back ends know.
#pragma once

#include <array>
#include <compare>
#include <numeric>
#include <string_view>

#include "expertile/quantize.hpp"
#include "numeric/encoding.hpp"

namespace expertile {

inline std::string_view name_of(Encoding encoding) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"nvfp4", "mxfp4", "int4", "int4 with float16 scales", "int4 with float32 scales", "fp8",
       "bfloat16", "float16", "float32"});
  return kNames.at(static_cast<std::size_t>(encoding));
}

namespace ops {

using expertile::Encoding;

constexpr Encoding encoding_of(Format format, DType scales = DType::kBFloat16) {
  if (format == Format::kNvfp4) return Encoding::kNvfp4;
  if (format == Format::kMxfp4) return Encoding::kMxfp4;
  if (format == Format::kFp8) return Encoding::kFp8;
  if (scales == DType::kBFloat16) return Encoding::kInt4;
  return scales == DType::kFloat16 ? Encoding::kInt4Float16 : Encoding::kInt4Float32;
}

inline Encoding encoding_of(const QuantizedTensor& quantized) {
  return encoding_of(quantized.format(), quantized.scales().dtype());
}

/// How a back end holds weights: in their encoding, and for INT4 with a scale for every `group`
/// weights of a row.
struct Packing {
  static constexpr int kLeastGroup = scale_block(Encoding::kInt4).columns;
  static constexpr int kMostGroup = 128;

  Encoding encoding;
  int group;  ///< A power of two. Other encodings leave it at the least.

  // NOLINTNEXTLINE(misc-explicit-constructor): an encoding alone has a scale for each block.
  constexpr Packing(Encoding encoding, int group = kLeastGroup)
      : encoding(encoding), group(group) {}

  /// The columns under one packed scale.
  constexpr int scale_columns() const {
    return is_int4(encoding) ? group : scale_block(encoding).columns;
  }

  auto operator<=>(const Packing&) const = default;
};

/// With the largest group that divides the stored one.
inline Packing packing_of(const QuantizedTensor& quantized) {
  const Encoding encoding = encoding_of(quantized);
  if (!is_int4(encoding)) return encoding;
  const std::int64_t stored =
      columns_per_scale(encoding, quantized.shape()[-1], quantized.scales().shape()[-1]);
  return {encoding, static_cast<int>(std::gcd(stored, Packing::kMostGroup))};
}

/// `dtype` is float16, bfloat16 or float32.
constexpr Encoding dense_encoding(DType dtype) {
  if (dtype == DType::kBFloat16) return Encoding::kBFloat16;
  return dtype == DType::kFloat16 ? Encoding::kFloat16 : Encoding::kFloat32;
}

/// `encoding` is dense.
constexpr DType dense_type(Encoding encoding) {
  if (encoding == Encoding::kBFloat16) return DType::kBFloat16;
  return encoding == Encoding::kFloat16 ? DType::kFloat16 : DType::kFloat32;
}

}  // namespace ops
}  // namespace expertile
