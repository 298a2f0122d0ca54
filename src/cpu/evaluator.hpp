// Runs an activation or a score: one step after another, each over many elements.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <vector>

#include "cpu/kernels.hpp"
#include "tile/formula.hpp"

namespace expertile::cpu {

class Evaluator {
 public:
  /// Made on first use, and then kept, as its formula is.
  static const Evaluator& of(const tile::Formula& formula, const Kernels& kernels);

  Evaluator(const tile::Formula& formula, const Kernels& kernels);

  /// Each array has `count` elements, at most 1024, which are one row to a reduction. `result` may
  /// be an input. Without reductions, an element's result depends on nothing but its own inputs.
  void operator()(std::initializer_list<const float*> inputs, float* result, int count) const;

 private:
  using Step = tile::Formula::Step;
  class Frame;

  static constexpr int kMaxCount = 1024;

  /// A constant, in every element.
  struct alignas(Sums) Repeated {
    std::byte bytes[kMaxCount * sizeof(tile::Bits)];
  };

  int width(tile::Id id) const { return tile::bits_of(formula_.types[id]) == 64 ? 8 : 4; }
  void repeat_constants();
  void place(const Kernels& kernels);

  const tile::Formula& formula_;
  std::vector<std::unique_ptr<Repeated>> constants_;  ///< By value. Most are null.
  /// Any other value lives in a slot on the stack, which others reuse after its last use.
  std::vector<int> slots_;
  int slot_count_ = 0;
  int slot_width_ = 4;                      ///< The bytes that a slot has for each element.
  std::vector<VectorFunction> vectorised_;  ///< By the value that a call gives. Some are null.
};

}  // namespace expertile::cpu
