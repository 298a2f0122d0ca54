#include "cuda/gemm/weights.hpp"

#include <fmt/format.h>

#include <cmath>
#include <vector>

#include "base/check.hpp"
#include "cuda/type_name.hpp"
#include "device/gemm/layout.hpp"
#include "device/gemm/pack_params.hpp"

namespace expertile::cuda {
namespace {

/// Takes matrices to the GPU if they are on the host, one expert at a time, through one buffer.
class Uploader {
 public:
  Uploader(const jit::Gpu& gpu, Stream stream) : gpu_(gpu), stream_(stream) {}

  /// Valid for the work that is queued before the next call.
  device::StoredMatrix on_gpu(const ops::Matrix& matrix, const WeightShape& shape) {
    const bool swizzled = matrix.scale_layout == ScaleLayout::kSwizzled;
    const bool strided_scales = !swizzled && matrix.scales.size() > 0;
    return {.values = address(matrix.values, values_),
            .row_stride = matrix.values.strides()[0],
            .column_stride = matrix.values.strides()[1],
            .scales = address(matrix.scales, scales_),
            .scale_row_stride = strided_scales ? matrix.scales.strides()[0] : 0,
            .scale_column_stride = strided_scales ? matrix.scales.strides()[1] : 0,
            .scale_columns = static_cast<int>(
                columns_per_scale(shape.format.encoding, shape.k, matrix.scales.shape()[-1])),
            .swizzled_scales = swizzled};
  }

 private:
  struct Buffer {
    std::shared_ptr<void> memory;
    std::size_t bytes = 0;
  };

  const void* address(const Tensor& tensor, Buffer& buffer) {
    if (!tensor.device().is_cpu() || tensor.size() == 0) return tensor.data();
    if (buffer.bytes < tensor.bytes()) {
      gpu_.synchronize(stream_);
      buffer = {gpu_.allocate(tensor.bytes()), tensor.bytes()};
    }
    gpu_.copy(buffer.memory.get(), tensor.data(), tensor.bytes(), stream_);
    return buffer.memory.get();
  }

  const jit::Gpu& gpu_;
  Stream stream_;
  Buffer values_;
  Buffer scales_;
};

}  // namespace

int WeightShape::units() const { return device::unit_count(rows); }

int WeightShape::k_blocks() const { return round_up(ceil_div(k, format.depth()), padded_blocks); }

std::size_t WeightShape::bytes() const {
  return static_cast<std::size_t>(units()) * k_blocks() * unit_bytes(format);
}

std::string unit_type(UnitFormat format, DType dtype) {
  if (format.to_fp8) return "Nvfp4AsFp8Unit";
  const auto of = [&](std::string_view unit) {
    return fmt::format("{}Unit<{}>", unit, type_name(dtype));
  };
  const auto int4 = [&](DType scales) {
    return fmt::format("Int4Unit<{}, {}, {}>", type_name(dtype), type_name(scales), format.group);
  };
  switch (format.encoding) {
    case Encoding::kNvfp4:
      return of("Nvfp4");
    case Encoding::kMxfp4:
      return of("Mxfp4");
    case Encoding::kInt4:
      return int4(DType::kBFloat16);
    case Encoding::kInt4Float16:
      return int4(DType::kFloat16);
    case Encoding::kInt4Float32:
      return int4(DType::kFloat32);
    case Encoding::kFp8:
      return of("Fp8");
    default:
      return of("Dense");
  }
}

jit::KernelSource PackedWeights::source(const WeightShape& shape) {
  // Packing is the same for either type of token.
  return {"pack", "device/gemm/pack.cuh",
          fmt::format("Pack<{}>", unit_type(shape.format, DType::kBFloat16))};
}

PackedWeights::PackedWeights(const jit::Gpu& gpu, const WeightShape& shape,
                             std::span<const Part> parts, Stream stream)
    : shape_(shape), bytes_(shape.bytes() * parts[0].matrices.size()), data_(gpu.allocate(bytes_)) {
  const std::size_t experts = parts[0].matrices.size();
  const Encoding encoding = shape.format.encoding;
  std::vector<device::ScaleSurvey> surveys(parts.size() * experts);
  const std::size_t survey_bytes = std::span(surveys).size_bytes();
  const std::shared_ptr<void> on_gpu = gpu.allocate(survey_bytes);
  gpu.fill(on_gpu.get(), 0, survey_bytes, stream);

  const jit::Kernel pack(gpu, source(shape));
  std::vector<Uploader> uploaders(parts.size(), Uploader(gpu, stream));
  for (std::size_t expert = 0; expert < experts; ++expert) {
    device::PackParams params{
        .matrices = {},
        .matrix_count = static_cast<int>(parts.size()),
        .rows = shape.rows / static_cast<int>(parts.size()),
        .k = shape.k,
        .k_blocks = shape.k_blocks(),
        .packed = static_cast<std::uint8_t*>(data_.get()) + expert * shape.bytes(),
        .surveys = static_cast<device::ScaleSurvey*>(on_gpu.get()) + parts.size() * expert};
    for (std::size_t part = 0; part < parts.size(); ++part) {
      params.matrices[part] = uploaders[part].on_gpu(parts[part].matrices[expert], shape);
    }
    for (int pass = device::needs_survey(encoding) ? 2 : 1; pass > 0; --pass) {
      pack(
          {.blocks = std::int64_t{shape.units()} * shape.k_blocks(), .threads = device::kWarpgroup},
          params, stream);
    }
  }
  gpu.copy(surveys.data(), on_gpu.get(), survey_bytes, stream);
  gpu.synchronize(stream);

  std::vector<float> global_scales;  // Of the first and the second row of a pair.
  for (int expert = 0; expert < static_cast<int>(experts); ++expert) {
    for (const std::size_t part : {std::size_t{0}, parts.size() - 1}) {
      const device::ScaleSurvey& survey = surveys[parts.size() * expert + part];
      if (survey.not_finite != 0) ops::fail_not_finite(parts[part].name, expert, encoding);
      if (survey.span() > widest_.octaves) {
        widest_ = {survey.span(), ops::matrix_name(parts[part].name, expert)};
      }
      global_scales.push_back(
          std::ldexp(parts[part].matrices[expert].global_scale, survey.largest()));
    }
  }
  const int most = device::widest_span(encoding, /*float16=*/false);
  require(widest_.octaves <= most,
          "{} has block scales that differ by a factor of 2^{}, expected at most 2^{} on a GPU",
          widest_.matrix, widest_.octaves, most);

  const std::size_t scale_bytes = std::span(global_scales).size_bytes();
  global_scales_ = gpu.allocate(scale_bytes);
  gpu.copy(global_scales_.get(), global_scales.data(), scale_bytes, stream);
  gpu.synchronize(stream);
}

void PackedWeights::check_float16(std::string_view operation, std::string_view argument) const {
  const int most = device::widest_span(shape_.format.encoding, /*float16=*/true);
  require<TypeError>(widest_.octaves <= most,
                     "{}: {} is float16, expected bfloat16: float16 holds block scales that differ "
                     "by up to 2^{}, and those of one matrix differ by 2^{} ({})",
                     operation, argument, most, widest_.octaves, widest_.matrix);
}

device::WeightBank PackedWeights::bank() const {
  return {.data = static_cast<const std::uint8_t*>(data_.get()),
          .expert_stride = static_cast<std::int64_t>(shape_.bytes()),
          .unit_stride = std::int64_t{shape_.k_blocks()} * unit_bytes(shape_.format),
          .global_scales = static_cast<const float*>(global_scales_.get()),
          .scale_stride = 1};
}

device::WeightBank PackedWeights::bank_cut_by_rows(int parts) const {
  device::WeightBank cut = bank();
  cut.expert_stride /= parts;
  cut.scale_stride = 0;
  return cut;
}

device::WeightBank PackedWeights::bank_cut_by_k(int parts) const {
  device::WeightBank cut = bank();
  cut.expert_stride = cut.unit_stride / parts;
  cut.scale_stride = 0;
  return cut;
}

}  // namespace expertile::cuda
