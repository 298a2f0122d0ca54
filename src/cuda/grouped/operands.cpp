#include "cuda/grouped/operands.hpp"

#include <array>
#include <optional>

#include "cuda/gemm/weights.hpp"
#include "device/gemm/layout.hpp"
#include "numeric/nvfp4.hpp"

namespace expertile::cuda {
namespace {

constexpr int kValueAlignment = 16;
constexpr int kScaleAlignment = 4;
/// A tensor map reads the rows of B in twos or fours.
constexpr int kStoredRows = 4;

class Packed final : public ops::PackedMatrices {
 public:
  Packed(const jit::Gpu& gpu, const ops::PackedSpec& spec, std::span<const ops::Matrix> matrices,
         Stream stream)
      : PackedMatrices(spec) {
    if (spec.shape.product() == 0) return;
    const WeightShape shape{spec.packing, static_cast<int>(spec.shape[-2]),
                            static_cast<int>(spec.shape[-1]), device::kPaddedBlocks};
    weights_.emplace(gpu, shape, std::array<PackedWeights::Part, 1>{{{"weight", matrices}}},
                     stream);
  }

  std::size_t bytes() const override { return weights_ ? weights_->bytes() : 0; }
  device::WeightBank bank() const { return weights_ ? weights_->bank() : device::WeightBank{}; }
  void check_float16() const {
    if (weights_) weights_->check_float16("grouped_gemm", "a");
  }

 private:
  std::optional<PackedWeights> weights_;
};

}  // namespace

std::unique_ptr<ops::PackedMatrices> pack(const jit::Gpu& gpu, const ops::PackedSpec& spec,
                                          std::span<const ops::Matrix> matrices, Stream stream) {
  return std::make_unique<Packed>(gpu, spec, matrices, stream);
}

bool arranges_a(const ops::GroupedGemmCall& call) {
  return call.a == ops::Encoding::kNvfp4 || (call.b == ops::Encoding::kNvfp4 && !call.b_packed);
}

std::int64_t depth_of(const GemmGroup& group) {
  return std::visit([](const auto& a) { return a.shape()[-1]; }, group.a);
}

GroupBatch::GroupBatch(const ops::GroupedGemmCall& call, const GemmGroup& group, Stager& stager)
    : size_(group.out.shape().without_last(2).product()),
      m_(static_cast<int>(group.out.shape()[-2])),
      n_(static_cast<int>(group.out.shape()[-1])),
      k_(static_cast<int>(depth_of(group))),
      a_(std::visit([&](const auto& a) { return describe(a, 1, stager); }, group.a)),
      b_(std::visit([&](const auto& b) { return describe(b, kStoredRows, stager); }, group.b)),
      out_(stager.output(group.out)) {
  if (call.b_packed && call.a == ops::Encoding::kFloat16) {
    static_cast<const Packed&>(std::get<PackedTensor>(group.b).matrices()).check_float16();
  }
  if (call.a == ops::Encoding::kNvfp4) a_.gain *= device::kNvfp4Gain;
  if (!arranges_a(call)) return;
  arranged_.matrix_stride = std::int64_t{m_} * round_up(k_, device::kBlockK) * 2;
  arranged_.data = stager.arena().take<std::uint8_t>(size_ * arranged_.matrix_stride);
}

device::Group GroupBatch::operator[](std::int64_t index) const {
  return {.a = a_[index],
          .b = b_[index],
          .arranged = arranged_.data + index * arranged_.matrix_stride,
          .out = out_.data + index * out_.matrix_stride,
          .out_stride = out_.stride,
          .m = m_,
          .n = n_,
          .k = k_,
          .gain = a_.gain * b_.gain,
          .box_rows = 0};
}

device::Stack GroupBatch::stack(const Tensor& offsets) const {
  return {.present = true,
          .offsets = offsets.data_as<const int>(),
          .offset_stride = offsets.strides()[0],
          .values_stride = b_.values_stride,
          .scales_stride = b_.scales_stride,
          .global_scale_stride = b_.global_scale_stride};
}

device::Operand GroupBatch::Matrices::operator[](std::int64_t index) const {
  device::Operand matrix = first;
  matrix.values += index * values_stride;
  matrix.scales += index * scales_stride;
  matrix.global_scale += index * global_scale_stride;
  return matrix;
}

GroupBatch::Matrices GroupBatch::describe(const Tensor& dense, int row_multiple, Stager& stager) {
  const AlignedRows rows = stager.input(dense, kValueAlignment, row_multiple);
  Matrices result{.values_stride = rows.matrix_stride};
  result.first.values = rows.data;
  result.first.stride = rows.stride;
  return result;
}

GroupBatch::Matrices GroupBatch::describe(const QuantizedTensor& quantized, int row_multiple,
                                          Stager& stager) {
  Matrices result = describe(quantized.codes(), row_multiple, stager);
  if (quantized.scale_layout() == ScaleLayout::kSwizzled) {
    const Shape shape = quantized.shape();
    result.first.swizzled = true;
    result.first.scales = stager.flat_input(quantized.scales(), kScaleAlignment);
    result.scales_stride = nvfp4::swizzled_size(shape[-2], shape[-1] / nvfp4::kBlock);
  } else {
    const AlignedRows rows = stager.input(quantized.scales(), kScaleAlignment, 1);
    result.first.scales = rows.data;
    result.first.scale_stride = rows.stride;
    result.scales_stride = rows.matrix_stride;
  }
  const Tensor& global = quantized.global_scale();
  if (global.device().is_cpu()) {
    result.gain = *global.data_as<float>();
  } else {
    result.first.global_scale = global.data_as<float>();
    result.global_scale_stride = global.size() > 1 ? global.strides()[0] : 0;
  }
  return result;
}

GroupBatch::Matrices GroupBatch::describe(const PackedTensor& packed, int /*row_multiple*/,
                                          Stager& /*stager*/) {
  const device::WeightBank bank = static_cast<const Packed&>(packed.matrices()).bank();
  Matrices result{.values_stride = bank.expert_stride,
                  .global_scale_stride = std::int64_t{2} * bank.scale_stride};
  result.first.values = bank.data;
  result.first.global_scale = bank.global_scales;
  result.first.stride = static_cast<int>(bank.unit_stride);
  return result;
}

}  // namespace expertile::cuda
