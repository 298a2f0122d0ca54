// What the library should compute, in plain float64. It shares no code with the library, down to
// the decoding of number formats, so that the two cannot share a mistake. Tensors may be on any
// device and have any strides; results are row-major.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "expertile/moe.hpp"

namespace expertile::reference {

using Values = std::vector<double>;

Values values(const Tensor& tensor);
Values values(const QuantizedTensor& quantized);
Values values(const Weight& weight);
/// The [N, K] matrix of one expert.
Values values(const Projection& projection, std::int64_t expert);

/// `value` rounded to the nearest float16, bfloat16, float32 or float64, with ties to even.
double rounded(double value, DType dtype);

/// a [M, K] times the transpose of b [N, K].
Values product(const Values& a, const Values& b, std::int64_t k);

/// As `Experts::operator()`.
Values experts(const ExpertWeights& weights, const Tensor& x, const Tensor& ids,
               const Tensor& id_weights);
Values experts(const ExpertWeights& weights, const Values& tokens, std::int64_t hidden,
               std::span<const double> ids, std::span<const double> id_weights);

struct Routes {
  std::vector<std::int32_t> ids;  ///< [T, k], best first
  Values weights;                 ///< [T, k]
  /// [T]: the least gap in score that decided a token's groups, experts or their order. Where it is
  /// within float32's error, the library may rightly choose otherwise.
  Values margins;
  std::vector<std::int64_t> tokens_per_expert;  ///< [E]
  double balance_loss = 0;
};

/// As `expertile::route`.
Routes route(const Tensor& logits, const Routing& routing, const std::optional<Tensor>& bias = {});
/// The routing of a layer. Given `ids` [T, k], it weighs those in place of its own choice.
Routes route(const LayerWeights& weights, const Tensor& x, const std::optional<Tensor>& ids = {});

/// As `MoE::operator()`. Pass the `ids` that the library chose to keep near ties out of the error.
Values layer(const LayerWeights& weights, const Tensor& x, const std::optional<Tensor>& ids = {});

/// |y - expected| / |expected| in the 2-norm, for each row along the last axis of `y`. A row that
/// is exactly right has 0, even if it is zero; one that holds a NaN has infinity.
Values row_errors(const Tensor& y, const Values& expected);
/// The largest of `row_errors`, or 0 with no rows.
double max_row_error(const Tensor& y, const Values& expected);

}  // namespace expertile::reference
