// The rules of matrix products.
#include "expertile/tile/operators.hpp"
#include "tile/builder.hpp"

namespace expertile::tile {
namespace {

Value transposed(const Value& x) {
  Axes axes = BitMap::identity(x.shape().rank()).from;
  std::swap(axes[axes.size() - 1], axes[axes.size() - 2]);
  return permute(x, axes);
}

Value batched(const Value& x) {
  return reshape(x, {x.shape().without_last(2).product(), x.shape()[-2], x.shape()[-1]});
}

Scalar product_type(const Value& a, const Value& b, Scalar out) {
  const Scalar in = a.scalar();
  const bool is_plain = in == b.scalar() && (in == kInt8 || in >= kFloat16);
  require_types(!a.type().is_pointer() && !b.type().is_pointer() &&
                    (is_plain || (is_float8(in) && is_float8(b.scalar()))),
                "dot takes two of int8, fp16, bf16, fp32 or fp64, or any two fp8, not {} and {}",
                a.type(), b.type());
  if (in == kInt8) return kInt32;
  require_types(out != kBFloat16, "dot cannot give bf16: cast its fp32 result");
  if (in > kFloat16) return in == kFloat64 ? in : kFloat32;
  require_types(out == kFloat16 || out == kFloat32, "dot of {} gives fp16 or fp32, not {}", in,
                out);
  return out;
}

/// What the tensor cores see of an operand. fp16 holds every fp8 exactly.
Value as_multiplied(const Value& x, bool tf32) {
  if (is_float8(x.scalar())) return cast(x, kFloat16);
  if (!tf32) return x;
  return bitcast(bitcast(x, kInt32) & -(1 << 13), kFloat32);
}

/// Two codes to a byte along the last axis, the low half first.
Value decode_e2m1(const Value& bytes) {
  const Value codes = cast(interleave(bytes & 15, bytes >> 4), kInt32);
  // In the fields of an fp16, subnormals too are off by just the difference of the biases.
  const Value fields = ((codes & 8) << 12) | ((codes & 7) << 9);
  return cast(bitcast(cast(fields, kInt16), kFloat16), kFloat32) * 0x1p14;
}

Value decode_e8m0(const Value& bytes) {
  const Value exponent = cast(bitcast(bytes, kUInt8), kInt32);
  constexpr int kTopOfMantissa = 1 << 22;  // It makes 2^-127 of a zero, and NaN of an infinity.
  return bitcast((exponent << 23) | where((exponent == 0) | (exponent == 255), kTopOfMantissa, 0),
                 kFloat32);
}

/// The fp32 values of a side whose codes are [..., rows, K].
Value decode(const Scaled& side, const Value& codes) {
  const std::string& format = side.format;
  const Scalar type = format == "e2m1"   ? kUInt8
                      : format == "e4m3" ? kFloat8E4M3
                      : format == "e5m2" ? kFloat8E5M2
                      : format == "bf16" ? kBFloat16
                                         : kFloat16;
  const Type given = codes.type().element();
  require_types(given == type || given == integer_type(bits_of(type), false), "{} cannot hold {}",
                given, format);
  require(side.packed_along_k || format == "e2m1", "only e2m1 is packed, not {}", format);
  const Value values = format != "e2m1"      ? cast(bitcast(codes, type), kFloat32)
                       : side.packed_along_k ? decode_e2m1(codes)
                                             : transposed(decode_e2m1(transposed(codes)));
  if (!side.scales) return values;

  const Value& scales = *side.scales;
  const bool is_e4m3 = scales.type().element() == kFloat8E4M3;
  require_types(is_e4m3 || (holds_integers(scales) && bits_of(scales.scalar()) == 8),
                "scales are bytes of e8m0 or fp8e4nv, not {}", scales.type());
  const std::int64_t group = is_e4m3 ? 16 : 32;
  const Shape groups = values.shape().with_last(values.shape()[-1] / group);
  require(scales.shape() == groups, "the scales are {}, expected the shape {}", scales.type(),
          groups);
  const Value factors = expand_dims(is_e4m3 ? cast(scales, kFloat32) : decode_e8m0(scales), {-1});
  return reshape(reshape(values, inserted(groups, groups.rank(), group)) * factors, values.shape());
}

}  // namespace

Value dot(const Operand& a, const Value& b, const DotOptions& options) {
  const Scalar out = product_type(a, b, options.out);
  require_one_of("input_precision", options.precision,
                 {"ieee", "tf32", "tf32x3", "bf16x3", "bf16x6"});
  const int rank = a.shape().rank();
  require(rank >= 2 && b.shape().rank() == rank && a.shape()[-1] == b.shape()[-2] &&
              a.shape().without_last(2) == b.shape().without_last(2),
          "dot takes [..., M, K] and [..., K, N], not {} and {}", a.type(), b.type());
  const std::int64_t depth = a.shape()[-1];
  const int least = bits_of(a.scalar()) == 8 ? 32 : 16;
  require(depth >= least, "dot of {} has K = {}, expected at least {}", a.scalar(), depth, least);
  require(!is_float8(a.scalar()) || options.max_num_imprecise_acc <= depth,
          "max_num_imprecise_acc is {}, more than K = {}", options.max_num_imprecise_acc, depth);
  const Type result = Type(out).with_shape(a.shape().with_last(b.shape()[-1]));
  const Value start = options.accumulator.value_or(full(result.shape, 0, out));
  require_types(start.type() == result, "the accumulator is {}, expected {}", start.type(), result);

  const bool tf32 = options.precision == "tf32" && a.scalar() == kFloat32;
  const Values factors{batched(as_multiplied(a, tf32)), batched(as_multiplied(b, tf32))};
  const auto added_to = [=](const Value& addend) {
    const Value sums = batched(out == kFloat16 ? cast(addend, kFloat32) : addend);
    const Op op{.code = Code::kDot, .name = tf32 ? "tf32" : "ieee"};
    return cast(reshape(emit(op, {factors[0], factors[1], sums}, sums.type()), result.shape), out);
  };
  const Value product = added_to(start);
  // `sum += dot(a, b)` then needs one set of registers, not two.
  if (!options.accumulator && out != kFloat16) Builder::current().offer_sum(added_to);
  return product;
}

Value dot_scaled(const Scaled& a, const Scaled& b, const std::optional<Value>& accumulator,
                 Here /*caller*/) {
  for (const Scaled* side : {&a, &b}) {
    require_one_of("the format", side->format, {"e2m1", "e4m3", "e5m2", "bf16", "fp16"});
    require(side->codes.shape().rank() >= 2, "dot_scaled takes matrices, not {}",
            side->codes.type());
  }
  const Scalar type = a.format == "fp16" || b.format == "fp16" ? kFloat16 : kBFloat16;
  return dot(cast(decode(a, a.codes), type), transposed(cast(decode(b, transposed(b.codes)), type)),
             {.accumulator = accumulator});
}

}  // namespace expertile::tile
