// The scalar functions behind every elementwise operation: one table for both back ends.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tile/scalar.hpp"

namespace expertile::tile {

/// A tile's elements on the CPU. There may be fewer than the tile has, a power of two: they repeat.
using Elements = std::vector<Bits>;

inline Bits element(const Elements& tile, std::size_t i) { return tile[i & (tile.size() - 1)]; }

inline constexpr std::string_view kLibdevicePrefix = "libdevice.";

struct Function {
  using Erased = void (*)();

  std::string name;
  std::vector<Scalar> parameters;
  Scalar result;
  std::string cuda;  ///< An expression in the parameters a, b, c and d.
  Erased host;
  void (*loop)(Erased host, const std::span<const Bits>* arguments, std::span<Bits> results);
  int rounding;  ///< The mode of <cfenv> in which `host` runs.

  /// `results` is none of the arguments.
  void apply(std::span<const Elements* const> arguments, Elements& results) const;
  /// The same in the caller's memory. Arguments repeat, as `Elements` do.
  void apply(const std::span<const Bits>* arguments, std::span<Bits> results) const;

  /// A static member of a CUDA struct, with this one's types, which returns `expression`.
  std::string cuda_member(std::string_view member, std::string_view expression) const;
};

/// Sorted by name. libdevice's have names that start with kLibdevicePrefix.
const std::vector<Function>& functions();

/// Null if no overload has exactly these parameters.
const Function* find_function(std::string_view name, const std::vector<Scalar>& parameters);

/// Rounds to nearest, once.
Bits float_bits(double value, Scalar type);

}  // namespace expertile::tile
