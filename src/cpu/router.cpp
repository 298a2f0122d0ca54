#include "cpu/router.hpp"

#include <algorithm>
#include <numeric>

#include "cpu/operand.hpp"
#include "cpu/route.hpp"
#include "numeric/score.hpp"

namespace expertile::cpu {
namespace {

Panels pack(const Tensor& weight, int lanes) {
  const ops::Matrix matrix{.values = weight, .scales = {}};
  return {ops::dense_encoding(weight.dtype()), lanes, {{"router_weight", {&matrix, 1}}}};
}

class CpuRouter final : public ops::Router {
 public:
  explicit CpuRouter(const ops::RouterSpec& spec)
      : experts_(spec.selector.experts),
        hidden_(spec.weight.shape()[1]),
        top_k_(spec.selector.routing.top_k),
        panels_(pack(spec.weight, kernels_.lanes())),
        selector_(spec.selector) {}

  void reserve(Arena& arena, std::int64_t tokens) const override {
    take_buffers(arena, DType::kFloat32, tokens);
  }

  void run(const ops::RouterCall& call, Arena arena, Stream /*stream*/) const override {
    const Buffers buffers = take_buffers(arena, call.dtype, call.tokens);
    buffers.tokens.load(call.x, call.dtype, call.tokens, hidden_);
#pragma omp parallel for collapse(2) if (call.tokens * experts_ * hidden_ >= kMinParallelElements)
    for (std::int64_t first = 0; first < call.tokens; first += kTaskTokens) {
      for (std::int64_t panel = 0; panel < panels_.count(); ++panel) {
        multiply(buffers, first, static_cast<int>(std::min(kTaskTokens, call.tokens - first)),
                 panel);
      }
    }
#pragma omp parallel for if (call.tokens * experts_ >= kMinParallelLogits)
    for (std::int64_t token = 0; token < call.tokens; ++token) {
      float* const logits = buffers.logits + token * row_length();
      if (call.shared_weights != nullptr)
        call.shared_weights[token] = shared_weight(logits[experts_]);
      const bool wide = call.token_ids_dtype == DType::kInt64;
      selector_(logits, call.dtype, call.ids + token * top_k_, call.weights + token * top_k_,
                call.statistics.has_value(),
                call.token_ids == nullptr ? 0 : token_id(call.token_ids, wide, token));
    }
    if (call.statistics) add_statistics(*call.statistics, call, buffers.logits);
  }

 private:
  static constexpr std::int64_t kTaskTokens = kMaxGroupRows / 2;

  struct Buffers {
    Operand tokens;
    float* logits;
  };

  int panel_rows() const { return kPanelStrips * kernels_.lanes(); }
  std::int64_t row_length() const { return panels_.count() * panel_rows(); }

  Buffers take_buffers(Arena& arena, DType dtype, std::int64_t tokens) const {
    return {Operand(arena, kernels_, panels_, dtype, tokens),
            arena.take<float>(tokens * row_length())};
  }

  void multiply(const Buffers& buffers, std::int64_t first, int count, std::int64_t panel) const {
    Sums sums;
    buffers.tokens.multiply(0, panel, count, [&](int i) { return first + i; }, sums);
    const int width = panel_rows();
    for (int i = 0; i < count; ++i) {
      std::copy_n(sums.values + i * width, width,
                  buffers.logits + (first + i) * row_length() + panel * width);
    }
  }

  /// `shares` is what the selector has left of the logits.
  void add_statistics(const ops::LoadStatistics& statistics, const ops::RouterCall& call,
                      const float* shares) const {
    const auto [counts, score_sums, balance_loss, tokens_before] = statistics;
    if (tokens_before == 0) {
      std::fill_n(counts, experts_, 0);
      std::fill_n(score_sums, experts_, 0.0);
    }
    for (const std::int32_t id : std::span(call.ids, call.tokens * top_k_)) ++counts[id];
    for (std::int64_t token = 0; token < call.tokens; ++token, shares += row_length()) {
      for (int expert = 0; expert < experts_; ++expert) score_sums[expert] += shares[expert];
    }
    const auto tokens = static_cast<double>(std::max<std::int64_t>(tokens_before + call.tokens, 1));
    const double agreement = std::inner_product(counts, counts + experts_, score_sums, 0.0);
    *balance_loss = static_cast<float>(experts_ * agreement / (tokens * top_k_ * tokens));
  }

  const Kernels& kernels_ = best_kernels();
  int experts_;
  std::int64_t hidden_;
  int top_k_;
  Panels panels_;
  Selector selector_;
};

}  // namespace

std::unique_ptr<ops::Router> build_router(const ops::RouterSpec& spec) {
  return std::make_unique<CpuRouter>(spec);
}

}  // namespace expertile::cpu
