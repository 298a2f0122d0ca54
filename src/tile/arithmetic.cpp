// The rules of elementwise operations: promotion, casts, operators and mathematics.
#include <algorithm>
#include <bit>

#include "expertile/tile/operators.hpp"
#include "tile/builder.hpp"
#include "tile/functions.hpp"

namespace expertile::tile {
namespace {

using Symbols = std::initializer_list<std::string_view>;

bool is_among(std::string_view name, Symbols names) {
  return std::ranges::find(names, name) != names.end();
}

int kind_of(Scalar scalar) { return scalar == kBool ? 0 : (is_integer(scalar) ? 1 : 2); }

Scalar common_type(const Value& a, const Value& b, bool divides) {
  const Scalar x = a.scalar();
  const Scalar y = b.scalar();
  const auto either_is = [&](Scalar type) { return x == type || y == type; };
  const auto unless_divided = [&](Scalar type) {
    return divides && (type == kFloat16 || type == kBFloat16) ? kFloat32 : type;
  };
  if (a.is_literal() != b.is_literal()) {
    const auto [weak, strong] = a.is_literal() ? std::pair(x, y) : std::pair(y, x);
    if (kind_of(weak) <= kind_of(strong)) return unless_divided(strong);
  }
  for (const Scalar type : {kFloat64, kFloat32, kFloat16}) {
    if (either_is(type)) return unless_divided(type);
  }
  if (either_is(kBFloat16)) return x == y ? unless_divided(x) : kFloat32;
  if (is_float8(x) && is_float8(y)) return x == y ? x : kFloat16;
  require_types(is_integer(x) && is_integer(y), "{} and {} have no common type", x, y);
  require_types(!divides || is_signed(x) == is_signed(y),
                "only one of {} and {} has a sign, so cast one before dividing", x, y);
  if (bits_of(x) != bits_of(y)) return bits_of(x) > bits_of(y) ? x : y;
  return is_signed(x) ? y : x;
}

/// The type in which the table has arithmetic for `type`.
Scalar widened(Scalar type) {
  if (bits_of(type) >= 32) return type;
  return is_float(type) ? kFloat32 : kInt32;
}

Value reinterpret(const Value& x, const Type& element) {
  if (x.type().element() == element) return to_tensor(x);
  return emit({.code = Code::kBitcast}, {x}, element.with_shape(x.shape()));
}

Value convert(const Value& x, Scalar to, bool toward_zero = false) {
  const Scalar from = x.scalar();
  const auto direct = [](const Value& value, Scalar type) {
    return map(text("to_{}", type), {value});
  };
  if (from == to) return x;
  if (is_integer(from) && is_integer(to) && bits_of(from) == bits_of(to)) return reinterpret(x, to);
  if (from != widened(from)) return convert(direct(x, widened(from)), to, toward_zero);
  if (to == kBool) return map("ne", {x, full(x.shape(), 0, from)});
  if (is_float(to) && to != widened(to)) {
    const Value single = from == kFloat64 ? map("round_to_odd", {x}) : convert(x, kFloat32);
    return map(text(toward_zero ? "to_{}_rtz" : "to_{}", to), {single});
  }
  if (toward_zero) return libdevice("double2float_rz", {x});
  if (is_float(from) || is_float(to)) return convert(direct(x, widened(to)), to);
  if (bits_of(to) == 64) return reinterpret(direct(x, kInt64), to);
  if (bits_of(from) == 64) return convert(direct(reinterpret(x, kInt64), kInt32), to);
  return reinterpret(direct(reinterpret(x, kInt32), integer_type(bits_of(to), true)), to);
}

/// Applies a function to values of one type, in 32 bits if that type is narrower.
Value compute(std::string_view function, Values arguments) {
  const Scalar type = arguments[0].scalar();
  if (type == kBool && is_among(function, {"and", "or", "xor"})) return map(function, arguments);
  for (Value& argument : arguments) argument = convert(argument, widened(type));
  const Value result = map(function, arguments);
  if (result.scalar() == kBool) return result;
  return convert(type == kBool ? result & 1 : result, type);
}

Value offset_pointer(const Value& pointer, const Value& count, int direction) {
  require_types(holds_integers(count), "a pointer moves by integers, not by {}", count.type());
  const Value bytes = coerce(count, kInt64) * (direction * bytes_of(pointer.scalar()));
  const Values both = broadcast({pointer, bytes});
  return emit({.code = Code::kMap, .name = "offset"}, both, both[0].type());
}

Value add_or_multiply(std::string_view symbol, const Value& a, const Value& b,
                      bool check_overflow) {
  Builder& builder = Builder::current();
  if (symbol == "+" && a.type() == b.type()) {
    if (const auto sum = builder.offered_sum(b)) return sum(a);
    if (const auto sum = builder.offered_sum(a)) return sum(b);
  }
  const std::string_view function = symbol == "+" ? "add" : (symbol == "-" ? "sub" : "mul");
  const Values both = promote(a, b);
  const Value result = compute(function, both);
  const Scalar type = result.scalar();
  if (check_overflow && builder.debug() && is_integer(type) && bits_of(type) < 64) {
    const Value exact = map(function, {convert(both[0], kInt64), convert(both[1], kInt64)});
    device_assert(exact == convert(result, kInt64), text("{} overflows in {}", type, symbol));
  }
  return result;
}

Value divide(std::string_view symbol, const Value& a, const Value& b) {
  const Values both = promote(a, b, true);
  const bool whole = holds_integers(both[0]);
  require_types(whole || symbol != "//", "// takes integers, not {} and {}", a.type(), b.type());
  if (whole && symbol == "/") return cast(both[0], kFloat32) / cast(both[1], kFloat32);
  return compute(symbol == "%" ? "rem" : "div", both);
}

Value on_bits(std::string_view symbol, const Value& a, const Value& b) {
  require_types(holds_integers(a) && holds_integers(b), "{} takes integers, not {} and {}", symbol,
                a.type(), b.type());
  const Values both = promote(a, b);
  if (symbol == "<<") return compute("shl", both);
  if (symbol != ">>") return compute(symbol == "&" ? "and" : (symbol == "|" ? "or" : "xor"), both);
  const Scalar type = both[0].scalar();
  if (type == kBool) return compute("shr", both);
  // The sign of the first operand that is no literal decides, whatever the promoted type.
  const Scalar shifted = integer_type(bits_of(type), is_signed((a.is_literal() ? b : a).scalar()));
  return convert(compute("shr", {convert(both[0], shifted), convert(both[1], shifted)}), type);
}

Value compare(std::string_view symbol, const Value& a, const Value& b) {
  Values both = promote(to_tensor(a), to_tensor(b));
  if (symbol == "==" || symbol == "!=") return compute(symbol == "==" ? "eq" : "ne", both);
  if (symbol[0] == '>') std::swap(both[0], both[1]);
  return compute(symbol.size() == 1 ? "lt" : "le", both);
}

Value only_bool(std::string_view symbol, const Value& x) {
  require_types(x.type().element() == kBool, "`{}` takes int1, not {}", symbol, x.type());
  return to_tensor(x);
}

Value extreme(std::string_view function, const Value& a, const Value& b, bool propagate_nan) {
  const Values both = promote(without_bfloat16(a), without_bfloat16(b));
  const Value result = compute(function, both);
  if (!propagate_nan || holds_integers(result)) return result;
  // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself.
  return where(both[0] != both[0], both[0], where(both[1] != both[1], both[1], result));
}

Value absolute(const Value& x) {
  require_types(!x.type().is_pointer(), "abs takes numbers, not {}", x.type());
  const Scalar type = x.scalar();
  return is_float(type) || is_signed(type) ? compute("libdevice.abs", {x}) : x;
}

/// A row of libdevice, in the type that all its arguments are promoted to.
Value promoted_call(std::string_view function, const Values& arguments, std::string_view name) {
  Value widest = arguments[0];
  for (const Value& argument : arguments) widest = promote(widest, argument)[0];
  require_types(holds_floats(widest), "{} takes floats, not {}", name, arguments);
  Values promoted;
  for (const Value& argument : arguments) promoted.push_back(promote(widest, argument)[1]);
  return compute(function, promoted);
}

}  // namespace

Value map(std::string_view function, const Values& arguments) {
  std::vector<Scalar> parameters;
  for (const Value& argument : arguments) parameters.push_back(storage_of(argument.type()));
  const Function* const row = find_function(function, parameters);
  require_types(row != nullptr, "{} has no overload for ({})", function, arguments);
  return emit({.code = Code::kMap, .name = std::string(function)}, arguments,
              Type(row->result).with_shape(arguments[0].shape()));
}

Value coerce(const Value& x, const Type& element) {
  if (!x.is_literal()) return cast(x, element);
  const Scalar type = storage_of(element);
  const Bits bits = Builder::literal_bits(x);
  const double real =
      holds_floats(x) ? std::bit_cast<double>(bits) : to_double(bits, Builder::is_negative(x));
  Builder& builder = Builder::current();
  if (is_float(type)) return builder.constant(float_bits(real, type), type);
  require_types(holds_integers(x) || real == 0, "a float literal cannot become {}", element);
  return builder.constant(real == 0 ? 0 : (type == kBool ? 1 : bits & all_ones(type)),
                          element.element());
}

Values promote(const Value& a, const Value& b, bool divides) {
  require_types(!a.type().is_pointer() && !b.type().is_pointer(),
                "this operation takes numbers, not {} and {}", a.type(), b.type());
  const Scalar type = common_type(a, b, divides);
  for (const Value* operand : {&a, &b}) {
    if (!operand->is_literal()) continue;
    const Bits bits = Builder::literal_bits(*operand);
    require_types(!is_float8(type) || bits == 0, "{} takes no literal but zero, so cast it first",
                  type);
    if (is_float(type)) continue;
    const bool negative = Builder::is_negative(*operand);
    require(fits(bits, negative, type), "the literal {}{} is out of range for {}",
            negative ? "-" : "", std::to_string(negative ? 0 - bits : bits), type);
  }
  return broadcast({coerce(a, type), coerce(b, type)});
}

Value without_bfloat16(const Value& x) {
  return x.type().element() == kBFloat16 ? convert(x, kFloat32) : to_tensor(x);
}

Value cast(const Operand& x, const Type& element, std::string_view rounding) {
  const Value value = to_tensor(x);
  const Scalar from = x.scalar();
  const Scalar to = element.scalar;
  if (x.type().element() == element.element()) return value;
  require_one_of("the rounding", rounding, {"", "rtne", "rtz"});
  const bool narrows =
      holds_floats(x) && !element.is_pointer() && is_float(to) && bits_of(to) < bits_of(from);
  require(rounding.empty() || narrows, "a rounding is for narrowing floats, not for {} to {}",
          x.type(), element);
  const auto allow = [&](bool rule) {
    require_types(rule, "{} cannot be cast to {}", x.type(), element);
  };
  if (element.is_pointer()) {
    allow(!holds_floats(x));
    if (x.type().is_pointer()) return reinterpret(x, element.element());
    return reinterpret(
        convert(cast(x, from == kBool ? from : integer_type(bits_of(from), false)), kUInt64),
        element.element());
  }
  if (x.type().is_pointer()) {
    allow(to == kBool || to == kInt64 || to == kUInt64);
    return convert(reinterpret(x, kUInt64), to);
  }
  allow(is_float(from) == is_float(to) || !(is_float8(from) || is_float8(to)));
  return convert(value, to, rounding == "rtz");
}

Value bitcast(const Operand& x, const Type& element) {
  if (x.type().is_pointer() || element.is_pointer()) return cast(x, element);
  require_types(bits_of(x.scalar()) == bits_of(element.scalar),
                "a bitcast keeps the width, unlike {} to {}", x.type(), element);
  return reinterpret(x, element.element());
}

Value binary(std::string_view symbol, const Operand& a, const Value& b, bool check_overflow) {
  if (a.type().is_pointer() && is_among(symbol, {"+", "-"})) {
    return offset_pointer(a, b, symbol == "+" ? 1 : -1);
  }
  if (b.type().is_pointer() && symbol == "+") return offset_pointer(b, a, 1);
  if (is_among(symbol, {"+", "-", "*"})) return add_or_multiply(symbol, a, b, check_overflow);
  if (is_among(symbol, {"/", "//", "%"})) return divide(symbol, a, b);
  if (is_among(symbol, {"&", "|", "^", "<<", ">>"})) return on_bits(symbol, a, b);
  if (is_among(symbol, {"<", "<=", ">", ">=", "==", "!="})) return compare(symbol, a, b);
  require(symbol == "and" || symbol == "or", "\"{}\" is not an operator", symbol);
  return on_bits(symbol == "and" ? "&" : "|", only_bool(symbol, a), only_bool(symbol, b));
}

Value unary(std::string_view symbol, const Operand& x) {
  require_one_of("the operator", symbol, {"+", "-", "~", "not"});
  if (symbol == "+") return to_tensor(x);
  if (symbol == "not") return only_bool(symbol, x) ^ true;
  require_types(symbol == "-" ? !x.type().is_pointer() : holds_integers(x),
                "{} does not apply to {}", symbol, x.type());
  if (symbol == "-") return coerce(0, x.scalar()) - to_tensor(x);
  return to_tensor(x) ^ coerce(-1, x.scalar());
}

Value cdiv(const Operand& a, const Value& b) {
  if (!b.is_literal() || holds_floats(b)) return floordiv(a + (b - 1), b);
  const Bits less = Builder::literal_bits(b) - 1;
  return floordiv(
      a + (b.scalar() == kUInt64 ? Value(less) : Value(static_cast<std::int64_t>(less))), b);
}

Value minimum(const Operand& a, const Value& b, bool propagate_nan) {
  return extreme("min", a, b, propagate_nan);
}

Value maximum(const Operand& a, const Value& b, bool propagate_nan) {
  return extreme("max", a, b, propagate_nan);
}

Value clamp(const Operand& x, const Value& low, const Value& high, bool propagate_nan) {
  const Values bounds = promote(without_bfloat16(low), without_bfloat16(high));
  const Value result = minimum(maximum(x, bounds[0], propagate_nan), bounds[1], propagate_nan);
  require_types(holds_floats(result), "clamp takes floats, not {}", Values{x, low, high});
  return result;
}

Value where(const Operand& condition, const Value& a, const Value& b) {
  const bool of_pointers = a.type().is_pointer() && a.type().element() == b.type().element();
  const Values sides = of_pointers ? Values{a, b} : promote(a, b);
  const Type element = sides[0].type().element();
  const Values all = broadcast({cast(condition, kBool), sides[0], sides[1]});
  if (of_pointers) return emit({.code = Code::kMap, .name = "select"}, all, all[1].type());
  // Selecting moves bits, so the table needs one row for each narrow width.
  const Scalar type = element.scalar;
  const bool is_native = type == kBool || type >= kFloat32;
  const Scalar moved = is_native ? type : integer_type(bits_of(type), true);
  return reinterpret(
      map("select", {all[0], reinterpret(all[1], moved), reinterpret(all[2], moved)}), type);
}

Value math(std::string_view name, const Values& arguments, Here /*caller*/) {
  require_one_of("the function", name,
                 {"abs", "ceil", "cos", "div_rn", "erf", "exp", "exp2", "fdiv", "floor", "fma",
                  "log", "log2", "rsqrt", "sigmoid", "sin", "sqrt", "sqrt_rn", "umulhi"});
  const std::size_t count =
      name == "fma" ? 3 : (is_among(name, {"div_rn", "fdiv", "umulhi"}) ? 2 : 1);
  require_types(arguments.size() == count, "{} takes {} arguments, not {}", name, count,
                arguments.size());
  Values in;
  for (const Value& argument : arguments) in.push_back(to_tensor(argument));
  const auto require_each = [&](std::string_view expected, const auto& rule) {
    for (const Value& x : in) {
      require_types(!x.type().is_pointer() && rule(x.scalar()), "{} takes {}, not {}", name,
                    expected, x.type());
    }
  };
  if (name == "abs") return absolute(in[0]);
  if (name == "fma") return promoted_call("libdevice.fma", in, name);
  if (name == "fdiv") {
    require_each("floats", is_float);
    return promoted_call("div", in, name);
  }
  if (name == "umulhi") {
    require_each("integers of 32 or 64 bits",
                 [](Scalar x) { return is_integer(x) && bits_of(x) >= 32; });
    const Values both = promote(in[0], in[1]);
    const Scalar type = integer_type(bits_of(both[0].scalar()), false);
    return convert(libdevice("mulhi", {convert(both[0], type), convert(both[1], type)}),
                   both[0].scalar());
  }
  if (name.ends_with("_rn")) {
    require_each("fp32", [](Scalar x) { return x == kFloat32; });
  } else {
    require_each("fp32 or fp64", [](Scalar x) { return x >= kFloat32; });
  }
  // Unlike 0 - x, this negation costs a GPU nothing.
  if (name == "sigmoid") return 1 / (1 + map("exp", {in[0] * -1}));
  return name == "exp" ? map(name, in) : libdevice(name, in);
}

Value libdevice(std::string_view name, const Values& arguments, Here /*caller*/) {
  for (const Value& argument : arguments) {
    require_types(!argument.type().is_pointer(), "libdevice.{} takes no pointer", name);
  }
  return map(text("{}{}", kLibdevicePrefix, name), broadcast(arguments));
}

std::vector<Overload> libdevice_overloads() {
  std::vector<Overload> overloads;
  for (const Function& row : functions()) {
    if (!row.name.starts_with(kLibdevicePrefix)) continue;
    overloads.push_back({row.name.substr(kLibdevicePrefix.size()),
                         {row.parameters.begin(), row.parameters.end()},
                         row.result});
  }
  return overloads;
}

}  // namespace expertile::tile
