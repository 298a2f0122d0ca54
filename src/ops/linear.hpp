// One matrix that every token meets, as the way into a latent space and the way out of it are.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "ops/experts.hpp"

namespace expertile::ops {

struct LinearSpec {
  std::string_view name;  ///< For errors. It is a literal.
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Packing packing = Encoding::kBFloat16;
  /// [columns], or empty. Tokens are then divided by sqrt(their mean square + epsilon), multiplied
  /// by these, and rounded to their type.
  std::vector<float> norm{};
  float epsilon = 0;
  bool batch_invariant = false;
};

/// One batch of at least one token. Arrays are contiguous, and `x` is aligned to 16 bytes.
struct LinearCall {
  std::int64_t tokens = 0;
  DType dtype = DType::kBFloat16;  ///< Of `x` and `y`; `check_token_type` has accepted it.
  const void* x = nullptr;
  void* y = nullptr;
  bool adds = false;  ///< To what `y` holds.
};

class Linear {
 public:
  virtual ~Linear() = default;

  /// Throws a TypeError unless this matrix can take such tokens, which some experts can.
  virtual void check_token_type(DType dtype) const = 0;
  /// Takes from `arena` at least what `run` takes for any call with up to `tokens` tokens.
  virtual void reserve(Arena& arena, std::int64_t tokens) const = 0;
  virtual void run(const LinearCall& call, Arena arena, Stream stream) const = 0;
};

}  // namespace expertile::ops
