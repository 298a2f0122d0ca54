#include "cuda/split_terms.hpp"

#include <algorithm>
#include <cmath>
#include <memory>

#include "numeric/half.hpp"
#include "ops/floats.hpp"

namespace expertile::cuda {
namespace {

/// Rounds `rest` to a term, and leaves in it what the term does not hold.
template <class T>
ops::Matrix take_term(std::vector<float>& rest, const Shape& shape, DType dtype) {
  float largest = 0;
  for (const float value : rest) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  // The largest goes just under the top of fp16's range, where the fewest others underflow.
  const int exponent = largest == 0 ? 0 : std::max(std::ilogb(largest) - 14, -126);
  const float scale = std::ldexp(1.0F, exponent);

  const auto term = std::make_shared<std::vector<T>>(rest.size());
  for (std::size_t i = 0; i < rest.size(); ++i) {
    (*term)[i] = from_float<T>(rest[i] / scale);
    rest[i] = std::isfinite(rest[i]) ? rest[i] - to_float((*term)[i]) * scale : 0;
  }
  return {.values = Tensor(term->data(), dtype, shape, shape.dense_strides(), Device::cpu(), term),
          .scales = {},
          .global_scale = scale};
}

}  // namespace

std::vector<ops::Matrix> split_terms(const Tensor& matrix, DType dtype) {
  if (matrix.dtype() == dtype) return {{.values = matrix, .scales = {}}};
  std::vector<float> rest = ops::floats_of(matrix);
  std::vector<ops::Matrix> terms;
  do {
    terms.push_back(dtype == DType::kBFloat16 ? take_term<BFloat16>(rest, matrix.shape(), dtype)
                                              : take_term<Float16>(rest, matrix.shape(), dtype));
  } while (terms.size() < kMostTerms &&
           std::ranges::any_of(rest, [](float value) { return value != 0; }));
  return terms;
}

}  // namespace expertile::cuda
