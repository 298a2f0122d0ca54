// A traced kernel. Every cast and broadcast is explicit, so the back ends hold no typing rule.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tile/bit_map.hpp"
#include "tile/scalar.hpp"

namespace expertile::tile {

struct Function;
struct Op;

/// A value: an index into `Program::types`. Each is defined once.
using Id = int;
using Ids = std::vector<Id>;

/// In each comment: name, (operands), [numbers], {blocks}. Collectives work along the middle axis
/// of three.
enum class Code : std::uint8_t {
  kConstant,     ///< [bits], a scalar
  kRange,        ///< [start]
  kProgramId,    ///< [axis]
  kNumPrograms,  ///< [axis]
  kMap,          ///< function (arguments of one shape)
  kBitcast,      ///< (x)
  kView,         ///< (x) [a BitMap's flip, then its `from`]
  kHint,         ///< multiple_of, max_contiguous or max_constancy (x) [one for each axis]
  kLoad,         ///< policy (pointer, mask, other)
  kStore,        ///< policy (pointer, mask, value)
  kAtomic,       ///< operation (pointer, mask, value, expected for cas) [acquire, release, system]
  kDot,          ///< ieee or tf32 (a [B, M, K], b [B, K, N], accumulator [B, M, N])
  kReduce,       ///< (inputs) {combiner}; the middle axis becomes 1
  kScan,         ///< (inputs) {combiner}
  kGather,       ///< (source, index)
  kHistogram,    ///< (values, mask)
  kIf,           ///< (condition) {then} {else}
  kLoop,         ///< (initial) {condition, whose arguments are the carried values} {body}
  kPrint,        ///< prefix (nothing, or 64-bit values) [digits if hexadecimal, else 0]
  kAssert,       ///< message (condition)
  kBarrier,
};

struct Block {
  Ids arguments;
  std::vector<Op> ops;
  Ids results;
};

struct Op {
  Code code;
  std::string name{};
  Ids operands{};
  std::vector<std::int64_t> numbers{};
  std::vector<Block> blocks{};
  Ids results{};
  std::string line{};                  ///< Where the user wrote it.
  const Function* function = nullptr;  ///< Of a map, and of an atomic that computes.

  BitMap view() const {
    return {.from = {numbers.begin() + 1, numbers.end()},
            .flip = static_cast<std::uint32_t>(numbers[0])};
  }
};

/// The arguments of the body are the kernel's parameters. A body with results is a function, to
/// become a `Formula`.
struct Program {
  std::string name;
  std::vector<Type> types;
  Block body;
};

inline constexpr int kMaxNesting = 200;
inline constexpr int kMaxParameters = 500;
inline constexpr int kMaxValues = 1 << 18;

/// Throws a ValueError unless both back ends can run the program safely. Sets each `Op::function`.
void verify(Program& program);

std::string_view name_of(Code code);
/// How `printf` shows an element of what a print was given.
std::string print_format(const Op& print, const Type& operand);

std::string to_text(const Program& program);
/// Verifies too.
Program from_text(std::string_view source);

}  // namespace expertile::tile
