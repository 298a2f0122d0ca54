#include <algorithm>
#include <cmath>
#include <limits>
#include <variant>

#include "reference/reference.hpp"

namespace expertile::reference {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A sign bit, then an exponent, then a mantissa.
struct FloatFormat {
  int exponent_bits;
  int mantissa_bits;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }

  /// The value of `bits`, were there no infinity or NaN.
  double finite(unsigned bits) const {
    const unsigned one = 1U << mantissa_bits;
    const int exponent = static_cast<int>(bits / one % (1U << exponent_bits));
    const double magnitude = std::ldexp(bits % one + (exponent > 0 ? one : 0),
                                        std::max(exponent, 1) - bias() - mantissa_bits);
    return (bits >> (exponent_bits + mantissa_bits)) != 0 ? -magnitude : magnitude;
  }

  /// Magnitudes from here up are infinity or NaN in an IEEE format.
  double overflow() const { return std::ldexp(1, bias() + 1); }

  double ieee(unsigned bits) const {
    const double value = finite(bits);
    if (std::abs(value) < overflow()) return value;
    return std::abs(value) == overflow() ? std::copysign(kInfinity, value) : kNan;
  }
};

constexpr FloatFormat kE2m1{2, 1};
constexpr FloatFormat kE4m3{4, 3};
constexpr FloatFormat kFloat16{5, 10};
constexpr FloatFormat kBFloat16{8, 7};
constexpr FloatFormat kFloat32{8, 23};

double e4m3(unsigned byte) { return byte % 128 == 127 ? kNan : kE4m3.finite(byte); }

template <class Decode>
Values table_of(unsigned size, Decode decode) {
  Values table(size);
  for (unsigned bits = 0; bits < size; ++bits) table[bits] = decode(bits);
  return table;
}

template <class Stored, class Decode>
Values decode_all(const Tensor& host, Decode decode) {
  Values result(host.size());
  const auto* const stored = host.data_as<Stored>();
#pragma omp parallel for if (result.size() > 65536)
  for (std::size_t i = 0; i < result.size(); ++i) result[i] = decode(stored[i]);
  return result;
}

/// Swizzled scales are tiles of 128 rows by 4 columns, each stored as [32][4 row groups][4].
std::int64_t swizzled_position(std::int64_t row, std::int64_t column, std::int64_t columns) {
  const std::int64_t tile = row / 128 * ((columns + 3) / 4) + column / 4;
  return ((tile * 32 + row % 32) * 4 + row / 32 % 4) * 4 + column % 4;
}

/// The columns under one scale.
std::int64_t block_width(const QuantizedTensor& quantized) {
  if (quantized.format() == Format::kNvfp4) return 16;
  if (quantized.format() == Format::kMxfp4) return 32;
  if (quantized.format() == Format::kFp8) return 128;
  return quantized.shape()[-1] / quantized.scales().shape()[-1];
}

/// In the order in which they are stored.
Values scale_values(const QuantizedTensor& quantized) {
  static const Values kE4m3s = table_of(256, e4m3);
  static const Values kPowers =
      table_of(256, [](int byte) { return byte == 255 ? kNan : std::ldexp(1, byte - 127); });
  if (size_of(quantized.scales().dtype()) > 1) return values(quantized.scales());
  const Values& table = quantized.format() == Format::kMxfp4 ? kPowers : kE4m3s;
  return decode_all<std::uint8_t>(quantized.scales().to(Device::cpu()),
                                  [&](unsigned byte) { return table[byte]; });
}

QuantizedTensor matrix_of(const QuantizedTensor& stack, std::int64_t index) {
  const std::int64_t count = stack.shape()[0];
  const Tensor& global = stack.global_scale();
  Tensor scales = stack.scales();
  if (stack.scale_layout() == ScaleLayout::kSwizzled) {
    scales = scales.to(scales.device()).reshape({count, scales.size() / count});
  }
  return {stack.codes()[index], scales[index], global.size() == 1 ? global : global[index],
          stack.format(), stack.scale_layout()};
}

}  // namespace

Values values(const Tensor& tensor) {
  static const Values kHalves = table_of(65536, [](unsigned bits) { return kFloat16.ieee(bits); });
  static const Values kBrains = table_of(65536, [](unsigned bits) { return kBFloat16.ieee(bits); });
  const Tensor host = tensor.to(Device::cpu());
  const auto widen = [](auto value) { return static_cast<double>(value); };
  switch (host.dtype()) {
    case DType::kFloat16:
      return decode_all<std::uint16_t>(host, [](unsigned bits) { return kHalves[bits]; });
    case DType::kBFloat16:
      return decode_all<std::uint16_t>(host, [](unsigned bits) { return kBrains[bits]; });
    case DType::kFloat32:
      return decode_all<float>(host, widen);
    case DType::kFloat64:
      return decode_all<double>(host, widen);
    case DType::kInt32:
      return decode_all<std::int32_t>(host, widen);
    case DType::kInt64:
      return decode_all<std::int64_t>(host, widen);
    case DType::kUInt8:
      return decode_all<std::uint8_t>(host, widen);
    case DType::kFloat8E4M3:
      break;
  }
  return decode_all<std::uint8_t>(host, e4m3);
}

Values values(const QuantizedTensor& quantized) {
  const Shape shape = quantized.shape();
  Values result(shape.product());
  if (result.empty()) return result;

  const Format format = quantized.format();
  const Values code_values = table_of(format == Format::kFp8 ? 256 : 16, [&](unsigned code) {
    if (format == Format::kFp8) return e4m3(code);
    return format == Format::kInt4 ? code - 8.0 : kE2m1.finite(code);
  });
  const Tensor stored_codes = quantized.codes().to(Device::cpu());
  const auto code_at = [&, bytes = stored_codes.data_as<std::uint8_t>()](std::int64_t i) {
    return code_values[format == Format::kFp8 ? bytes[i] : bytes[i / 2] >> (i % 2 * 4) & 15];
  };
  const Values scales = scale_values(quantized);
  const Values globals = values(quantized.global_scale());
  const std::int64_t matrices = shape.without_last(2).product();
  const std::int64_t rows = shape[-2];
  const std::int64_t columns = shape[-1];
  const std::int64_t block_rows = format == Format::kFp8 ? 128 : 1;
  const std::int64_t width = block_width(quantized);
  const std::int64_t blocks = (columns + width - 1) / width;
  const bool swizzled = quantized.scale_layout() == ScaleLayout::kSwizzled;
#pragma omp parallel for collapse(2) if (result.size() > 65536)
  for (std::int64_t matrix = 0; matrix < matrices; ++matrix) {
    for (std::int64_t row = 0; row < rows; ++row) {
      const double* const own = &scales[matrix * (std::ssize(scales) / matrices)];
      const double global = globals[globals.size() == 1 ? 0 : matrix];
      const std::int64_t start = (matrix * rows + row) * columns;
      for (std::int64_t block = 0; block < blocks; ++block) {
        const double scale = own[swizzled ? swizzled_position(row, block, blocks)
                                          : row / block_rows * blocks + block];
        const std::int64_t end = start + std::min(columns, (block + 1) * width);
        for (std::int64_t i = start + block * width; i < end; ++i) {
          result[i] = code_at(i) * scale * global;
        }
      }
    }
  }
  return result;
}

Values values(const Weight& weight) {
  return std::visit([](const auto& held) { return values(held); }, weight);
}

Values values(const Projection& projection, std::int64_t expert) {
  if (const auto* dense = std::get_if<Tensor>(&projection)) return values((*dense)[expert]);
  if (const auto* stack = std::get_if<QuantizedTensor>(&projection)) {
    return values(matrix_of(*stack, expert));
  }
  return values(std::get<std::vector<Weight>>(projection).at(expert));
}

double rounded(double value, DType dtype) {
  if (dtype == DType::kFloat64 || !std::isfinite(value) || value == 0) return value;
  const FloatFormat format = dtype == DType::kFloat16    ? kFloat16
                             : dtype == DType::kBFloat16 ? kBFloat16
                                                         : kFloat32;
  const int last_place = std::max(std::ilogb(value), 1 - format.bias()) - format.mantissa_bits;
  const double nearest = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  return std::abs(nearest) < format.overflow() ? nearest : std::copysign(kInfinity, value);
}

}  // namespace expertile::reference
