// The operations that are called for every token, from the caller's arrays to new ones. They run no
// Python code of ours, which would take longer than their launches.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>
#include <vector>

#include "call.hpp"
#include "expertile/expertile.hpp"

namespace expertile::python {

/// `value` if it is plainly a `T`. Anything else is for `check` of _arguments.py to convert or
/// refuse.
template <class T, class... Limits>
T checked(const char* check, const char* operation, const char* name, nb::handle value,
          Limits... limits) {
  T result{};
  const bool is_plain =
      std::is_same_v<T, bool> ? PyBool_Check(value.ptr()) : PyLong_CheckExact(value.ptr());
  if (is_plain && nb::try_cast(value, result, /*convert=*/false)) return result;
  return nb::cast<T>(
      nb::module_::import_("expertile._arguments").attr(check)(operation, name, value, limits...));
}

inline std::optional<Tensor> view_unless_none(const Call& call, std::string_view name,
                                              nb::handle array) {
  return array.is_none() ? std::nullopt : std::optional(call.view(name, array));
}

inline nb::tuple run_topk(nb::handle x, nb::handle count, nb::handle dim, nb::handle largest,
                          nb::handle sorted) {
  const Call call("topk", "x", x);
  const TopKOptions options{checked<int>("integer", "topk", "dim", dim),
                            checked<bool>("flag", "topk", "largest", largest),
                            checked<bool>("flag", "topk", "sorted", sorted)};
  const auto k = checked<std::int64_t>("integer", "topk", "k", count, 64);
  const Shape shape = topk_shape(call.lead(), k, options);
  const Output values = call.output(shape, call.lead().dtype());
  const Output indices = call.output(shape, DType::kInt64);
  call.run(topk_workspace_size(call.lead(), k, options), [&](Workspace workspace, Stream stream) {
    topk(call.lead(), k, options, values.view, indices.view, workspace, stream);
  });
  return nb::make_tuple(values.array, indices.array);
}

inline nb::tuple run_route(nb::handle logits, const Routing& routing, nb::handle bias) {
  const Call call("route", "logits", logits);
  const std::optional<Tensor> bias_view = view_unless_none(call, "bias", bias);
  const Shape chosen{call.rows(), routing.top_k};
  const Output ids = call.output(chosen, DType::kInt32);
  const Output weights = call.output(chosen, DType::kFloat32);
  call.run(0, [&](Workspace, Stream stream) {
    route(call.lead(), routing, bias_view, ids.view, weights.view, stream);
  });
  return nb::make_tuple(ids.array, weights.array);
}

inline nb::object run_experts(const Experts& experts, nb::handle x, nb::handle ids,
                              nb::handle weights) {
  const Call call("Experts", "x", x);
  const Tensor ids_view = call.view("ids", ids);
  const Tensor weights_view = call.view("weights", weights);
  const Output y = call.output_like_lead();
  const std::int64_t top_k = ids_view.rank() == 0 ? 1 : ids_view.shape()[-1];
  const std::size_t bytes = experts.workspace_size(
      call.rows(),
      static_cast<int>(std::min<std::int64_t>(top_k, std::numeric_limits<int>::max())));
  call.run(bytes, [&](Workspace workspace, Stream stream) {
    experts(call.lead(), ids_view, weights_view, y.view, workspace, stream);
  });
  return y.array;
}

inline nb::object run_moe(const MoE& layer, nb::handle x, nb::handle token_ids) {
  const Call call("MoE", "x", x);
  const std::optional<Tensor> tokens = view_unless_none(call, "token_ids", token_ids);
  const Output y = call.output_like_lead();
  call.run(layer.workspace_size(call.rows()), [&](Workspace workspace, Stream stream) {
    layer(call.lead(), y.view, workspace, stream, tokens);
  });
  return y.array;
}

/// The result, and then the fields of `Aux`.
inline nb::tuple run_moe_with_aux(const MoE& layer, nb::handle x, nb::handle token_ids) {
  const Call call("MoE", "x", x);
  const std::optional<Tensor> tokens = view_unless_none(call, "token_ids", token_ids);
  const Shape chosen{call.rows(), layer.routing().top_k};
  const Output y = call.output_like_lead();
  const Output ids = call.output(chosen, DType::kInt32);
  const Output weights = call.output(chosen, DType::kFloat32);
  const Output loads = call.output({layer.experts().count()}, DType::kInt64);
  const Output loss = call.output({}, DType::kFloat32);
  call.run(layer.workspace_size(call.rows()), [&](Workspace workspace, Stream stream) {
    layer(call.lead(), y.view, {ids.view, weights.view, loads.view, loss.view}, workspace, stream,
          tokens);
  });
  return nb::make_tuple(y.array, ids.array, weights.array, loads.array, loss.array);
}

/// The groups of one call of `grouped_gemm`.
class GroupedGemm {
 public:
  void add(Weight a, decltype(GemmGroup::b) b, const Tensor& out) {
    groups_.push_back({std::move(a), std::move(b), out});
  }

  void run(const Call& call) const {
    call.run(grouped_gemm_workspace_size(groups_),
             [&](Workspace workspace, Stream stream) { grouped_gemm(groups_, workspace, stream); });
  }

  void run_stack(const Call& call, const Tensor& offsets) const {
    const GemmGroup& stack = groups_.at(0);
    call.run(grouped_gemm_workspace_size(stack, offsets), [&](Workspace workspace, Stream stream) {
      grouped_gemm(stack, offsets, workspace, stream);
    });
  }

 private:
  std::vector<GemmGroup> groups_;
};

}  // namespace expertile::python
