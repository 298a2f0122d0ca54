// The builder, and the operations that make values and direct control.
#include "tile/builder.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <limits>

#include "expertile/tile/kernel.hpp"
#include "expertile/tile/operators.hpp"
#include "tile/functions.hpp"

namespace expertile::tile {
namespace {

thread_local Builder* tracing = nullptr;
std::atomic<std::uint64_t> traces{0};

Scalar first_that_fits(Bits value, bool negative) {
  for (const Scalar type : {kInt32, kUInt32, kInt64}) {
    if (fits(value, negative, type)) return type;
  }
  return kUInt64;
}

bool suits_float32(double value) {
  using Limits = std::numeric_limits<float>;
  const double magnitude = std::abs(value);
  return !std::isfinite(value) || value == 0 ||
         (magnitude >= Limits::min() && magnitude <= Limits::max());
}

/// Loads stay, so that the CPU reports every access that is out of bounds.
bool has_effect(const Op& op) {
  return op.results.empty() || !op.blocks.empty() || op.code == Code::kLoad ||
         op.code == Code::kAtomic;
}

void drop_unused(Block& block, std::vector<bool>& used) {
  for (const Id id : block.results) used[id] = true;
  std::vector<Op> kept;
  for (; !block.ops.empty(); block.ops.pop_back()) {
    Op& op = block.ops.back();
    if (!has_effect(op) && !used[op.results[0]]) continue;
    for (Block& inner : op.blocks) drop_unused(inner, used);
    for (const Id id : op.operands) used[id] = true;
    kept.push_back(std::move(op));
  }
  block.ops.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
}

Value grid_query(Code code, int axis) {
  require(axis >= 0 && axis < 3, "the grid has no axis {}, only 0, 1 and 2", axis);
  return emit({.code = code, .numbers = {axis}}, {}, kInt32);
}

Value single_bool(const Value& condition) {
  require(condition.shape().product() == 1, "a condition is one value, not {}", condition.type());
  return cast(reshape(condition, {}), kBool);
}

}  // namespace

Value::Value(bool literal) : type_(kBool), bits_(literal ? 1 : 0) {}
Value::Value(std::int64_t literal) : type_(first_that_fits(literal, literal < 0)), bits_(literal) {}
Value::Value(std::uint64_t literal) : type_(first_that_fits(literal, false)), bits_(literal) {}
Value::Value(double literal)
    : type_(suits_float32(literal) ? kFloat32 : kFloat64), bits_(std::bit_cast<Bits>(literal)) {}

Here::Here(std::source_location location) {
  const std::string_view own = std::source_location::current().file_name();
  const std::string_view file = location.file_name();
  if (tracing == nullptr || file.starts_with(own.substr(0, own.rfind('/') + 1))) return;
  tracing->set_line(text("{}:{}", file, location.line()), false);
}

void set_source_line(std::string_view line) { Builder::current().set_line(line, true); }

Builder& Builder::current() {
  if (tracing == nullptr) throw ValueError("tile operations work only inside a kernel");
  return *tracing;
}

bool Builder::is_negative(const Value& literal) {
  return is_signed(literal.scalar()) && static_cast<std::int64_t>(literal.bits_) < 0;
}

Builder::Builder(bool debug) : outer_(tracing), serial_(++traces), debug_(debug) { tracing = this; }

Builder::~Builder() { tracing = outer_; }

void Builder::set_line(std::string_view line, bool from_front) {
  has_front_ = has_front_ || from_front;
  if (has_front_ == from_front) line_ = line;
}

Value Builder::constant(Bits bits, const Type& element) {
  const auto [entry, is_new] = constants_.try_emplace({element.str(), bits});
  if (is_new) {
    entry->second = define({element})[0];
    constant_ops_.push_back({.code = Code::kConstant,
                             .numbers = {static_cast<std::int64_t>(bits)},
                             .results = ids({entry->second})});
  }
  return entry->second;
}

Values Builder::define(const Types& types) {
  sum_ = nullptr;
  Values values;
  for (const Type& type : types) {
    require_tile_shape(type.shape);
    require(types_.size() < kMaxValues, "a kernel has at most {} values", kMaxValues);
    Value& value = values.emplace_back();
    value.type_ = type;
    value.bits_ = types_.size();
    value.trace_ = serial_;
    types_.push_back(type);
  }
  return values;
}

Ids Builder::ids(const Values& values) {
  Ids ids;
  for (const Value& given : values) {
    const Value value = to_tensor(given);
    require(value.trace_ == serial_, "this {} belongs to another kernel", value.type());
    ids.push_back(static_cast<Id>(value.bits_));
  }
  return ids;
}

Values Builder::emit(Op op, const Values& operands, const Types& results) {
  require(++op_count_ <= kMaxValues, "a kernel has at most {} operations", kMaxValues);
  op.operands = ids(operands);
  Values values = define(results);
  op.results = ids(values);
  op.line = line_;
  ops_.push_back(std::move(op));
  return values;
}

Block Builder::record(const Values& arguments, const std::function<Values()>& body) {
  std::vector<Op> outer = std::exchange(ops_, {});
  const std::string line = line_;
  sum_ = nullptr;
  Ids results = ids(body());
  line_ = line;
  return {ids(arguments), std::exchange(ops_, std::move(outer)), std::move(results)};
}

Program Builder::finish(std::string_view name, Block body) {
  body.ops.insert(body.ops.begin(), constant_ops_.begin(), constant_ops_.end());
  std::vector<bool> used(types_.size());
  drop_unused(body, used);
  Program program{std::string(name), types_, std::move(body)};
  verify(program);
  return program;
}

void Builder::offer_sum(std::function<Value(const Value&)> sum) { sum_ = std::move(sum); }

std::function<Value(const Value&)> Builder::offered_sum(const Value& value) const {
  return value.trace_ == serial_ && value.bits_ + 1 == types_.size() ? sum_ : nullptr;
}

Program trace(std::string_view name, const Types& parameters,
              const std::function<Values(const Values&)>& body, bool debug) {
  Builder builder(debug);
  const Values arguments = builder.define(parameters);
  return builder.finish(name, builder.record(arguments, [&] { return body(arguments); }));
}

void fail_rule(bool about_types, std::string_view pattern, std::initializer_list<Piece> pieces) {
  const std::string& line = Builder::current().line();
  const std::string message =
      text("{}{}{}", line, line.empty() ? "" : ": ", fill_in(pattern, pieces));
  if (about_types) throw TypeError(message);
  throw ValueError(message);
}

void require_one_of(std::string_view what, std::string_view given,
                    std::initializer_list<std::string_view> choices) {
  if (std::ranges::find(choices, given) != choices.end()) return;
  std::vector<std::string> quoted;
  for (const std::string_view choice : choices) quoted.push_back(text("\"{}\"", choice));
  fail_rule(false, "{} is \"{}\", expected one of {}", {what, given, quoted});
}

void require_tile_shape(const Shape& shape) {
  std::int64_t room = kMaxElements;
  for (const std::int64_t extent : shape) {
    require(is_power_of_two(extent), "the extents of a tile are powers of two, unlike {}", shape);
    require(extent <= room, "a tile has at most {} elements, unlike {}", kMaxElements, shape);
    room /= extent;
  }
}

int checked_axis(int axis, int rank) {
  require(axis >= -rank && axis < rank, "axis {} is not among the {} axes", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Types types_of(const Values& values) {
  Types types;
  for (const Value& value : values) types.push_back(value.type());
  return types;
}

Value emit(Op op, const Values& operands, const Type& result) {
  return Builder::current().emit(std::move(op), operands, {result})[0];
}

// Making values.

Value program_id(int axis, Here /*caller*/) { return grid_query(Code::kProgramId, axis); }
Value num_programs(int axis, Here /*caller*/) { return grid_query(Code::kNumPrograms, axis); }

Value arange(std::int64_t start, std::int64_t end, Here /*caller*/) {
  require(start >= 0 && end > start && end <= (1LL << 31) && is_power_of_two(end - start),
          "arange({}, {}) must lie in [0, 2^31] and have a power of two for its length", start,
          end);
  return emit({.code = Code::kRange, .numbers = {start}}, {},
              Type(kInt32).with_shape({end - start}));
}

Value full(const Shape& shape, const Operand& value, const Type& element) {
  return stretch(coerce(value.is_literal() ? Value(value) : reshape(value, {}), element), shape);
}

Value to_tensor(const Operand& x) { return x.is_literal() ? coerce(x, x.type()) : Value(x); }

// Control flow.

Values branch(const Operand& condition, const std::function<void()>& then,
              const std::function<void()>& otherwise,
              const std::function<std::array<Values, 2>()>& results) {
  Builder& builder = Builder::current();
  const Value chooses = single_bool(condition);
  Op op{.code = Code::kIf};
  for (const auto* side : {&then, &otherwise}) {
    op.blocks.push_back(builder.record({}, [&] { return (*side)(), Values(); }));
  }
  const auto [first, second] = results();
  require_types(types_of(first) == types_of(second), "one branch gives {}, but the other {}", first,
                second);
  op.blocks[0].results = builder.ids(first);
  op.blocks[1].results = builder.ids(second);
  return builder.emit(std::move(op), {chooses}, types_of(first));
}

Values while_loop(const Values& initial, const std::function<Value(const Values&)>& condition,
                  const std::function<Values(const Values&)>& body, Here /*caller*/) {
  Builder& builder = Builder::current();
  const Types types = types_of(initial);
  const Values carried = builder.define(types);
  Op op{.code = Code::kLoop};
  op.blocks.push_back(
      builder.record(carried, [&] { return Values{single_bool(condition(carried))}; }));
  op.blocks.push_back(builder.record({}, [&] {
    Values next = body(carried);
    require_types(next.size() == types.size(), "a loop carries {} values, but its body gives {}",
                  types.size(), next.size());
    for (std::size_t i = 0; i < next.size(); ++i) {
      require_types(next[i].type() == types[i],
                    "a value enters the loop as {}, but becomes {} in it", types[i],
                    next[i].type());
    }
    return next;
  }));
  return builder.emit(std::move(op), initial, types);
}

Values for_range(const Operand& start, const Value& end, const Value& step, const Values& initial,
                 const std::function<Values(const Value&, const Values&)>& body) {
  Scalar type = kBool;
  for (const Value& bound : Values{start, end, step}) {
    require_types(holds_integers(bound) && bound.shape().rank() == 0,
                  "a range is made of single integers, not {}", bound.type());
    type = promote(coerce(0, type), to_tensor(bound))[0].scalar();
  }
  // The trips are counted beforehand, since the index may wrap around after the last one.
  const Scalar counter = bits_of(type) == 64 ? kUInt64 : kUInt32;
  const auto difference = [&](const Value& a, const Value& b) {
    return binary("-", cast(a, counter), cast(b, counter), false);
  };
  const Value first = cast(start, type);
  const Value falls = to_tensor(step) < 0;
  const Value low = where(falls, cast(end, type), first);
  const Value high = where(falls, first, cast(end, type));
  const Value stride = where(falls, difference(0, step), cast(step, counter));
  const Value after_first = floordiv(difference(difference(high, low), 1), stride);
  const Value trips = where((low < high) & (stride != 0), binary("+", after_first, 1, false), 0);

  Values all = initial;
  all.insert(all.end(), {first, trips});
  all = while_loop(
      all, [](const Values& now) { return now.back() != 0; },
      [&](const Values& now) {
        const Value& index = now[initial.size()];
        Values next = body(index, {now.begin(), now.end() - 2});
        next.push_back(binary("+", index, cast(step, type), false));
        next.push_back(difference(now.back(), 1));
        return next;
      });
  all.resize(initial.size());
  return all;
}

}  // namespace expertile::tile
