// The rules of reductions and scans, and the operations that are built on them.
#include "expertile/tile/operators.hpp"
#include "tile/builder.hpp"

namespace expertile::tile {
namespace {

/// Emits a reduction or a scan along the middle axis of three.
Values collect(Code code, const Values& inputs, const Combiner& combine) {
  Builder& builder = Builder::current();
  Types elements;
  Types results;
  for (const Value& x : inputs) {
    elements.push_back(x.type().element());
    results.push_back(x.type());
    if (code == Code::kReduce) results.back().shape[1] = 1;
  }
  Values sides = builder.define(elements);
  for (const Value& right : builder.define(elements)) sides.push_back(right);
  Op op{.code = code};
  op.blocks.push_back(builder.record(sides, [&] {
    Values combined = combine(sides);
    require_types(types_of(combined) == elements, "the combiner gives {}, expected {}", combined,
                  Values(sides.begin(), sides.begin() + std::ssize(inputs)));
    return combined;
  }));
  return builder.emit(std::move(op), inputs, results);
}

Shape common_shape(const Values& inputs) {
  require(!inputs.empty(), "there is nothing to combine");
  for (const Value& x : inputs) {
    require(x.shape() == inputs[0].shape(), "{} must have one shape to be combined", inputs);
  }
  return inputs[0].shape();
}

Combiner with_operator(std::string_view symbol) {
  return [symbol](const Values& sides) { return Values{binary(symbol, sides[0], sides[1])}; };
}

Value widened_for_sum(const Value& x, std::optional<Scalar> as) {
  if (as) return cast(x, *as);
  const bool is_narrow = holds_integers(x) && bits_of(x.scalar()) < 32;
  return is_narrow ? cast(x, integer_type(32, is_signed(x.scalar()))) : x;
}

Value extreme(const Value& x, std::optional<int> axis, bool keep_dims, decltype(&maximum) choose) {
  const bool is_narrow = bits_of(storage_of(x.type())) < 32;
  const Value wide = is_narrow ? cast(x, is_float(x.scalar()) ? kFloat32 : kInt32) : x;
  const auto combine = [&](const Values& sides) {
    return Values{choose(sides[0], sides[1], false)};
  };
  return reduce({wide}, axis, combine, keep_dims)[0];
}

/// `a symbol b`, where NaN beats every number.
Value beats(std::string_view symbol, const Value& a, const Value& b) {
  const Value plainly = binary(symbol, a, b);
  return holds_floats(a) ? plainly | (binary("!=", a, a) & binary("==", b, b)) : plainly;
}

Values extreme_with_indices(std::string_view symbol, const Value& x, int axis, bool keep_dims) {
  axis = checked_axis(axis, x.shape().rank());
  BitMap along;
  for (int bit = 0; bit < log2_of(x.shape()[axis]); ++bit)
    along.from.push_back(first_bit(x.shape(), axis) + bit);
  const Value indices = view(arange(0, x.shape()[axis]), x.shape(), along);
  const auto combine = [&](const Values& sides) {
    const Value first = beats(symbol, sides[0], sides[2]) |
                        ((sides[1] < sides[3]) & !beats(symbol, sides[2], sides[0]));
    return Values{where(first, sides[0], sides[2]), where(first, sides[1], sides[3])};
  };
  return reduce({without_bfloat16(x), indices}, axis, combine, keep_dims);
}

}  // namespace

Values reduce(const Values& inputs, std::optional<int> axis, const Combiner& combine,
              bool keep_dims, Here /*caller*/) {
  const Shape shape = common_shape(inputs);
  const int along = axis ? checked_axis(*axis, shape.rank()) : 0;
  Shape reduced;
  for (int i = 0; i < shape.rank(); ++i) {
    const bool stays = axis && i != along;
    if (stays || keep_dims) reduced = inserted(reduced, reduced.rank(), stays ? shape[i] : 1);
  }
  Values values = inputs;
  for (Value& x : values) x = axis ? around_axis(x, along) : reshape(x, {1, shape.product(), 1});
  values = collect(Code::kReduce, values, combine);
  for (Value& x : values) x = reshape(x, reduced);
  return values;
}

Values associative_scan(const Values& inputs, int axis, const Combiner& combine, bool reverse,
                        Here /*caller*/) {
  const Shape shape = common_shape(inputs);
  axis = checked_axis(axis, shape.rank());
  Values values = inputs;
  for (Value& x : values) x = around_axis(reverse ? flip(x, axis) : x, axis);
  values = collect(Code::kScan, values, combine);
  for (Value& x : values) x = reshape(reverse ? flip(x, 1) : x, shape);
  return values;
}

Value sum(const Operand& x, std::optional<int> axis, bool keep_dims, std::optional<Scalar> as) {
  return reduce({widened_for_sum(x, as)}, axis, with_operator("+"), keep_dims)[0];
}

Value max(const Operand& x, std::optional<int> axis, bool keep_dims) {
  return extreme(x, axis, keep_dims, maximum);
}
Value min(const Operand& x, std::optional<int> axis, bool keep_dims) {
  return extreme(x, axis, keep_dims, minimum);
}

Values max_with_indices(const Operand& x, int axis, bool keep_dims) {
  return extreme_with_indices(">", x, axis, keep_dims);
}

Values min_with_indices(const Operand& x, int axis, bool keep_dims) {
  return extreme_with_indices("<", x, axis, keep_dims);
}

Value xor_sum(const Operand& x, std::optional<int> axis, bool keep_dims) {
  return reduce({x}, axis, with_operator("^"), keep_dims)[0];
}

Value reduce_or(const Operand& x, std::optional<int> axis, bool keep_dims) {
  return reduce({x}, axis, with_operator("|"), keep_dims)[0];
}

Value cumsum(const Operand& x, int axis, bool reverse, std::optional<Scalar> as) {
  return associative_scan({widened_for_sum(without_bfloat16(x), as)}, axis, with_operator("+"),
                          reverse)[0];
}

Value cumprod(const Operand& x, int axis, bool reverse) {
  return associative_scan({without_bfloat16(x)}, axis, with_operator("*"), reverse)[0];
}

Value softmax(const Operand& x, int axis) {
  const Value powers = math("exp", {x - max(x, axis, true)});
  return powers / sum(powers, axis, true);
}

Value sort(const Operand& x, int axis, bool descending) {
  const Shape& shape = x.shape();
  axis = checked_axis(axis, shape.rank());
  const int first = first_bit(shape, axis);
  const int end = first + log2_of(shape[axis]);
  const BitMap same = BitMap::identity(index_bits(shape));
  // A bitonic network. Each merge begins by mirroring, so that all comparisons point one way.
  Value sorted = x;
  for (int top = first; top < end; ++top) {
    for (int bit = top; bit >= first; --bit) {
      const std::uint32_t partner = bit == top ? (2U << top) - (1U << first) : 1U << bit;
      const Value other = view(sorted, shape, {same.from, partner});
      const Value wants_more = index_bit(shape, bit) != descending;
      sorted = where(where(wants_more, beats(">", other, sorted), beats(">", sorted, other)), other,
                     sorted);
    }
  }
  return sorted;
}

Value topk(const Operand& x, std::int64_t k, int axis) {
  axis = checked_axis(axis, x.shape().rank());
  Shape shape = x.shape();
  require(is_power_of_two(k) && k <= shape[axis], "k is {}, expected a power of two up to {}", k,
          shape[axis]);
  const int dropped = log2_of(shape[axis] / k);
  shape[axis] = k;
  BitMap leading = BitMap::identity(index_bits(shape));
  leading.from.insert(leading.from.begin() + first_bit(shape, axis) + log2_of(k), dropped,
                      BitMap::kZero);
  return view(sort(x, axis, true), shape, leading);
}

Value histogram(const Operand& x, std::int64_t bins, const std::optional<Value>& mask) {
  require_types(holds_integers(x) && x.shape().rank() == 1,
                "histogram takes one axis of integers, not {}", x.type());
  return emit({.code = Code::kHistogram}, {cast(x, kInt64), broadcast_to(mask_of(mask), x.shape())},
              Type(kInt32).with_shape({bins}));
}

}  // namespace expertile::tile
