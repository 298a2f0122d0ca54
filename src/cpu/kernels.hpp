// The vector code, compiled for each instruction set. Each kernel works on one thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "cpu/layout.hpp"
#include "expertile/tensor.hpp"

namespace expertile::tile {
struct Function;
}

namespace expertile::cpu {

/// The most tokens that meet a panel at once.
inline constexpr int kMaxGroupRows = 96;

/// What a panel makes of each token: the float32 sums of its two strips, side by side.
struct alignas(64) Sums {
  float values[kMaxGroupRows * kPanelStrips * kMaxLanes];
};

/// What is left to apply to a panel's sums.
struct Finish {
  float scale;
  const float* biases;   ///< One for each lane, or null.
  const float* weights;  ///< One for each row, or null.
};

/// Elementwise, over `count` words, a multiple of kMaxLanes, of arrays that are aligned to as many.
using VectorFunction = void (*)(const float* const* arguments, float* results, int count);

class Kernels {
 public:
  virtual std::string_view name() const = 0;
  virtual int lanes() const = 0;

  /// The type in which `multiply` takes such tokens for such weights: bfloat16 where the processor
  /// has fast products for it, or else float32. Some are fast only with `many_rows` to a panel.
  virtual DType operand_type(ops::Encoding encoding, DType tokens, bool many_rows) const = 0;

  /// Rounds to nearest. All types are float16, bfloat16 or float32.
  virtual void convert(void* to, DType to_type, const void* from, DType from_type,
                       std::int64_t count) const = 0;

  /// Multiplies a panel by each of `rows`, whose length is `blocks` blocks. The order of each sum
  /// is the same for any number of rows.
  virtual void multiply(ops::Packing packing, const std::byte* panel, std::int64_t blocks,
                        DType operand, std::span<const void* const> rows, Sums& sums) const = 0;

  /// Writes `blocks` blocks of a panel as those of a float32 panel.
  virtual void widen(ops::Packing packing, const std::byte* panel, std::int64_t blocks,
                     float* to) const = 0;

  /// Null unless this row of the tile language's table has a vector form.
  virtual VectorFunction find(const tile::Function& function) const = 0;

  /// Writes `weights[i] * (scale * sums) + biases` for one strip of `count` rows, one after
  /// another. `strip` is where the first starts.
  virtual void finish(const float* strip, int count, const Finish& how, float* to) const = 0;

  /// Writes `count` vectors as `operand`, `stride` bytes apart, with zeros from lane `width` on.
  virtual void scatter(const float* from, int count, int width, std::byte* to, std::int64_t stride,
                       DType operand) const = 0;

  /// Adds `weights[i] * (scale * row i of sums + biases)` to row `tokens[i]` of `totals`, which is
  /// as wide. `how` has the biases of both strips.
  virtual void accumulate(const Sums& sums, const Finish& how, std::span<const std::int32_t> tokens,
                          float* totals) const = 0;

 protected:
  ~Kernels() = default;
};

/// The best that this processor can run. Weights packed for them work with no others.
const Kernels& best_kernels();

}  // namespace expertile::cpu
