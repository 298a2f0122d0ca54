// Filling the table of scalar functions. A row's types are those of its host function.
#pragma once

#include <cfenv>
#include <cmath>
#include <limits>
#include <tuple>
#include <utility>

#include "numeric/float8.hpp"
#include "tile/functions.hpp"
#include "tile/text.hpp"

namespace expertile::tile {

template <class T>
consteval Scalar scalar_of() {
  // In the order of the enumeration.
  return []<class... All>(std::tuple<All...>*) {
    int index = 0;
    static_cast<void>(((kIsSame<T, All> || (++index, false)) || ...));
    return static_cast<Scalar>(index);
  }(static_cast<std::tuple<bool, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t,
                           uint64_t, Float8E4M3, Float8E5M2, Float8E4B15, Float8E4B8, Float8E5B16,
                           Float16, BFloat16, float, double>*>(nullptr));
}

template <class T>
T from_bits(Bits bits) {
  T value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
Bits to_bits(T value) {
  Bits bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  return bits;
}

class Table {
 public:
  /// Where the functions of <cfenv> and the suffixes of CUDA name the same rounding.
  static constexpr std::array<std::pair<const char*, int>, 4> kRoundings{
      {{"rn", FE_TONEAREST}, {"rz", FE_TOWARDZERO}, {"rd", FE_DOWNWARD}, {"ru", FE_UPWARD}}};

  template <class Result, class... Parameters>
  void add(std::string_view name, std::string_view cuda, Result (*host)(Parameters...)) {
    static constexpr std::array kTypes{scalar_of<Result>(), scalar_of<Parameters>()...};
    add(name, cuda, kTypes, reinterpret_cast<Function::Erased>(host), &loop<Result, Parameters...>);
  }

  /// Turns the last row into four, one for each rounding, whose suffix fills its name and its CUDA.
  void in_each_rounding() {
    const Function pattern = rows.back();
    rows.pop_back();
    for (const auto& [suffix, rounding] : kRoundings) {
      Function& row = rows.emplace_back(pattern);
      row.name = text(pattern.name, suffix);
      row.cuda = text(pattern.cuda, suffix);
      row.rounding = rounding;
    }
  }

  std::string_view prefix;
  std::vector<Function> rows;

 private:
  [[gnu::noinline]] void add(std::string_view name, std::string_view cuda,
                             std::span<const Scalar> types, Function::Erased host,
                             decltype(Function::loop) loop) {
    rows.push_back({text("{}{}", prefix, name),
                    {types.begin() + 1, types.end()},
                    types[0],
                    std::string(cuda),
                    host,
                    loop,
                    FE_TONEAREST});
  }

  /// One loop serves all rows of a signature. The call through a pointer also keeps the compiler
  /// from moving arithmetic across a change of the rounding mode.
  template <class Result, class... Parameters>
  static void loop(Function::Erased erased, const std::span<const Bits>* arguments,
                   std::span<Bits> results) {
    const auto host = reinterpret_cast<Result (*)(Parameters...)>(erased);
    [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      const std::array data{arguments[kIndex].data()...};
      const std::array last{(arguments[kIndex].size() - 1)...};
      std::size_t i = 0;
      for (Bits& result : results) {
        result = to_bits(host(from_bits<Parameters>(data[kIndex][i & last[kIndex]])...));
        ++i;
      }
    }(std::index_sequence_for<Parameters...>{});
  }
};

/// A whole number as the GPU's conversions give it: they saturate, and NaN depends on the types.
template <class Integer, class Real>
Integer saturate(Real whole) {
  using Limits = std::numeric_limits<Integer>;
  if (std::isnan(whole)) {
    const bool gives_zero = sizeof(Real) == 4 && sizeof(Integer) == 4;
    return gives_zero ? 0 : static_cast<Integer>(Bits{1} << (8 * sizeof(Integer) - 1));
  }
  if (whole <= static_cast<Real>(Limits::min())) return Limits::min();
  return whole >= static_cast<Real>(Limits::max()) ? Limits::max() : static_cast<Integer>(whole);
}

}  // namespace expertile::tile
