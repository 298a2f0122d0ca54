#include <array>
#include <utility>

#include "base/check.hpp"
#include "base/names.hpp"
#include "expertile/quantize.hpp"
#include "ops/argument.hpp"
#include "ops/encoding.hpp"

namespace expertile {
namespace {

constexpr Names<Format, 4> kFormats{"format", {"nvfp4", "mxfp4", "int4", "fp8"}};
constexpr Names<ScaleLayout, 2> kScaleLayouts{"scale_layout", {"row_major", "swizzled"}};

Tensor host_scalar(float value) {
  const auto owner = std::make_shared<float>(value);
  return {owner.get(), DType::kFloat32, {}, {}, Device::cpu(), owner};
}

void check_types(const ops::Argument& codes, const ops::Argument& scales, Format format) {
  const std::initializer_list<DType> e4m3{DType::kFloat8E4M3, DType::kUInt8};
  format == Format::kFp8 ? codes.of(e4m3) : codes.of(DType::kUInt8);
  if (format == Format::kNvfp4) scales.of(e4m3);
  if (format == Format::kMxfp4) scales.of(DType::kUInt8);
  if (format == Format::kInt4) scales.floating();
  if (format == Format::kFp8) scales.of(DType::kFloat32);
}

/// Whether each of `scales` covers a whole number of the blocks that `finest` has one for.
bool covers_whole_blocks(const Shape& scales, const Shape& finest) {
  return scales.rank() == finest.rank() && scales.with_last(finest[-1]) == finest &&
         (scales[-1] == finest[-1] ||
          (scales[-1] > 0 && scales[-1] < finest[-1] && finest[-1] % scales[-1] == 0));
}

/// [batch, rows/128, C/4, 32, 4, 4] if `scales` is CuTe's view of `plain`, or else `scales`.
Tensor in_swizzled_order(const Tensor& scales, const Shape& plain) {
  const std::int64_t batch = plain.without_last(2).product();
  const std::int64_t row_tiles = ceil_div(plain[-2], nvfp4::kSwizzleRows);
  const std::int64_t column_tiles = ceil_div(plain[-1], nvfp4::kSwizzleColumns);
  const Shape view{32, 4, row_tiles, 4, column_tiles, batch};
  const Shape ordered{batch, row_tiles, column_tiles, 32, 4, 4};
  const Shape& given = scales.shape();
  if (plain.rank() > 3 || (given != view && given != view.without_last(1))) return scales;
  // [32, 4, 32, 4, 4] can be either, and only its strides tell.
  if (given == ordered.without_first(1) && scales.is_contiguous()) return scales;

  const Shape& step = scales.strides();
  const Shape strides{given == view ? step[5] : 0, step[2], step[4], step[0], step[1], step[3]};
  return scales.view(0, ordered, strides);
}

}  // namespace

Format parse_format(std::string_view text) { return kFormats.parse(text); }
std::string_view name_of(Format format) { return kFormats[format]; }
ScaleLayout parse_scale_layout(std::string_view text) { return kScaleLayouts.parse(text); }
std::string_view name_of(ScaleLayout layout) { return kScaleLayouts[layout]; }

int column_multiple(Format format) {
  return format == Format::kFp8 ? 16 : scale_block(ops::encoding_of(format)).columns;
}

QuantizedShapes quantized_shapes(const Shape& weight, Format format) {
  constexpr std::array kScaleTypes{DType::kFloat8E4M3, DType::kUInt8, DType::kBFloat16,
                                   DType::kFloat32};
  require(weight.rank() >= 2 && weight[-1] % column_multiple(format) == 0,
          "quantize: weight has shape {}, expected [..., N, K] with K a multiple of {}", weight,
          column_multiple(format));
  const Encoding encoding = ops::encoding_of(format);
  const ScaleBlock block = scale_block(encoding);
  Shape scales = weight.with_last(ceil_div(weight[-1], block.columns));
  scales[-2] = ceil_div(weight[-2], block.rows);
  return {.codes = weight.with_last(weight[-1] / columns_per_element(encoding)),
          .scales = scales,
          .global_scale = weight.without_last(2),
          .codes_dtype = format == Format::kFp8 ? DType::kFloat8E4M3 : DType::kUInt8,
          .scales_dtype = kScaleTypes.at(static_cast<std::size_t>(format))};
}

QuantizedTensor::QuantizedTensor(Tensor codes, Tensor scales, Tensor global_scale, Format format,
                                 ScaleLayout scale_layout)
    : codes_(std::move(codes)),
      scales_(std::move(scales)),
      global_scale_(std::move(global_scale)),
      format_(format),
      scale_layout_(scale_layout) {
  constexpr std::string_view kOperation = "QuantizedTensor";
  const ops::Argument stored_codes(kOperation, "codes", codes_);
  const ops::Argument block_scales(kOperation, "scales", scales_);
  check_types(stored_codes, block_scales.on(device()), format);
  if (codes_.rank() < 2 || shape()[-1] % column_multiple(format) != 0) {
    stored_codes.shaped(false,
                        fmt::format("[..., N, K{}] with K a multiple of {}",
                                    format == Format::kFp8 ? "" : "/2", column_multiple(format)));
  }
  const QuantizedShapes expected = quantized_shapes(shape(), format);
  if (scale_layout == ScaleLayout::kRowMajor) {
    if (format != Format::kInt4) {
      block_scales.shaped(expected.scales);
    } else if (!covers_whole_blocks(scales_.shape(), expected.scales)) {
      block_scales.shaped(false,
                          fmt::format("{}, or a divisor of its last extent", expected.scales));
    }
  } else {
    const std::int64_t count = scales_shape(scale_layout).product();
    if (scales_.size() != count) {
      block_scales.shaped(false,
                          fmt::format("{} swizzled scales for a weight of {}", count, shape()));
    }
    scales_ = in_swizzled_order(scales_, expected.scales);
  }

  const ops::Argument global(kOperation, "global_scale", global_scale_);
  global.of(DType::kFloat32).aligned();
  const bool single = global_scale_.size() == 1;
  if (!single) global.shaped(expected.global_scale);
  if (!single || !global_scale_.device().is_cpu()) global.on(device());
}

QuantizedTensor::QuantizedTensor(Tensor codes, Tensor scales, float global_scale, Format format,
                                 ScaleLayout scale_layout)
    : QuantizedTensor(std::move(codes), std::move(scales), host_scalar(global_scale), format,
                      scale_layout) {}

Shape QuantizedTensor::shape() const {
  const Shape& codes = codes_.shape();
  return codes.with_last(codes[-1] * columns_per_element(ops::encoding_of(format_)));
}

Shape QuantizedTensor::scales_shape(ScaleLayout layout) const {
  Shape scales =
      format_ == Format::kInt4 ? scales_.shape() : quantized_shapes(shape(), format_).scales;
  if (layout == ScaleLayout::kSwizzled) {
    require(is_fp4(ops::encoding_of(format_)),
            "scale_layout is \"swizzled\", expected \"row_major\" for {}", name_of(format_));
    scales[-2] = round_up(scales[-2], nvfp4::kSwizzleRows);
    scales[-1] = round_up(scales[-1], nvfp4::kSwizzleColumns);
  }
  return scales;
}

}  // namespace expertile
