#include "io/dialects.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>
#include <utility>

#include "numeric/encoding.hpp"

namespace expertile::io {
namespace {

using namespace std::string_view_literals;
using Types = std::span<const std::string_view>;

constexpr std::array kFloats{"BF16"sv, "F16"sv, "F32"sv};
constexpr std::array kBytes{"U8"sv};
constexpr std::array kWords{"I32"sv};
constexpr std::array kE4m3{"F8_E4M3"sv};
constexpr std::array kE2m1{"I8"sv, "U8"sv, "F4"sv};
constexpr std::array kE8m0{"F8_E8M0"sv, "U8"sv};
constexpr std::array kFp8Scales{"F32"sv, "BF16"sv, "F16"sv, "F8_E8M0"sv};

/// The endings of a quantised module's tensors, and their types. transformers holds stacks as bare
/// parameters, with no module around them, so their codes have no ending.
struct Dialect {
  Format format;
  const char* codes;
  Types code_types;
  const char* scales;
  Types scale_types;
  const char* global_scale = nullptr;
  bool global_scale_divides = false;
  bool has_block_axis = false;  ///< Codes are [..., N, K/32, 16].
};

constexpr auto kDialects = std::to_array<Dialect>({
    // compressed-tensors
    {Format::kNvfp4, ".weight_packed", kBytes, ".weight_scale", kE4m3, ".weight_global_scale",
     true},
    {Format::kMxfp4, ".weight_packed", kBytes, ".weight_scale", kE8m0},
    {Format::kInt4, ".weight_packed", kWords, ".weight_scale", kFloats},
    // ModelOpt
    {Format::kNvfp4, ".weight", kBytes, ".weight_scale", kE4m3, ".weight_scale_2"},
    {Format::kNvfp4, "", kBytes, "_weight_scale", kE4m3, "_weight_scale_2"},
    // gpt-oss
    {Format::kMxfp4, "_blocks", kBytes, "_scales", kE8m0, nullptr, false, true},
    // DeepSeek-V3 and transformers, where a scale multiplies despite its name
    {Format::kFp8, ".weight", kE4m3, ".weight_scale_inv", kFp8Scales},
    {Format::kFp8, "", kE4m3, "_scale_inv", kFp8Scales},
    {Format::kMxfp4, ".weight", kE2m1, ".weight_scale_inv", kE8m0},
    {Format::kMxfp4, "", kE2m1, "_scale_inv", kE8m0},
    // DeepSeek-V4
    {Format::kFp8, ".weight", kE4m3, ".scale", kFp8Scales},
    {Format::kMxfp4, ".weight", kE2m1, ".scale", kE8m0},
    // compressed-tensors and ModelOpt
    {Format::kFp8, ".weight", kE4m3, ".weight_scale", kFp8Scales},
});

constexpr std::array kActivationScales{"input_scale"sv, "input_global_scale"sv,
                                       "activation_scale"sv, ".k_scale"sv, ".v_scale"sv};

void check_modelopt(const Json& config) {
  // Under MIXED_PRECISION, a module in another format is refused when it is read.
  constexpr std::array kAlgorithms{"NVFP4"sv, "W4A16_NVFP4"sv, "FP8"sv, "MIXED_PRECISION"sv};
  if (const Json algorithm = config["quant_algo"]) algorithm.one_of(kAlgorithms);
}

/// The shapes of the scales would not always tell.
void check_fp8_blocks(const Json& size) {
  if (size && !size.equals("[128, 128]")) size.refuse("[128, 128]");
}

void check_compressed_tensors(const Json& config) {
  constexpr std::array kFormats{
      "nvfp4-pack-quantized"sv, "mxfp4-pack-quantized"sv, "pack-quantized"sv, "float-quantized"sv,
      "naive-quantized"sv,      "mixed-precision"sv,      "dense"sv};
  if (const Json format = config["format"]) format.one_of(kFormats);
  if (const Json transforms = config["transform_config"]; !transforms.empty()) {
    transforms.refuse("none: rotations of activations are not implemented");
  }
  if (!config["config_groups"]) return;
  for (const auto& [name, group] : config["config_groups"].members()) {
    check_fp8_blocks(group["weights"]["block_structure"]);
  }
}

std::string dense_name(const Shards& shards, const std::string& module) {
  return shards.contains(module) ? module : module + ".weight";
}

/// Null for a dense module. One telling tensor is enough, so that a lost one is reported by name.
const Dialect* dialect_of(Shards& shards, const std::string& module) {
  const auto has = [&](const char* ending) { return shards.contains(module + ending); };
  const auto has_typed = [&](const char* ending, Types types) {
    return has(ending) && std::ranges::count(types, shards.peek(module + ending).type) > 0;
  };
  const bool has_values = shards.contains(dense_name(shards, module));
  const auto evidence = [&](const Dialect& dialect) {
    const bool codes = has_typed(dialect.codes, dialect.code_types);
    const bool global = dialect.global_scale != nullptr && has(dialect.global_scale);
    if (!codes && !global && (has_values || !has(dialect.scales))) return 0;
    return 4 * int{global} + 3 * int{codes} + int{has(dialect.scales)} +
           int{has_typed(dialect.scales, dialect.scale_types)};
  };
  const Dialect& likeliest = *std::ranges::max_element(kDialects, {}, evidence);
  return evidence(likeliest) > 0 ? &likeliest : nullptr;
}

/// The shape of a tensor that has `rows` by `columns` elements for each matrix.
Shape stored_shape(const ModuleShape& shape, std::int64_t rows, std::int64_t columns) {
  rows *= shape.parts;
  if (shape.transposed) std::swap(rows, columns);
  return shape.stack ? Shape{*shape.stack, rows, columns} : Shape{rows, columns};
}

int matrix_count(const ModuleShape& shape) { return shape.stack.value_or(1) * shape.parts; }

/// One matrix's part of a tensor of `stored_shape`.
Tensor matrix_of(const Tensor& all, const ModuleShape& shape, int index) {
  const int row_axis = shape.transposed ? -1 : -2;
  const int column_axis = shape.transposed ? -2 : -1;
  const Tensor own = shape.stack ? all[index / shape.parts] : all;
  const std::int64_t rows = own.shape()[row_axis] / shape.parts;
  const std::int64_t step = own.strides()[row_axis];
  return own.view(index % shape.parts * (shape.interleaved ? 1 : rows) * step,
                  {rows, own.shape()[column_axis]},
                  {(shape.interleaved ? shape.parts : 1) * step, own.strides()[column_axis]});
}

/// A tensor of scales, of any of the types above.
class Scales {
 public:
  Scales(const StoredTensor& stored, Format format) : stored_(stored) {
    // Each type goes by an encoding whose scales have it.
    if (stored.type == "BF16") like_ = Encoding::kInt4;
    if (stored.type == "F16") like_ = Encoding::kInt4Float16;
    if (stored.type == "F32") like_ = Encoding::kInt4Float32;
    if (stored.type == "F8_E4M3") like_ = Encoding::kNvfp4;
    values_ =
        like_ == Encoding::kMxfp4 ? stored.view_as(DType::kUInt8, stored.shape) : stored.view();
    if (format == Format::kFp8) widen();
  }

  const Tensor& values() const { return values_; }

  float operator[](std::int64_t index) const {
    return scale_value(like_, load_scale(like_, values_.data(), index));
  }

  void check_finite() const {
    const std::int64_t size = values_.size();
    std::int64_t count = 0;
    if (is_fp4(like_)) {
      // Counting has no early exit, so the compiler vectorises it.
      const std::uint8_t sign = like_ == Encoding::kNvfp4 ? 0x80 : 0;
      count = std::ranges::count_if(std::span(values_.data_as<const std::uint8_t>(), size),
                                    [sign](std::uint8_t byte) { return (byte | sign) == 0xFF; });
    } else {
      for (std::int64_t i = 0; i < size; ++i) count += is_finite((*this)[i]) ? 0 : 1;
    }
    if (count == 0) return;
    stored_.refuse(fmt::format("holds NaN{} in {} of its {} scales, expected finite ones",
                               is_fp4(like_) ? "" : " or infinity", count, size));
  }

 private:
  void widen() {
    const Tensor wide = Tensor::empty(DType::kFloat32, values_.shape());
    for (std::int64_t i = 0; i < wide.size(); ++i) wide.data_as<float>()[i] = (*this)[i];
    values_ = wide;
    like_ = Encoding::kInt4Float32;
  }

  const StoredTensor& stored_;
  Encoding like_ = Encoding::kMxfp4;
  Tensor values_;
};

/// One multiplier for each matrix. The file has one for the module, the expert or the matrix.
std::vector<float> read_global_scales(const StoredTensor& stored, const ModuleShape& shape,
                                      bool divides) {
  const Scales values(stored.of(kFloats, "a global scale"), Format::kNvfp4);
  const std::int64_t size = stored.shape.product();
  if (size != 1) {
    const int stack = shape.stack.value_or(1);
    if (stored.shape != Shape{stack} && stored.shape != Shape{stack, 1}) {
      stored.shaped(shape.stack ? Shape{stack, shape.parts} : Shape{1});
    }
  }
  std::vector<float> multipliers;
  for (int matrix = 0; matrix < matrix_count(shape); ++matrix) {
    const float value = values[matrix * size / matrix_count(shape)];
    multipliers.push_back(divides ? 1 / value : value);
    if (!std::isfinite(value) || !std::isfinite(multipliers.back())) {
      stored.refuse(fmt::format("holds {}, expected a finite scale{}", value,
                                divides ? " that can be divided by" : ""));
    }
  }
  return multipliers;
}

/// As uint8 or e4m3, of `stored_shape`.
Tensor read_codes(const StoredTensor& codes, const ModuleShape& shape, const Dialect& dialect) {
  const int multiple = column_multiple(dialect.format);
  if (shape.columns % multiple != 0) {
    codes.refuse(
        fmt::format("stands for {} columns, expected a multiple of {}", shape.columns, multiple));
  }
  const QuantizedShapes own = quantized_shapes({shape.rows, shape.columns}, dialect.format);
  const Shape bytes = stored_shape(shape, shape.rows, own.codes[1]);
  if (dialect.has_block_axis) {
    std::vector<std::int64_t> extents(bytes.begin(), bytes.end() - 1);
    extents.insert(extents.end(), {own.scales[1], multiple / 2});
    codes.shaped(Shape(extents));
  } else if (codes.type == "I32") {
    if (shape.transposed) codes.refuse("is packed in words, which cannot be read transposed");
    codes.shaped(bytes.with_last(bytes[-1] / 4));
  } else {
    codes.shaped(codes.type == "F4" ? bytes.with_last(2 * bytes[-1]) : bytes);
  }
  return codes.view_as(own.codes_dtype, bytes);
}

/// Words look alike whatever the width of the integers in them. Only `stated` tells it.
void check_stated_columns(const StoredTensor& stated, std::int64_t columns) {
  const Tensor extents = stated.of({DType::kInt64, DType::kInt32}, "a shape").view();
  const std::size_t bytes = size_of(extents.dtype());
  std::int64_t last = 0;  // The file is little-endian, as we are.
  if (extents.size() > 0) {
    std::memcpy(&last, extents.data_as<std::byte>() + extents.bytes() - bytes, bytes);
  }
  if (last != columns) {
    stated.refuse(fmt::format("gives {} columns, expected {} for codes of 4 bits", last, columns));
  }
}

/// The shape that the scales of a module must have.
Shape scales_shape(const StoredTensor& scales, const ModuleShape& shape, Format format) {
  Shape own = quantized_shapes({shape.rows, shape.columns}, format).scales;
  if (format == Format::kInt4 && scales.shape.rank() > 0) {
    const std::int64_t groups = scales.shape[-1];
    if (groups > 0 && own[1] % groups == 0) own[1] = groups;
  }
  const int block_rows = scale_block(Encoding::kFp8).rows;
  if (format == Format::kFp8 && shape.parts > 1 &&
      (shape.interleaved || shape.rows % block_rows != 0)) {
    scales.refuse("has scales that gate and up share, expected each to have its own");
  }
  return stored_shape(shape, own[0], own[1]);
}

/// FP8 with one scale for a matrix is FP8 in blocks, which all have that scale.
std::vector<StoredMatrix> read_fp8_without_blocks(const StoredTensor& codes,
                                                  const Tensor& all_codes,
                                                  const StoredTensor& scales,
                                                  const ModuleShape& shape) {
  const Shape blocks = quantized_shapes({shape.rows, shape.columns}, Format::kFp8).scales;
  std::vector<StoredMatrix> matrices;
  for (const float scale : read_global_scales(scales, shape, /*divides=*/false)) {
    const Tensor repeated = Tensor::empty(DType::kFloat32, blocks);
    std::fill_n(repeated.data_as<float>(), repeated.size(), scale);
    const Tensor own = matrix_of(all_codes, shape, static_cast<int>(matrices.size()));
    matrices.push_back({QuantizedTensor(own, repeated, 1.0F, Format::kFp8), &codes});
  }
  return matrices;
}

std::vector<StoredMatrix> read_quantized(Shards& shards, const std::string& module,
                                         ModuleShape shape, const Dialect& dialect,
                                         bool scans_scales) {
  const Format format = dialect.format;
  shape.transposed &= !dialect.has_block_axis;
  const StoredTensor& codes = shards.at(module + dialect.codes)
                                  .of(dialect.code_types, fmt::format("{} codes", name_of(format)));
  const Tensor all_codes = read_codes(codes, shape, dialect);
  const StoredTensor& stored_scales =
      shards.at(module + dialect.scales)
          .of(dialect.scale_types, fmt::format("{} block scales", name_of(format)));
  if (format == Format::kFp8 && stored_scales.shape.rank() < codes.shape.rank()) {
    return read_fp8_without_blocks(codes, all_codes, stored_scales, shape);
  }
  const Scales scales(stored_scales.shaped(scales_shape(stored_scales, shape, format)), format);
  if (scans_scales) scales.check_finite();
  if (shards.contains(module + ".weight_shape")) {
    const StoredTensor& stated = shards.at(module + ".weight_shape");
    if (format == Format::kInt4) check_stated_columns(stated, shape.columns);
  }
  const std::vector<float> global_scales =
      dialect.global_scale == nullptr ? std::vector(matrix_count(shape), 1.0F)
                                      : read_global_scales(shards.at(module + dialect.global_scale),
                                                           shape, dialect.global_scale_divides);
  std::vector<StoredMatrix> matrices;
  for (int i = 0; i < matrix_count(shape); ++i) {
    matrices.push_back(
        {QuantizedTensor(matrix_of(all_codes, shape, i), matrix_of(scales.values(), shape, i),
                         global_scales[i], format),
         &codes});
  }
  return matrices;
}

std::vector<StoredMatrix> read_dense(Shards& shards, const std::string& module,
                                     const ModuleShape& shape) {
  const StoredTensor& values = shards.at(dense_name(shards, module))
                                   .of(kFloats, "weights that are not quantised")
                                   .shaped(stored_shape(shape, shape.rows, shape.columns));
  std::vector<StoredMatrix> matrices;
  for (int i = 0; i < matrix_count(shape); ++i) {
    matrices.push_back({matrix_of(values.view(), shape, i), &values});
  }
  return matrices;
}

}  // namespace

std::string StoredMatrix::encoding() const {
  const auto* const quantized = std::get_if<QuantizedTensor>(&weight);
  if (quantized == nullptr) return values->type;
  if (quantized->format() != Format::kInt4) return std::string(name_of(quantized->format()));
  return fmt::format("int4 with {} scales", quantized->scales().dtype());
}

void check_quantization(const Json& config, const std::filesystem::path& folder) {
  // Older ModelOpt exports have this file alone, and some name no method in config.json.
  if (const auto side_file = folder / "hf_quant_config.json"; is_present(side_file)) {
    check_modelopt(Json::read(side_file)["quantization"]);
  }
  constexpr std::array kMethods{"compressed-tensors"sv, "modelopt"sv, "modelopt_fp4"sv, "mxfp4"sv,
                                "fp8"sv};
  const Json method = config["quant_method"];
  if (method && method.one_of(kMethods) == "compressed-tensors") {
    check_compressed_tensors(config);
  } else {
    check_modelopt(config);
    check_fp8_blocks(config["weight_block_size"]);
  }
}

bool has_weights(const Shards& shards, const std::string& module) {
  return shards.has_module(module) || std::ranges::any_of(kDialects, [&](const Dialect& dialect) {
           return shards.contains(module + dialect.codes) ||
                  shards.contains(module + dialect.scales);
         });
}

std::optional<ModuleShape> quantized_matrix_shape(Shards& shards, const std::string& module) {
  const Dialect* const dialect = dialect_of(shards, module);
  if (dialect == nullptr || !shards.contains(module + dialect->codes)) return std::nullopt;
  const StoredTensor& codes = shards.peek(module + dialect->codes);
  if (codes.shape.rank() != 2) return std::nullopt;
  int columns_each = dialect->format == Format::kFp8 || codes.type == "F4" ? 1 : 2;
  if (codes.type == "I32") columns_each = 8;
  return ModuleShape{.rows = codes.shape[0], .columns = codes.shape[1] * columns_each};
}

std::vector<StoredMatrix> read_module(Shards& shards, const std::string& module,
                                      const ModuleShape& shape, bool scans_scales) {
  const Dialect* const dialect = dialect_of(shards, module);
  return dialect != nullptr ? read_quantized(shards, module, shape, *dialect, scans_scales)
                            : read_dense(shards, module, shape);
}

bool is_activation_scale(std::string_view name) {
  return std::ranges::any_of(kActivationScales,
                             [&](std::string_view ending) { return name.ends_with(ending); });
}

}  // namespace expertile::io
