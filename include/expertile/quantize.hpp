#pragma once

#include <cstdint>
#include <string_view>
#include <variant>

#include "expertile/device.hpp"
#include "expertile/export.hpp"
#include "expertile/tensor.hpp"

namespace expertile {

/// Codes of four bits are uint8 [..., N, K/2], with even k in the low nibble.
enum class Format : std::uint8_t {
  kNvfp4,  ///< e2m1 codes. Scales are e4m3, or its bytes, [..., N, K/16].
  kMxfp4,  ///< e2m1 codes. Scales are uint8 [..., N, K/32], worth 2^(byte - 127).
  /// Codes are worth nibble - 8. Scales are bfloat16, float16 or float32 [..., N, K/G], where G is
  /// a multiple of 32.
  kInt4,
  /// Codes are e4m3, or its bytes, [..., N, K]. Scales are float32, one for every 128 x 128, or for
  /// what is left of that at an edge.
  kFp8,
};

enum class ScaleLayout : std::uint8_t {
  kRowMajor,
  /// Blackwell's order, for NVFP4 and MXFP4: rows padded to 128 and columns to C = a multiple of 4,
  /// with scale (r, c) at byte `((r/128)*C/4 + c/4)*512 + (r%32)*16 + (r%128/32)*4 + c%4` of its
  /// matrix.
  kSwizzled,
};

/// From "nvfp4", "mxfp4", "int4" or "fp8".
EXPERTILE_API Format parse_format(std::string_view text);
EXPERTILE_API std::string_view name_of(Format format);
/// What K must be a multiple of: 32 for MXFP4 and INT4, and else 16.
EXPERTILE_API int column_multiple(Format format);
/// From "row_major" or "swizzled".
EXPERTILE_API ScaleLayout parse_scale_layout(std::string_view text);
EXPERTILE_API std::string_view name_of(ScaleLayout layout);

/// Matrices [..., N, K] worth code * scale * global scale. It holds views, and copies nothing.
class EXPERTILE_API QuantizedTensor {
 public:
  /// `codes` and `scales` are as `format` says.
  /// `global_scale` is float32: either [...] on the device of the codes, or a single number there
  /// or on the host.
  ///
  /// Swizzled scales may have any shape, and are read in its row-major order. The exception is
  /// CuTe's view of them, [32, 4, rows/128, 4, C/4] with or without a last axis for the batch,
  /// which is kept with its axes put back in order.
  QuantizedTensor(Tensor codes, Tensor scales, Tensor global_scale, Format format = Format::kNvfp4,
                  ScaleLayout scale_layout = ScaleLayout::kRowMajor);
  QuantizedTensor(Tensor codes, Tensor scales, float global_scale = 1.0F,
                  Format format = Format::kNvfp4,
                  ScaleLayout scale_layout = ScaleLayout::kRowMajor);

  const Tensor& codes() const { return codes_; }
  const Tensor& scales() const { return scales_; }
  const Tensor& global_scale() const { return global_scale_; }
  Format format() const { return format_; }
  ScaleLayout scale_layout() const { return scale_layout_; }
  /// [..., N, K]
  Shape shape() const;
  Device device() const { return codes_.device(); }

  /// Writes the values to `out`, contiguous float32 [..., N, K].
  void dequantize(const Tensor& out, Stream stream = {}) const;
  /// The same, into new memory.
  Tensor dequantize(Stream stream = {}) const;

  /// With rows and columns padded if `layout` is swizzled.
  Shape scales_shape(ScaleLayout layout) const;
  /// Writes the scales in `layout` to `out`, contiguous and of `scales_shape`. Padding becomes
  /// zero. Only for the formats that have both layouts.
  void copy_scales(ScaleLayout layout, const Tensor& out, Stream stream = {}) const;
  /// The same codes and global scale, with such a copy of the scales in new memory.
  QuantizedTensor with_scale_layout(ScaleLayout layout, Stream stream = {}) const;

 private:
  Tensor codes_;
  Tensor scales_;
  Tensor global_scale_;
  Format format_;
  ScaleLayout scale_layout_;
};

/// Dense or quantised values.
using Weight = std::variant<Tensor, QuantizedTensor>;

/// The shapes and types of what `quantize` writes for a weight of the given shape.
struct QuantizedShapes {
  Shape codes;
  Shape scales;
  Shape global_scale;
  DType codes_dtype;
  DType scales_dtype;
};
EXPERTILE_API QuantizedShapes quantized_shapes(const Shape& weight, Format format = Format::kNvfp4);

/// Rounds `weight`, [..., N, K] of float16, bfloat16 or float32, into the contiguous tensors of
/// `out`, with row-major block scales and a global scale for each matrix. That is 1 but for NVFP4.
EXPERTILE_API void quantize(const Tensor& weight, const QuantizedTensor& out, Stream stream = {});
/// The same, into new memory on the weight's device.
EXPERTILE_API QuantizedTensor quantize(const Tensor& weight, Format format = Format::kNvfp4,
                                       Stream stream = {});

}  // namespace expertile
