// Choosing experts from logits.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "cpu/evaluator.hpp"
#include "ops/router.hpp"

namespace expertile::cpu {

/// Fewer logits than this are not worth waking threads for.
inline constexpr std::int64_t kMinParallelLogits = 2048;

/// Routes one token at a time, by the arithmetic of numeric/score.hpp.
class Selector {
 public:
  explicit Selector(const ops::SelectorSpec& spec);
  /// Allocates nothing.
  Selector(int experts, const Routing& routing, const std::optional<Tensor>& bias);

  /// `row` holds the logits of an input of type `dtype`, and is overwritten: with `leaves_shares`,
  /// by the token's scores, scaled to sum to one. `token_id` is for an expert table.
  void operator()(float* row, DType dtype, std::int32_t* ids, float* weights,
                  bool leaves_shares = false, std::int64_t token_id = 0) const;

 private:
  void choose(std::span<const float> logits, std::span<const float> scores, bool exact,
              std::int32_t* ids) const;
  void drop_groups(std::span<const float> scores, std::span<std::uint64_t> ranks) const;
  /// Returns one, or NaN for a token that is not in the table.
  float look_up(std::int64_t token_id, std::int32_t* ids) const;
  /// Scales a set of scores to sum to one. `shares` may be `logits` or `scores`.
  void normalize(std::span<const float> scores, std::span<const float> logits,
                 std::span<float> shares) const;

  int experts_;
  Routing routing_;
  const Evaluator& score_;
  bool has_bias_;
  std::array<float, kMaxExperts> bias_{};
  std::vector<float> logit_bias_;
  std::vector<float> expert_scales_;
  std::vector<std::int32_t> expert_table_;
};

void route(const Tensor& logits, const Routing& routing, const std::optional<Tensor>& bias,
           const Tensor& ids, const Tensor& weights);

}  // namespace expertile::cpu
