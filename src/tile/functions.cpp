// The rows behind operators and casts. Arithmetic exists for 32 and 64 bits alone: the builder
// widens the rest, and casts between narrow types pass through int32 or fp32.
#include "tile/functions.hpp"

#include <algorithm>

#include "numeric/wrapping.hpp"
#include "tile/libdevice.hpp"
#include "tile/table.hpp"

// A row of two operands whose expression serves both back ends.
#define EXPERTILE_BINARY(name, Result, expression) \
  table.add(name, #expression, +[](T a, T b) -> Result { return expression; })

namespace expertile::tile {
namespace {

template <class T>
void add_arithmetic(Table& table) {
  EXPERTILE_BINARY("add", T, wrapping(a) + wrapping(b));
  EXPERTILE_BINARY("sub", T, wrapping(a) - wrapping(b));
  EXPERTILE_BINARY("mul", T, wrapping(a) * wrapping(b));
  EXPERTILE_BINARY("lt", bool, a < b);
  EXPERTILE_BINARY("le", bool, a <= b);
  EXPERTILE_BINARY("eq", bool, a == b);
  EXPERTILE_BINARY("ne", bool, a != b);
}

template <class T>
void add_logic(Table& table) {
  EXPERTILE_BINARY("and", T, (a & b));
  EXPERTILE_BINARY("or", T, (a | b));
  EXPERTILE_BINARY("xor", T, (a ^ b));
}

template <class T>
void add_integer(Table& table) {
  add_arithmetic<T>(table);
  add_logic<T>(table);
  EXPERTILE_BINARY("div", T, quotient(a, b));
  EXPERTILE_BINARY("rem", T, residue(a, b));
  EXPERTILE_BINARY("shl", T, shift_left(a, b));
  EXPERTILE_BINARY("shr", T, shift_right(a, b));
  EXPERTILE_BINARY("min", T, a < b ? a : b);
  EXPERTILE_BINARY("max", T, a < b ? b : a);
}

template <class T>
void add_real(Table& table) {
  constexpr bool kSingle = sizeof(T) == 4;
  add_arithmetic<T>(table);
  table.add("div", kSingle ? "quick_divide(a, b)" : "a / b", +[](T a, T b) { return a / b; });
  table.add("exp", kSingle ? "__expf(a)" : "exp(a)", +[](T a) { return std::exp(a); });
  table.add("rem", "fmod(a, b)", +[](T a, T b) { return std::fmod(a, b); });
  // As on the GPU, a number beats a NaN, and -0 is less than +0.
  table.add(
      "min", "fmin(a, b)",
      +[](T a, T b) { return std::isnan(b) || a < b || (a == b && std::signbit(a)) ? a : b; });
  table.add(
      "max", "fmax(a, b)",
      +[](T a, T b) { return std::isnan(b) || a > b || (a == b && std::signbit(b)) ? a : b; });
}

template <class T>
void add_select(Table& table) {
  table.add("select", "a ? b : c", +[](bool a, T b, T c) { return a ? b : c; });
}

template <class From, class To>
To convert(From a) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    return saturate<To>(std::trunc(a));
  } else {
    return static_cast<To>(a);
  }
}

template <class From, class... To>
void add_casts(Table& table) {
  (table.add(text("to_{}", scalar_of<To>()), "a", &convert<From, To>), ...);
}

/// C++ leaves a cast out of range undefined, and so does CUDA's, but not its intrinsics.
void name_saturating_casts(Table& table) {
  for (Function& row : table.rows) {
    if (!row.name.starts_with("to_") || is_integer(row.parameters[0]) || is_float(row.result)) {
      continue;
    }
    row.cuda = text("__{}2{}{}_rz(a)", traits(row.parameters[0]).cuda_name,
                    is_signed(row.result) ? "" : "u", bits_of(row.result) == 32 ? "int" : "ll");
  }
}

template <class T>
void add_narrow_float(Table& table) {
  constexpr Scalar kType = scalar_of<T>();
  const std::string_view name = traits(kType).cuda_name;
  table.add("to_fp32", "widen(a)", +[](T a) { return to_float(a); });
  table.add(
      text("to_{}", kType), text("narrow_to_nearest<{}>(a)", name),
      +[](float a) { return narrow(a, T{}, false); });
  table.add(
      text("to_{}_rtz", kType), text("narrow(a, {}(), true)", name),
      +[](float a) { return narrow(a, T{}, true); });
}

/// Only atomics add in 16 bits.
template <class T>
void add_half_sum(Table& table) {
  EXPERTILE_BINARY("add", T, from_float<T>(to_float(a) + to_float(b)));
}

/// Rounds toward zero, and sets the last bit if that lost anything. Narrowing the result further
/// then gives what narrowing the double itself would.
float round_to_odd(double a) {
  auto narrowed = static_cast<float>(a);
  if (narrowed == a || std::isnan(a)) return narrowed;
  if (std::abs(narrowed) > std::abs(a)) narrowed = std::nextafter(narrowed, 0.0F);
  return bit_cast<float>(bit_cast<uint32_t>(narrowed) | 1);
}

std::vector<Function> make_functions() {
  Table table;
  add_logic<bool>(table);
  add_integer<int32_t>(table);
  add_integer<int64_t>(table);
  add_integer<uint32_t>(table);
  add_integer<uint64_t>(table);
  add_real<float>(table);
  add_real<double>(table);
  add_half_sum<Float16>(table);
  add_half_sum<BFloat16>(table);
  table.add("offset", "a + b", +[](uint64_t a, int64_t b) { return a + wrapping(b); });
  add_select<bool>(table);
  add_select<int8_t>(table);
  add_select<int16_t>(table);
  add_select<int32_t>(table);
  add_select<int64_t>(table);
  add_select<uint64_t>(table);
  add_select<float>(table);
  add_select<double>(table);

  add_casts<bool, int32_t>(table);
  add_casts<int8_t, int32_t>(table);
  add_casts<int16_t, int32_t>(table);
  add_casts<uint8_t, int32_t>(table);
  add_casts<uint16_t, int32_t>(table);
  add_casts<int32_t, int8_t, int16_t, int64_t, float, double>(table);
  add_casts<uint32_t, int64_t, float, double>(table);
  add_casts<int64_t, int32_t, float, double>(table);
  add_casts<uint64_t, float, double>(table);
  add_casts<float, int32_t, uint32_t, int64_t, uint64_t, double>(table);
  add_casts<double, int32_t, uint32_t, int64_t, uint64_t, float>(table);
  name_saturating_casts(table);
  add_narrow_float<Float8E4M3>(table);
  add_narrow_float<Float8E5M2>(table);
  add_narrow_float<Float8E4B15>(table);
  add_narrow_float<Float8E4B8>(table);
  add_narrow_float<Float8E5B16>(table);
  add_narrow_float<Float16>(table);
  add_narrow_float<BFloat16>(table);
  table.add("round_to_odd", "round_to_odd(a)", &round_to_odd);

  libdevice_rows::add_all(table);
  std::ranges::sort(table.rows, {},
                    [](const Function& row) { return std::tie(row.name, row.parameters); });
  return std::move(table.rows);
}

}  // namespace

void Function::apply(std::span<const Elements* const> arguments, Elements& results) const {
  std::size_t size = 1;
  std::array<std::span<const Bits>, 4> views;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    views[i] = *arguments[i];
    size = std::max(size, views[i].size());
  }
  results.resize(size);
  apply(views.data(), results);
}

void Function::apply(const std::span<const Bits>* arguments, std::span<Bits> results) const {
  if (rounding != FE_TONEAREST) std::fesetround(rounding);
  loop(host, arguments, results);
  if (rounding != FE_TONEAREST) std::fesetround(FE_TONEAREST);
}

std::string Function::cuda_member(std::string_view member, std::string_view expression) const {
  std::vector<std::string> declared;
  for (const Scalar parameter : parameters) {
    declared.push_back(
        text("{} {}", traits(parameter).cuda_name, std::string(1, 'a' + declared.size())));
  }
  return text("  static __device__ __forceinline__ {} {}({}) { return {}; }\n",
              traits(result).cuda_name, member, declared, expression);
}

const std::vector<Function>& functions() {
  static const std::vector<Function> all = make_functions();
  return all;
}

const Function* find_function(std::string_view name, const std::vector<Scalar>& parameters) {
  for (const Function& row : std::ranges::equal_range(functions(), name, {}, &Function::name)) {
    if (row.parameters == parameters) return &row;
  }
  return nullptr;
}

Bits float_bits(double value, Scalar type) {
  if (type == kFloat64) return to_bits(value);
  if (type == kFloat32) return to_bits(static_cast<float>(value));
  const Elements odd{to_bits(round_to_odd(value))};
  Elements narrowed;
  find_function(text("to_{}", type), {kFloat32})->apply(std::array{&odd}, narrowed);
  return narrowed[0];
}

}  // namespace expertile::tile
