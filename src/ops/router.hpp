// The router's side of the back-end contract.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "base/arena.hpp"
#include "expertile/routing.hpp"
#include "ops/experts.hpp"

namespace expertile::ops {

/// All that choosing and weighing experts needs. Each vector is empty if the router lacks it.
struct SelectorSpec {
  int experts = 0;
  Routing routing{};
  std::vector<float> bias{};
  std::vector<float> logit_bias{};
  std::vector<float> expert_scales{};
  std::vector<std::int32_t> expert_table{};  ///< [V, top_k], all in range.
  bool gates_shared = false;                 ///< One more logit follows the experts'.

  int logits() const { return experts + (gates_shared ? 1 : 0); }
};

struct RouterSpec {
  Tensor
      weight;  ///< [logits, H] on the host, contiguous and aligned; float16, bfloat16 or float32.
  SelectorSpec selector;
  bool batch_invariant = false;
};

/// Checks a layer's router, and brings it to the host.
RouterSpec describe_router(const Tensor& weight, const std::optional<Tensor>& bias,
                           const RouterExtras& extras, const Routing& routing,
                           const ExpertsSpec& experts, Stream stream);

/// As numeric/score.hpp defines it.
constexpr float tail_rate(const Score& score) {
  if (score.kind() == Score::kCustom) return 0.0F;
  return score.kind() == Score::kSqrtSoftplus ? 0.5F : 1.0F;
}

/// Totals over the batches of one call of a layer.
struct LoadStatistics {
  std::int64_t* tokens_per_expert = nullptr;  ///< [E]
  double* score_sums = nullptr;  ///< [E]: each token's unbiased scores, scaled to sum to one.
  float* balance_loss = nullptr;
  /// Tokens in earlier batches. With none, the totals are overwritten instead of added to.
  std::int64_t tokens_before = 0;
};

/// One batch. Arrays are contiguous, and `x` is aligned to 16 bytes. It has no tokens only when the
/// whole call has none and statistics are wanted, which are then all zero.
struct RouterCall {
  std::int64_t tokens = 0;
  DType dtype = DType::kBFloat16;
  const void* x = nullptr;
  std::int32_t* ids = nullptr;
  float* weights = nullptr;
  /// Brought up to date with this batch, the balance loss included.
  std::optional<LoadStatistics> statistics;
  float* shared_weights = nullptr;  ///< [tokens], for a router that gates the shared expert.
  const void* token_ids = nullptr;  ///< [tokens], for one with an expert table.
  DType token_ids_dtype = DType::kInt64;
};

/// A router's matrix product and its choice of experts, on one device.
class Router {
 public:
  virtual ~Router() = default;

  /// Takes from `arena` at least what `run` takes for any call with up to `tokens` tokens.
  virtual void reserve(Arena& arena, std::int64_t tokens) const = 0;
  virtual void run(const RouterCall& call, Arena arena, Stream stream) const = 0;
};

/// Throws unless `routing` can choose among `experts` experts, with this bias.
void check_routing(std::string_view operation, const Routing& routing, std::int64_t experts,
                   std::string_view bias_name, const std::optional<Tensor>& bias);

}  // namespace expertile::ops
