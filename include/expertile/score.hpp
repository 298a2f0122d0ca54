#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "expertile/export.hpp"
#include "expertile/tile/value.hpp"

namespace expertile {

namespace tile {
struct Formula;
}

/// What a router makes of one token's logits. Every one is a function of the tile language, in
/// float32, which is compiled into the router.
class EXPERTILE_API Score {
 public:
  enum Kind : std::uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus, kCustom };

  /// `logits` has one axis, padded to a power of two; reductions leave the padding out. `experts`
  /// is their true number, an int32. The result is a tile like `logits`.
  using Body = std::function<tile::Value(const tile::Value& logits, const tile::Value& experts)>;

  /// One of the first three kinds.
  constexpr explicit(false) Score(Kind kind = kSoftmax) : kind_(kind) {}
  /// Traces `body` at once, for each length. Throws, with the line, if it does more than compute
  /// elementwise and reduce whole rows.
  Score(std::string_view name, const Body& body);

  constexpr Kind kind() const { return kind_; }
  std::string_view name() const;
  /// For the back ends. Throws unless the function can serve this many experts.
  const tile::Formula& formula(int experts) const;

  bool operator==(const Score&) const = default;

 private:
  struct Traces;

  Kind kind_;
  const Traces* custom_ = nullptr;
};

/// From "softmax", "sigmoid" or "sqrt_softplus".
EXPERTILE_API Score parse_score(std::string_view text);

}  // namespace expertile
