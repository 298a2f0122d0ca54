#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "api/latent.hpp"
#include "api/matrices.hpp"
#include "base/check.hpp"
#include "cpu/elements.hpp"
#include "device/gemm/pack_params.hpp"
#include "expertile/checkpoint_tools.hpp"

namespace expertile {
namespace {

/// Trained weights are below 10 or so. A global scale taken the wrong way round is off by 10^8.
constexpr double kImplausiblyLarge = 1e4;
constexpr double kAllButZero = 1e-7;

/// What one matrix holds.
struct Summary {
  bool finite = true;
  double largest = 0;  ///< For codes, the most that its largest scale allows.
  int span = 0;        ///< As `device::ScaleSurvey` has it.
};

template <class Visit>
void for_each_element(const Tensor& matrix, Visit visit) {
  const std::int64_t row_step = matrix.strides()[0];
  const std::int64_t step = matrix.strides()[1];
  for (std::int64_t row = 0; row < matrix.shape()[0]; ++row) {
    for (std::int64_t column = 0; column < matrix.shape()[1]; ++column) {
      visit(row, column, row * row_step + column * step);
    }
  }
}

Summary summarize_dense(const Tensor& values) {
  std::uint32_t largest = 0;  // As integers, magnitudes rank by size, then infinity, then NaN.
  cpu::with_float_type(values.dtype(), [&]<class T>(T value) {
    for_each_element(values, [&](std::int64_t, std::int64_t, std::int64_t offset) {
      std::memcpy(&value, values.data_as<char>() + offset * std::int64_t{sizeof(T)}, sizeof(T));
      largest = std::max(largest, bit_cast<std::uint32_t>(to_float(value)) & 0x7FFFFFFF);
    });
  });
  return {.finite = is_finite(bit_cast<float>(largest)), .largest = bit_cast<float>(largest)};
}

bool block_has_weights(const Tensor& codes, Encoding encoding, std::int64_t first_row,
                       std::int64_t first_column, std::int64_t columns) {
  const std::int64_t end_row = std::min(codes.shape()[0], first_row + scale_block(encoding).rows);
  const std::int64_t end =
      std::min(codes.shape()[1] * columns_per_element(encoding), first_column + columns);
  for (std::int64_t row = first_row; row < end_row; ++row) {
    const auto* const own = codes.data_as<std::uint8_t>() + row * codes.strides()[0];
    for (auto column = static_cast<int>(first_column); column < end; ++column) {
      if (code_value(encoding, own, codes.strides()[1], column) != 0) return true;
    }
  }
  return false;
}

Summary summarize(const ops::Matrix& matrix, Encoding encoding) {
  if (!is_quantized(encoding)) return summarize_dense(matrix.values);
  const Tensor& codes = matrix.values;
  const std::int64_t columns = columns_per_scale(
      encoding, codes.shape()[1] * columns_per_element(encoding), matrix.scales.shape()[1]);
  Summary summary;
  float least = std::numeric_limits<float>::infinity();
  float most = 0;
  for_each_element(matrix.scales, [&](std::int64_t row, std::int64_t block, std::int64_t offset) {
    const float scale =
        std::abs(scale_value(encoding, load_scale(encoding, matrix.scales.data(), offset)));
    summary.finite &= is_finite(scale);
    if (scale == 0 || (scale >= least && scale <= most)) return;
    if (!block_has_weights(codes, encoding, row * scale_block(encoding).rows, block * columns,
                           columns))
      return;
    least = std::min(least, scale);
    most = std::max(most, scale);
  });
  if (encoding == Encoding::kFp8) {
    for_each_element(codes, [&](std::int64_t, std::int64_t, std::int64_t offset) {
      summary.finite &= !nvfp4::is_nan_scale(codes.data_as<std::uint8_t>()[offset]);
    });
  }
  const double largest_code = encoding == Encoding::kFp8 ? 448 : is_int4(encoding) ? 8 : 6;
  summary.largest = largest_code * most * std::abs(matrix.global_scale);
  if (summary.finite && most > 0 && device::needs_survey(encoding)) {
    summary.span = std::ilogb(most) - std::ilogb(least);
  }
  return summary;
}

class Examiner {
 public:
  std::vector<Finding> findings() && { return std::move(findings_); }

  void add_dense(std::string_view name, const std::optional<Tensor>& tensor) {
    if (!tensor || tensor->size() == 0) return;
    const Tensor row = tensor->to(Device::cpu()).reshape({1, tensor->size()});
    if (!summarize_dense(row).finite) {
      findings_.push_back({true, fmt::format("{} holds a NaN or an infinity", name)});
    }
  }

  void add_latent(const Latent& latent, const ExpertWeights& experts) {
    const auto [in, out] =
        api::describe_latent(latent, ops::describe_experts(experts, {.device = Device::cpu()}), {});
    const auto add = [&](const std::string& name, const Weight& weight,
                         const ops::LinearSpec& spec) {
      add_projection(name, api::split(spec.name, std::vector{weight}, Device::cpu(), {}),
                     spec.packing.encoding);
    };
    add("the projection to the experts", latent.to_experts, in);
    add("the projection from the experts", latent.from_experts, out);
    add_dense("the norm after the experts", latent.norm);
  }

  void add_experts(std::string_view owner, const ExpertWeights& weights) {
    const ops::ExpertsSpec spec = ops::describe_experts(weights, {.device = Device::cpu()});
    const auto add = [&](std::string_view name, const Projection& projection, Encoding encoding) {
      std::vector matrices = api::split(name, projection, Device::cpu(), {});
      add_projection(fmt::format("{} of {}", name, owner), matrices, encoding);
      return matrices;
    };
    const std::vector gate = weights.gate ? add("gate", *weights.gate, spec.gate_up.encoding)
                                          : std::vector<ops::Matrix>();
    const std::vector up = add("up", weights.up, spec.gate_up.encoding);
    add("down", weights.down, spec.down.encoding);
    note(false, fmt::format("gate of {}", owner), gate.size(),
         "has another global scale than up, which engines that fuse the two get wrong",
         [&](std::size_t i) { return gate[i].global_scale != up[i].global_scale; });
    for (const auto& bias : {weights.biases.gate, weights.biases.up, weights.biases.down}) {
      add_dense("a bias of the experts", bias);
    }
  }

 private:
  /// One finding for all of the `count` matrices that `holds` is true of.
  template <class Holds>
  void note(bool is_fault, std::string_view name, std::size_t count, std::string_view what,
            Holds holds) {
    std::vector<std::size_t> found;
    for (std::size_t i = 0; i < count; ++i) {
      if (holds(i)) found.push_back(i);
    }
    if (found.empty()) return;
    const std::string which = count == 1 ? "" : fmt::format(" {}", found[0]);
    const std::string more =
        found.size() == 1 ? "" : fmt::format(" (and {} more)", found.size() - 1);
    findings_.push_back({is_fault, fmt::format("{}{}{} {}", name, which, more, what)});
  }

  void add_projection(const std::string& name, std::span<const ops::Matrix> matrices,
                      Encoding encoding) {
    for (const ops::Matrix& matrix : matrices) {
      require(matrix.scale_layout == ScaleLayout::kRowMajor,
              "examine: {} has swizzled scales, expected row-major ones", name);
    }
    std::vector<Summary> all(matrices.size());
#pragma omp parallel for schedule(dynamic)
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = summarize(matrices[i], encoding);

    const auto each = [&](bool is_fault, std::string_view what, auto holds) {
      note(is_fault, name, all.size(), what, [&](std::size_t i) { return holds(all[i]); });
    };
    each(true, "holds a NaN or an infinity", [](const Summary& one) { return !one.finite; });
    each(false, fmt::format("reaches above {:g}; is a scale inverted?", kImplausiblyLarge),
         [](const Summary& one) { return one.finite && one.largest > kImplausiblyLarge; });
    each(false, fmt::format("is zero, or below {:g} throughout", kAllButZero),
         [](const Summary& one) { return one.finite && one.largest < kAllButZero; });
    const int any = device::widest_span(encoding, /*float16=*/false);
    const int float16 = device::widest_span(encoding, /*float16=*/true);
    each(false, "has scales too far apart for a GPU",
         [&](const Summary& one) { return one.span > any; });
    each(false, "has scales too far apart for float16 tokens on a GPU",
         [&](const Summary& one) { return one.span > float16 && one.span <= any; });
  }

  std::vector<Finding> findings_;
};

}  // namespace

std::vector<Finding> examine(const LayerWeights& weights) {
  Examiner examiner;
  examiner.add_dense("the router", weights.router_weight);
  examiner.add_dense("the router's bias", weights.router_bias);
  examiner.add_dense("the bias of the router's logits", weights.router_extras.logit_bias);
  examiner.add_dense("the shared expert's gate", weights.router_extras.shared_gate);
  examiner.add_dense("the list of the experts' scales", weights.router_extras.expert_scales);
  if (weights.latent) examiner.add_latent(*weights.latent, weights.experts);
  examiner.add_experts("expert", weights.experts);
  if (weights.shared) examiner.add_experts("the shared expert", *weights.shared);
  return std::move(examiner).findings();
}

}  // namespace expertile
