#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "expertile/device.hpp"
#include "expertile/export.hpp"
#include "expertile/score.hpp"
#include "expertile/tensor.hpp"

namespace expertile {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxTopK = 32;

/// What ranks a group of experts: the sum of its two best biased scores, or the best.
enum class GroupRank : std::uint8_t { kTop2, kMax };

enum class Precision : std::uint8_t {
  kFloat32,
  kInput,  ///< Rounds logits and scores to the input's type, as a plain PyTorch model does.
};

/// From "top2" or "max".
EXPERTILE_API GroupRank parse_group_rank(std::string_view text);
EXPERTILE_API std::string_view name_of(GroupRank rank);
/// From "float32" or "input".
EXPERTILE_API Precision parse_precision(std::string_view text);
EXPERTILE_API std::string_view name_of(Precision precision);

/// How a token's logits become experts and weights.
struct EXPERTILE_API Routing {
  int top_k = 8;
  Score score = Score::kSoftmax;
  bool renormalize = false;  ///< Divides the chosen scores by their sum.
  float scale = 1.0F;        ///< Multiplies the weights, last.
  int groups = 1;            ///< The experts form this many equal, consecutive groups...
  int top_groups = 1;        ///< ...and only those of the best `top_groups` can be chosen.
  GroupRank group_rank = GroupRank::kTop2;
  Precision precision = Precision::kFloat32;

  /// Throws unless the fields agree with each other.
  void validate() const;
  bool operator==(const Routing&) const = default;
};

/// What the routers of some layers have besides. All but the table are float16, bfloat16 or
/// float32.
struct RouterExtras {
  std::optional<Tensor> logit_bias{};     ///< [E], added to the logits.
  std::optional<Tensor> expert_scales{};  ///< [E], which multiply the weights, last.
  /// [H]: the shared expert's result is multiplied by sigmoid(shared_gate . x).
  std::optional<Tensor> shared_gate{};
  /// [V, top_k], int32 or int64: the experts of each token id, in place of the router's choice. The
  /// router still weighs them.
  std::optional<Tensor> expert_table{};
};

/// Chooses experts for `logits`, [T, E] of float16, bfloat16 or float32. Writes `ids` (int32) and
/// `weights` (float32), both contiguous [T, top_k], best first. `bias`, [E], only selects.
EXPERTILE_API void route(const Tensor& logits, const Routing& routing,
                         const std::optional<Tensor>& bias, const Tensor& ids,
                         const Tensor& weights, Stream stream = {});

}  // namespace expertile
