// Activations and scores: the built-in ones, and the tracing that they share with users' own.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <exception>
#include <mutex>
#include <numbers>
#include <set>

#include "expertile/activation.hpp"
#include "expertile/routing.hpp"
#include "expertile/tile/operators.hpp"
#include "tile/builder.hpp"
#include "tile/formula.hpp"

namespace expertile::tile {
namespace {

Value sigmoid(const Value& x) { return math("sigmoid", {x}); }

Value swiglu(const Value& gate, const Value& up) { return gate * sigmoid(gate) * up; }

Value geglu(const Value& gate, const Value& up) {
  return gate * (0.5 + 0.5 * math("erf", {gate * (1 / std::numbers::sqrt2)})) * up;
}

/// (1 + tanh(z)) / 2 is sigmoid(2 z).
Value geglu_tanh(const Value& gate, const Value& up) {
  constexpr double kSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return gate * sigmoid(gate * (kSlope + kSlope * 0.044715 * (gate * gate))) * up;
}

// These comparisons keep a NaN.
Value at_most(const Value& x, double limit) { return where(x > limit, limit, x); }
Value at_least(const Value& x, double limit) { return where(x < limit, limit, x); }

Value relu2(const Value& up) {
  const Value positive = at_least(up, 0);
  return positive * positive;
}

Value clamped_swiglu(const ClampedSwiglu& clamp, const Value& gate, const Value& up) {
  // As values, since a literal that is subnormal in fp32 would be fp64.
  const Value alpha = coerce(double{clamp.alpha}, kFloat32);
  const Value beta = coerce(double{clamp.beta}, kFloat32);
  const Value g = at_most(gate, clamp.limit);
  return g * sigmoid(alpha * g) * (at_least(at_most(up, clamp.limit), -clamp.limit) + beta);
}

Value situ(const Situ& limits, const Value& gate, const Value& up) {
  const auto capped = [](const Value& x, double limit) {
    return coerce(limit, kFloat32) * libdevice("tanh", {x * coerce(1 / limit, kFloat32)});
  };
  return capped(gate, limits.gate_limit) * sigmoid(gate) * capped(up, limits.up_limit);
}

Value precise_exp(const Value& x) { return libdevice("exp", {x}); }
Value reciprocal(const Value& x) { return libdevice("fast_dividef", {1.0, x}); }

Value softmax_score(const Value& logits) {
  const Value powers = precise_exp(logits - max(logits));
  return powers * reciprocal(sum(powers));
}

Value sigmoid_score(const Value& logits) { return reciprocal(1 + precise_exp(logits * -1)); }

Value sqrt_softplus_score(const Value& logits) {
  const Value tail = libdevice("log1p", {precise_exp(math("abs", {logits}) * -1)});
  return math("sqrt", {where(logits > 0, logits, 0) + tail});
}

/// `body` must give a float of the shape of the first parameter.
Program trace_float(std::string_view name, const Types& parameters,
                    const std::function<Value(const Values&)>& body) {
  const auto checked = [&](const Values& arguments) {
    const Value result = body(arguments);
    require_types(holds_floats(result) && result.shape() == parameters[0].shape,
                  "{} gives {}, expected {} or another float of that shape", name, result.type(),
                  parameters[0]);
    return Values{cast(result, kFloat32)};
  };
  return trace(name, parameters, checked, false);
}

const Formula* trace_activation(std::string_view name, const Activation::Gated& body) {
  return &elementwise_formula(trace_float(text("the activation {}", name), {kFloat32, kFloat32},
                                          [&](const Values& in) { return body(in[0], in[1]); }));
}

const Formula* trace_activation(std::string_view name, const Activation::Ungated& body) {
  return &elementwise_formula(trace_float(text("the activation {}", name), {kFloat32},
                                          [&](const Values& in) { return body(in[0]); }));
}

const Formula* trace_score(std::string_view name, const Score::Body& body, int length) {
  return &row_formula(trace_float(text("the score {}", name),
                                  {Type(kFloat32).with_shape({length}), kInt32},
                                  [&](const Values& in) { return body(in[0], in[1]); }));
}

/// In the order of the kinds.
const auto& built_in_activations() {
  static const std::array all{Activation("swiglu", swiglu), Activation("geglu", geglu),
                              Activation("geglu_tanh", geglu_tanh), Activation("relu2", relu2)};
  return all;
}

struct BuiltInScore {
  std::string_view name;
  const Formula* formula;

  BuiltInScore(std::string_view name, Value (*body)(const Value&))
      : name(name),
        formula(trace_score(
            name, [&](const Value& logits, const Value& /*experts*/) { return body(logits); },
            kMaxExperts)) {}
};

const auto& built_in_scores() {
  static const std::array all{BuiltInScore("softmax", softmax_score),
                              BuiltInScore("sigmoid", sigmoid_score),
                              BuiltInScore("sqrt_softplus", sqrt_softplus_score)};
  return all;
}

template <class All>
const auto& built_in(const All& all, std::size_t kind, std::string_view what) {
  if (kind >= all.size())
    throw ValueError(text("{}: this kind has a constructor of its own", what));
  return all[kind];
}

template <class All, class Name>
std::size_t index_named(const All& all, Name name, std::string_view given, std::string_view what) {
  std::string choices;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (std::invoke(name, all[i]) == given) return i;
    choices += text("\"{}\" or ", std::invoke(name, all[i]));
  }
  throw ValueError(text("{} is \"{}\", expected {}a tile function", what, given, choices));
}

}  // namespace
}  // namespace expertile::tile

namespace expertile {

using tile::text;

Activation::Activation(Kind kind)
    : Activation(tile::built_in(tile::built_in_activations(), kind, "Activation")) {
  kind_ = kind;
}

Activation::Activation(const ClampedSwiglu& clamp)
    : Activation("clamped_swiglu", [&](const tile::Value& gate, const tile::Value& up) {
        return tile::clamped_swiglu(clamp, gate, up);
      }) {
  if (!(clamp.limit > 0) || !std::isfinite(clamp.alpha) || !std::isfinite(clamp.beta)) {
    throw ValueError(text(
        "clamped_swiglu: limit, alpha and beta are {}, {} and {}, expected a positive limit and "
        "finite others",
        std::to_string(clamp.limit), std::to_string(clamp.alpha), std::to_string(clamp.beta)));
  }
  kind_ = kClampedSwiglu;
  clamp_ = clamp;
}

Activation::Activation(const Situ& situ)
    : Activation("situ", [&](const tile::Value& gate, const tile::Value& up) {
        return tile::situ(situ, gate, up);
      }) {
  const auto is_usable = [](float limit) { return std::isnormal(limit) && limit > 0; };
  if (!is_usable(situ.gate_limit) || !is_usable(situ.up_limit)) {
    throw ValueError(text("situ: the limits are {} and {}, expected positive and finite ones",
                          std::to_string(situ.gate_limit), std::to_string(situ.up_limit)));
  }
  kind_ = kSitu;
  situ_ = situ;
}

Activation::Activation(std::string_view name, const Gated& body)
    : kind_(kCustom), name_(name), formula_(tile::trace_activation(name, body)) {}

Activation::Activation(std::string_view name, const Ungated& body)
    : kind_(kCustom), name_(name), formula_(tile::trace_activation(name, body)) {}

bool Activation::is_gated() const { return formula_->body.arguments.size() == 2; }

Activation parse_activation(std::string_view text) {
  return static_cast<Activation::Kind>(tile::index_named(
      tile::built_in_activations(), &Activation::name, text, "Experts: activation"));
}

/// Equal ones are one object, which lives until the process ends, as their formulas do.
struct Score::Traces {
  static constexpr int kLengths = std::countr_zero(unsigned{kMaxExperts});

  std::string name;
  /// For 2, 4, ... logits. Null where the function breaks a rule, as one written for a length does.
  std::array<const tile::Formula*, kLengths> formulas{};
  std::array<std::string, kLengths> faults{};  ///< Why, there.

  auto operator<=>(const Traces&) const = default;
};

Score::Score(std::string_view name, const Body& body) : kind_(kCustom) {
  Traces traces{std::string(name)};
  std::exception_ptr failure;
  for (int i = 0; i < Traces::kLengths; ++i) {
    try {
      traces.formulas[i] = tile::trace_score(name, body, 2 << i);
    } catch (const std::exception& error) {
      traces.faults[i] = error.what();
      failure = std::current_exception();
    }
  }
  if (std::ranges::count(traces.formulas, nullptr) == Traces::kLengths) {
    std::rethrow_exception(failure);
  }
  static std::mutex mutex;
  static auto& all = *new std::set<Traces>;
  const std::scoped_lock lock(mutex);
  custom_ = &*all.insert(std::move(traces)).first;
}

std::string_view Score::name() const {
  if (custom_ != nullptr) return custom_->name;
  return tile::built_in(tile::built_in_scores(), kind_, "Score").name;
}

const tile::Formula& Score::formula(int experts) const {
  if (custom_ == nullptr) return *tile::built_in(tile::built_in_scores(), kind_, "Score").formula;
  const unsigned length = std::bit_ceil(static_cast<unsigned>(std::max(experts, 2)));
  const int index = std::countr_zero(length) - 1;
  const tile::Formula* const formula = custom_->formulas.at(index);
  const auto refusal = [&](std::string_view why) {
    return ValueError(text("Routing: for {} experts, the score {} gets a tile of {} logits, {}",
                           experts, name(), length, why));
  };
  if (formula == nullptr) throw refusal(text("and fails: {}", custom_->faults.at(index)));
  const tile::Formula* const neighbour = custom_->formulas.at(index == 0 ? 1 : index - 1);
  if (std::cmp_not_equal(length, experts) && neighbour != nullptr && neighbour != formula) {
    throw refusal("and depends on that length: take the number of experts as a second parameter");
  }
  return *formula;
}

Score parse_score(std::string_view text) {
  return static_cast<Score::Kind>(tile::index_named(
      tile::built_in_scores(), &tile::BuiltInScore::name, text, "Routing: score"));
}

}  // namespace expertile
