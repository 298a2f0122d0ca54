#include "expertile/quantize.hpp"

#include "api/backend.hpp"
#include "base/check.hpp"
#include "ops/argument.hpp"

namespace expertile {

using ops::Argument;

void quantize(const Tensor& weight, const QuantizedTensor& out, Stream stream) {
  Argument("quantize", "weight", weight).floating().aligned();
  const QuantizedShapes shapes = quantized_shapes(weight.shape(), out.format());
  require(out.scale_layout() == ScaleLayout::kRowMajor,
          "quantize: out has swizzled scales, expected row-major ones");
  Argument("quantize", "out.codes", out.codes())
      .on(weight.device())
      .shaped(shapes.codes)
      .writable();
  Argument("quantize", "out.scales", out.scales()).shaped(shapes.scales).writable();
  if (out.format() == Format::kInt4) {
    Argument("quantize", "out.scales", out.scales()).of(shapes.scales_dtype);
  }
  Argument("quantize", "out.global_scale", out.global_scale())
      .on(weight.device())
      .shaped(shapes.global_scale)
      .writable();
  api::backend_of(weight.device()).quantize(weight, out, stream);
}

QuantizedTensor quantize(const Tensor& weight, Format format, Stream stream) {
  const QuantizedShapes shapes = quantized_shapes(weight.shape(), format);
  QuantizedTensor out(Tensor::empty(shapes.codes_dtype, shapes.codes, weight.device()),
                      Tensor::empty(shapes.scales_dtype, shapes.scales, weight.device()),
                      Tensor::empty(DType::kFloat32, shapes.global_scale, weight.device()), format);
  quantize(weight, out, stream);
  return out;
}

void QuantizedTensor::dequantize(const Tensor& out, Stream stream) const {
  Argument("dequantize", "out", out).on(device()).of(DType::kFloat32).shaped(shape()).writable();
  if (out.size() > 0) api::backend_of(device()).dequantize(*this, out, stream);
}

Tensor QuantizedTensor::dequantize(Stream stream) const {
  Tensor out = Tensor::empty(DType::kFloat32, shape(), device());
  dequantize(out, stream);
  return out;
}

void QuantizedTensor::copy_scales(ScaleLayout layout, const Tensor& out, Stream stream) const {
  require(is_fp4(ops::encoding_of(format_)),
          "copy_scales: the format is {}, expected nvfp4 or mxfp4, whose scales have two layouts",
          name_of(format_));
  Argument("copy_scales", "out", out)
      .on(device())
      .of({DType::kFloat8E4M3, DType::kUInt8})
      .shaped(scales_shape(layout))
      .writable();
  if (out.size() > 0) api::backend_of(device()).copy_scales(*this, layout, out, stream);
}

QuantizedTensor QuantizedTensor::with_scale_layout(ScaleLayout layout, Stream stream) const {
  const Tensor scales = Tensor::empty(scales_.dtype(), scales_shape(layout), device());
  copy_scales(layout, scales, stream);
  return {codes_, scales, global_scale_, format_, layout};
}

}  // namespace expertile
