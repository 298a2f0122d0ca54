#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "expertile/export.hpp"
#include "expertile/tile/value.hpp"

namespace expertile {

namespace tile {
struct Formula;
}

/// (u + beta) * g * sigmoid(alpha * g), where g is the gate, at most `limit`, and u is up, within
/// `limit` of zero. gpt-oss has {7, 1.702, 1}, and DeepSeek-V4 {10}.
struct ClampedSwiglu {
  float limit = 0;
  float alpha = 1;
  float beta = 0;
};

/// cap(g, gate_limit) * sigmoid(g) * cap(u, up_limit), where cap(x, c) is c * tanh(x / c). Kimi K3
/// has {4, 25}.
struct Situ {
  float gate_limit = 0;
  float up_limit = 0;
};

/// What an expert makes of each channel's gate and up, or of its up alone. Every one is an
/// elementwise function of the tile language, in float32, which is compiled into the experts.
class EXPERTILE_API Activation {
 public:
  enum Kind : std::uint8_t {
    kSwiglu,     ///< silu(gate) * up
    kGeglu,      ///< gelu(gate) * up
    kGegluTanh,  ///< The same, with the tanh form of gelu.
    kRelu2,      ///< relu(up) squared, with no gate.
    kClampedSwiglu,
    kSitu,
    kCustom,
  };

  using Gated = std::function<tile::Value(const tile::Value& gate, const tile::Value& up)>;
  using Ungated = std::function<tile::Value(const tile::Value& up)>;

  /// One of the first four kinds.
  explicit(false) Activation(Kind kind = kSwiglu);
  explicit(false) Activation(const ClampedSwiglu& clamp);
  explicit(false) Activation(const Situ& situ);
  /// These trace `body` at once. They throw, with the line, if it does more than compute one float
  /// from its arguments.
  Activation(std::string_view name, const Gated& body);
  Activation(std::string_view name, const Ungated& body);

  Kind kind() const { return kind_; }
  std::string_view name() const { return name_; }
  bool is_gated() const;
  /// Only of kClampedSwiglu.
  const ClampedSwiglu& clamp() const { return clamp_; }
  /// Only of kSitu.
  const Situ& situ() const { return situ_; }
  /// For the back ends.
  const tile::Formula& formula() const { return *formula_; }

  /// Whether the two trace alike.
  bool operator==(const Activation& other) const { return formula_ == other.formula_; }

 private:
  Kind kind_;
  ClampedSwiglu clamp_;
  Situ situ_;
  std::string name_;
  const tile::Formula* formula_;
};

/// From "swiglu", "geglu", "geglu_tanh" or "relu2".
EXPERTILE_API Activation parse_activation(std::string_view text);

}  // namespace expertile
