// The arithmetic of routing. R is float, or the input's type with precision="input".
//
//   logit  = round_to<R>(given logit)
//   score  = round_to<R>(the score function of the token's logits)
//   merit  = score + bias, which ranks groups and experts
//   weight = scale * score; when renormalising, scale * share / (sum of the chosen shares)
//
// A built-in score rises with its logit, and far below zero it is exp(tail rate * logit). With no
// bias and R = float, an expert's merit is then its logit, which still tells apart scores that fp32
// has saturated. A group's best two add up scores always. Of a user's score neither is known, and
// its tail rate is zero.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

#include "numeric/basics.hpp"
#include "numeric/half.hpp"

namespace expertile {

template <class T>
EXPERTILE_SHARED float round_to(float value) {
  return to_float(from_float<T>(value));
}

/// On a GPU, within two ulps and free of branches.
EXPERTILE_SHARED float quotient(float dividend, float divisor) {
#ifdef __CUDA_ARCH__
  return __fdividef(dividend, divisor);
#else
  return dividend / divisor;
#endif
}

inline constexpr float kVanishingScores = 0x1p-40F;

/// An expert's part in a set of scores that is being scaled to sum to one. It is the score itself,
/// unless the whole set is too small for fp32 to keep its ratios, which then follow from the
/// logits. `score_sum` and `best_logit` are those of the set, and `tail_rate` is not zero.
EXPERTILE_SHARED float share_of(float tail_rate, float score, float logit, float score_sum,
                                float best_logit) {
  return score_sum < kVanishingScores ? expf(tail_rate * (logit - best_logit)) : score;
}

/// What divides a set of users' scores. If they sum to zero, they stay as they are.
EXPERTILE_SHARED float safe_divisor(float sum) { return sum == 0.0F ? 1.0F : sum; }

/// What a gated shared expert's result is multiplied by.
EXPERTILE_SHARED float shared_weight(float logit) { return quotient(1.0F, 1.0F + expf(-logit)); }

/// From an array of int64 if it is `wide`, or else of int32.
EXPERTILE_SHARED int64_t token_id(const void* ids, bool wide, int64_t token) {
  return wide ? static_cast<const int64_t*>(ids)[token] : static_cast<const int32_t*>(ids)[token];
}

}  // namespace expertile
