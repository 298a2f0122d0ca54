// The part of the language that a layer compiles into its own kernels: straight-line arithmetic on
// single values and on rows of any length, and reductions of whole rows. It has no shapes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tile/ir.hpp"

namespace expertile::tile {

struct Formula {
  struct Step;

  struct Block {
    Ids arguments;
    std::vector<Step> steps;
    Ids results;
  };

  struct Step {
    enum class Kind : std::uint8_t {
      kConstant,  ///< Only ever in the body.
      kIndex,     ///< `bits`, plus the element's place in the row.
      kLength,    ///< Of the row.
      kCall,
      kBitcast,
      kReduce,
    };

    Kind kind;
    Ids operands{};
    Ids results{};
    Bits bits = 0;
    const Function* function = nullptr;
    Block combiner{};
  };

  std::vector<Scalar> types;
  Block body;
  /// The members of a CUDA struct, with the function as `of`. They also tell formulas apart.
  std::string cuda;

  /// A definition in `expertile::device`, with its includes. `members` come on top of its own.
  std::string cuda_struct(std::string_view name, std::string_view members = "") const;
};

// Both throw a ValueError that names the line and the cause, unless the program is such a formula.
// Equal formulas are one object, which like a loaded kernel lives until the process ends.

/// For a program from single values to one. In CUDA, it is `of(arguments...)`, and `kInputs` counts
/// those. There, `exp` and `/` of fp32 take subnormal numbers for zero, which saves instructions.
const Formula& elementwise_formula(const Program& program);

/// For a program from a row, which is longer than one, and its true length, to a row. In CUDA, it
/// is `of<Row>(in, out)`, on a lane's items of a `TeamRow`.
const Formula& row_formula(const Program& program);

/// Writes `Formula::cuda`.
std::string emit_formula(const Formula& formula, bool on_rows);

}  // namespace expertile::tile
