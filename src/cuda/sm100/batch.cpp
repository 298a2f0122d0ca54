#include "cuda/sm100/batch.hpp"

#include <algorithm>

#include "ops/views.hpp"

namespace expertile::cuda::sm100 {
namespace {

/// Of TMA, for every address and stride.
constexpr std::int64_t kAlignment = 16;
constexpr std::int64_t kMaxStride = std::int64_t{1} << 40;
/// A product is a row of a grid.
constexpr std::int64_t kMaxProducts = 65535;
/// Leaves CUTLASS room to round M up to whole tiles in 32 bits.
constexpr std::int64_t kMaxRows = std::int64_t{1} << 30;

// The stride of an axis of one element means nothing, and frameworks put anything there.
std::int64_t matrix_stride(const Tensor& tensor) {
  return tensor.rank() == 3 && tensor.shape()[0] > 1 ? tensor.strides()[0] : 0;
}

std::int64_t row_stride(const Tensor& tensor) {
  return tensor.shape()[-2] > 1 ? tensor.strides()[-2] : tensor.shape()[-1];
}

bool suits_tma(const Tensor& tensor) {
  const auto size = static_cast<std::int64_t>(size_of(tensor.dtype()));
  const std::int64_t width = tensor.shape()[-1] * size;
  const std::int64_t pitch = row_stride(tensor) * size;
  return tensor.size() > 0 && tensor.strides()[-1] == 1 && pitch >= width && pitch < kMaxStride &&
         reinterpret_cast<std::uintptr_t>(tensor.data()) % kAlignment == 0 &&
         (width | pitch | matrix_stride(tensor) * size) % kAlignment == 0;
}

bool suits_tma(const QuantizedTensor& operand) {
  return suits_tma(operand.codes()) &&
         (operand.scale_layout() == ScaleLayout::kRowMajor || operand.scales().is_contiguous());
}

std::int64_t products_of(const GemmGroup& group, const Tensor* offsets) {
  return offsets != nullptr ? offsets->size() : group.out.shape().without_last(2).product();
}

Matrices matrices_of(const QuantizedTensor& operand, std::uint8_t* arranged) {
  const QuantizedMatrices whole = ops::matrices_of(operand);
  const Tensor& scales = operand.scales();
  return {.codes = operand.codes().data_as<std::uint8_t>(),
          .matrix_stride = matrix_stride(operand.codes()),
          .row_stride = row_stride(operand.codes()),
          .scales = scales.data_as<std::uint8_t>(),
          .scale_matrix_stride = whole.swizzled ? nvfp4::swizzled_size(whole.rows, whole.row_blocks)
                                                : matrix_stride(scales),
          .scale_row_stride = whole.swizzled ? 0 : scales.strides()[-2],
          .scale_stride = whole.swizzled ? 0 : scales.strides()[-1],
          .swizzled = whole.swizzled,
          .only_global_scale = whole.only_global_scale,
          .global_scales = static_cast<const float*>(whole.global_scales.data),
          .global_scale_stride = whole.global_scales.layout.strides[0],
          .arranged = arranged};
}

}  // namespace

bool fits(const ops::GroupedGemmCall& call) {
  const auto group_fits = [](const GemmGroup& group) {
    return group.out.size() == 0 || (group.out.shape()[-2] <= kMaxRows && suits_tma(group.out) &&
                                     suits_tma(std::get<QuantizedTensor>(group.a)) &&
                                     suits_tma(std::get<QuantizedTensor>(group.b)));
  };
  return call.a == ops::Encoding::kNvfp4 && call.b == ops::Encoding::kNvfp4 && !call.b_packed &&
         call.out == DType::kFloat16 && count_products(call) <= kMaxProducts &&
         std::ranges::all_of(call.groups, group_fits);
}

std::int64_t count_products(const ops::GroupedGemmCall& call) {
  std::int64_t count = 0;
  for (const GemmGroup& group : call.groups) {
    if (group.out.size() > 0) count += products_of(group, call.offsets);
  }
  return count;
}

Batch batch_of(const GemmGroup& group, const Tensor* offsets, int first_product, Arena& arena) {
  const auto& a = std::get<QuantizedTensor>(group.a);
  const auto& b = std::get<QuantizedTensor>(group.b);
  const std::int64_t products = products_of(group, offsets);
  const std::int64_t m = group.out.shape()[-2];
  const std::int64_t n = group.out.shape()[-1];
  const std::int64_t k = a.shape()[-1];
  const std::int64_t blocks = k / nvfp4::kBlock;
  // Each product of a stack starts a tile of scales of its own.
  const std::int64_t a_bytes =
      offsets != nullptr ? nvfp4::swizzled_size(m + products * nvfp4::kSwizzleRows, blocks)
                         : products * nvfp4::swizzled_size(m, blocks);
  const std::int64_t b_bytes = products * nvfp4::swizzled_size(n, blocks);
  return {.first_product = first_product,
          .products = static_cast<int>(products),
          .m = static_cast<int>(m),
          .n = static_cast<int>(n),
          .k = static_cast<int>(k),
          .a = matrices_of(a, arena.take<std::uint8_t>(a_bytes)),
          .b = matrices_of(b, arena.take<std::uint8_t>(b_bytes)),
          .out = group.out.data_as<std::uint16_t>(),
          .out_matrix_stride = matrix_stride(group.out),
          .out_row_stride = row_stride(group.out),
          .offsets = offsets != nullptr ? offsets->data_as<std::int32_t>() : nullptr,
          .offsets_stride = offsets != nullptr ? offsets->strides()[0] : 0};
}

}  // namespace expertile::cuda::sm100
