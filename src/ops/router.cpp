#include "ops/router.hpp"

#include <cmath>
#include <cstring>

#include "base/check.hpp"
#include "base/names.hpp"
#include "ops/argument.hpp"
#include "ops/floats.hpp"

namespace expertile {
namespace {

constexpr Names<GroupRank, 2> kGroupRanks{"Routing: group_rank", {"top2", "max"}};
constexpr Names<Precision, 2> kPrecisions{"Routing: precision", {"float32", "input"}};

std::vector<std::int32_t> checked_table(const Tensor& table, int experts, int top_k,
                                        Stream stream) {
  ops::Argument("MoE", "expert_table", table)
      .of({DType::kInt32, DType::kInt64})
      .shaped(table.rank() == 2 && table.shape()[0] > 0 && table.shape()[1] == top_k,
              fmt::format("[V, {}]", top_k))
      .aligned();
  const Tensor host = table.to(Device::cpu(), stream);
  std::vector<std::int32_t> ids(host.size());
  for (std::int64_t i = 0; i < host.size(); ++i) {
    const std::int64_t id = host.dtype() == DType::kInt64 ? host.data_as<std::int64_t>()[i]
                                                          : host.data_as<std::int32_t>()[i];
    require(id >= 0 && id < experts, "MoE: row {} of expert_table holds {}, expected 0 to {}",
            i / top_k, id, experts - 1);
    ids[i] = static_cast<std::int32_t>(id);
  }
  return ids;
}

/// `matrix` with `row` below it. Both are on the host, and contiguous.
Tensor with_row(const Tensor& matrix, const Tensor& row) {
  const bool alike = matrix.dtype() == row.dtype();
  Tensor joined = Tensor::empty(alike ? row.dtype() : DType::kFloat32,
                                {matrix.shape()[0] + 1, matrix.shape()[1]});
  auto* to = joined.data_as<std::byte>();
  for (const Tensor* part : {&matrix, &row}) {
    const std::size_t bytes = part->size() * size_of(joined.dtype());
    std::memcpy(to, alike ? part->data() : ops::floats_of(*part).data(), bytes);
    to += bytes;
  }
  return joined;
}

}  // namespace

GroupRank parse_group_rank(std::string_view text) { return kGroupRanks.parse(text); }
std::string_view name_of(GroupRank rank) { return kGroupRanks[rank]; }
Precision parse_precision(std::string_view text) { return kPrecisions.parse(text); }
std::string_view name_of(Precision precision) { return kPrecisions[precision]; }

void Routing::validate() const {
  require(top_k >= 1 && top_k <= kMaxTopK, "Routing: top_k is {}, expected 1 to {}", top_k,
          kMaxTopK);
  require(std::isfinite(scale), "Routing: scale is {}, expected a finite number", scale);
  require(groups >= 1 && groups <= kMaxExperts, "Routing: groups is {}, expected 1 to {}", groups,
          kMaxExperts);
  require(top_groups >= 1 && top_groups <= groups,
          "Routing: top_groups is {}, expected 1 to groups ({})", top_groups, groups);
}

void ops::check_routing(std::string_view operation, const Routing& routing, std::int64_t experts,
                        std::string_view bias_name, const std::optional<Tensor>& bias) {
  routing.validate();
  require(experts >= 1 && experts <= kMaxExperts, "{}: there are {} experts, expected 1 to {}",
          operation, experts, kMaxExperts);
  require(experts % routing.groups == 0, "{}: groups is {}, expected a divisor of the {} experts",
          operation, routing.groups, experts);
  const std::int64_t eligible = experts / routing.groups * routing.top_groups;
  require(routing.top_k <= eligible,
          "{}: top_k is {}, expected at most the {} experts that can be chosen", operation,
          routing.top_k, eligible);
  if (bias) Argument(operation, bias_name, *bias).floating().shaped({experts});
  routing.score.formula(static_cast<int>(experts));
}

ops::RouterSpec ops::describe_router(const Tensor& weight, const std::optional<Tensor>& bias,
                                     const RouterExtras& extras, const Routing& routing,
                                     const ExpertsSpec& experts, Stream stream) {
  const int count = experts.experts;
  Argument("MoE", "router_weight", weight).floating().shaped({count, experts.hidden});
  check_routing("MoE", routing, count, "router_bias", bias);
  const auto floats = [&](std::string_view name, const std::optional<Tensor>& vector) {
    if (!vector) return std::vector<float>();
    Argument("MoE", name, *vector).floating().shaped({count});
    return floats_of(*vector, stream);
  };
  RouterSpec spec{.weight = weight.to(Device::cpu(), stream),
                  .selector = {.experts = count,
                               .routing = routing,
                               .bias = floats("router_bias", bias),
                               .logit_bias = floats("logit_bias", extras.logit_bias),
                               .expert_scales = floats("expert_scales", extras.expert_scales),
                               .gates_shared = extras.shared_gate.has_value()},
                  .batch_invariant = experts.batch_invariant};
  if (extras.expert_table) {
    spec.selector.expert_table = checked_table(*extras.expert_table, count, routing.top_k, stream);
  }
  if (const auto& gate = extras.shared_gate) {
    Argument("MoE", "shared_gate", *gate)
        .floating()
        .shaped(gate->shape() == Shape{experts.hidden} || gate->shape() == Shape{1, experts.hidden},
                fmt::format("[{}]", experts.hidden));
    spec.weight = with_row(spec.weight, gate->to(Device::cpu(), stream));
  }
  return spec;
}

}  // namespace expertile
