// The rules of shapes. All but `gather` end as views, which only rename the bits of an index.
#include <algorithm>

#include "expertile/tile/operators.hpp"
#include "tile/builder.hpp"

namespace expertile::tile {
namespace {

/// One of two tiles of one type, by a new bit of the index at `bit`.
Value stack(const Value& a, const Value& b, const Shape& shape, int bit) {
  require_types(a.type() == b.type(), "{} and {} must have one type to be joined", a.type(),
                b.type());
  BitMap source = BitMap::identity(index_bits(shape));
  source.from.erase(source.from.begin() + bit);
  return where(index_bit(shape, bit), view(b, shape, source), view(a, shape, source));
}

}  // namespace

Shape inserted(const Shape& shape, int axis, std::int64_t extent) {
  std::vector<std::int64_t> extents(shape.begin(), shape.end());
  extents.insert(extents.begin() + axis, extent);
  return Shape(extents);
}

Value view(const Value& x, const Shape& shape, const BitMap& source) {
  if (shape == x.shape() && source == BitMap::identity(index_bits(shape))) return to_tensor(x);
  Op op{.code = Code::kView, .numbers = {source.flip}};
  op.numbers.insert(op.numbers.end(), source.from.begin(), source.from.end());
  return emit(std::move(op), {x}, x.type().with_shape(shape));
}

int first_bit(const Shape& shape, int axis) { return index_bits(shape.without_first(axis + 1)); }

Value index_bit(const Shape& shape, int bit) { return view(arange(0, 2) != 0, shape, {{bit}}); }

Value around_axis(const Value& x, int axis) {
  const std::int64_t extent = x.shape()[axis];
  const std::int64_t after = std::int64_t{1} << first_bit(x.shape(), axis);
  return reshape(x, {x.shape().product() / extent / after, extent, after});
}

Value stretch(const Value& x, const Shape& shape) {
  require_tile_shape(shape);
  BitMap source;
  for (int axis = -1; axis >= -x.shape().rank(); --axis) {
    const std::int64_t extent = x.shape()[axis];
    require(-axis <= shape.rank() && (extent == 1 || extent == shape[axis]),
            "{} does not broadcast to {}", x.type(), shape);
    const int first = first_bit(shape, shape.rank() + axis);
    for (int bit = 0; bit < log2_of(extent); ++bit) source.from.push_back(first + bit);
  }
  return view(x, shape, source);
}

Values broadcast(const Values& values, Here /*caller*/) {
  Shape shape;
  for (const Value& value : values) {
    while (shape.rank() < value.shape().rank()) shape = inserted(shape, 0, 1);
    for (int axis = -1; axis >= -value.shape().rank(); --axis) {
      const std::int64_t extent = value.shape()[axis];
      require(extent == 1 || shape[axis] == 1 || extent == shape[axis],
              "the shapes of {} do not broadcast together", values);
      shape[axis] = std::max(shape[axis], extent);
    }
  }
  Values stretched;
  for (const Value& value : values) stretched.push_back(stretch(value, shape));
  return stretched;
}

Value broadcast_to(const Operand& x, const Shape& shape) {
  require(x.shape().rank() == 0 || x.shape().rank() == shape.rank(),
          "{} needs as many axes as {} to be broadcast to it", x.type(), shape);
  return stretch(x, shape);
}

Value reshape(const Operand& x, const Shape& shape) {
  require_tile_shape(shape);
  require(shape.product() == x.shape().product(), "{} and {} differ in their number of elements",
          x.type(), shape);
  return view(x, shape, BitMap::identity(index_bits(shape)));
}

Value expand_dims(const Operand& x, const Axes& axes) {
  const int rank = x.shape().rank() + static_cast<int>(axes.size());
  std::vector<bool> is_new(rank);
  for (const int given : axes) {
    const int axis = checked_axis(given, rank);
    require(!is_new[axis], "expand_dims names axis {} twice", axis);
    is_new[axis] = true;
  }
  Shape shape = x.shape();
  for (int axis = 0; axis < rank; ++axis) {
    if (is_new[axis]) shape = inserted(shape, axis, 1);
  }
  return reshape(x, shape);
}

Value permute(const Operand& x, const Axes& axes) {
  const int rank = x.shape().rank();
  require(std::ranges::is_permutation(axes, BitMap::identity(rank).from),
          "permute needs each axis of {} once", x.type());
  Shape shape = x.shape();
  for (int axis = 0; axis < rank; ++axis) shape[axis] = x.shape()[axes[axis]];
  BitMap source = BitMap::identity(index_bits(shape));
  for (int axis = 0; axis < rank; ++axis) {
    for (int bit = 0; bit < log2_of(shape[axis]); ++bit) {
      source.from[first_bit(x.shape(), axes[axis]) + bit] = first_bit(shape, axis) + bit;
    }
  }
  return view(x, shape, source);
}

Value flip(const Operand& x, int axis) {
  axis = checked_axis(axis, x.shape().rank());
  BitMap source = BitMap::identity(index_bits(x.shape()));
  source.flip = (x.shape()[axis] - 1) << first_bit(x.shape(), axis);
  return view(x, x.shape(), source);
}

Value cat(const Operand& a, const Value& b) {
  require(a.shape().rank() == 1, "cat takes tiles of one axis, not {}", a.type());
  return stack(a, b, {2 * a.shape()[0]}, index_bits(a.shape()));
}

Value join(const Operand& a, const Value& b) {
  const Values both = broadcast({a, b});
  return stack(both[0], both[1], inserted(both[0].shape(), both[0].shape().rank(), 2), 0);
}

Value interleave(const Operand& a, const Value& b) {
  const Value pairs = join(a, b);
  const Shape shape = pairs.shape().without_last(1);
  return shape.rank() == 0 ? pairs : reshape(pairs, shape.with_last(2 * shape[-1]));
}

Values split(const Operand& x) {
  require(x.shape().rank() > 0 && x.shape()[-1] == 2, "split needs a last axis of 2, unlike {}",
          x.type());
  const Shape shape = x.shape().without_last(1);
  BitMap source = BitMap::identity(index_bits(shape));
  source.from.insert(source.from.begin(), BitMap::kZero);
  return {view(x, shape, source), view(x, shape, source.fixing(0, true))};
}

Value gather(const Operand& source, const Value& index, int axis) {
  require_types(holds_integers(index), "gather takes integer indices, not {}", index.type());
  axis = checked_axis(axis, source.shape().rank());
  Shape shape = source.shape();
  if (index.shape().rank() == shape.rank()) shape[axis] = index.shape()[axis];
  require(shape == index.shape(), "{} and its indices {} may differ only on axis {}", source.type(),
          index.type(), axis);
  const Value indices = around_axis(cast(index, kInt64), axis);
  return reshape(emit({.code = Code::kGather}, {around_axis(source, axis), indices},
                      source.type().with_shape(indices.shape())),
                 shape);
}

}  // namespace expertile::tile
