#include "cuda/route.hpp"

#include <algorithm>
#include <tuple>

#include "base/check.hpp"
#include "cuda/kernel_sets.hpp"
#include "cuda/type_name.hpp"
#include "cuda/upload.hpp"
#include "device/route/params.hpp"
#include "tile/formula.hpp"

namespace expertile::cuda {
namespace {

using device::RouteParams;
using device::RouteShape;

static_assert(kMaxExperts <= device::kBalanceThreads);

/// Up to here, a token gets as many lanes as shorten its path. Beyond, it gets half as many, which
/// do less work in all. Both give the same bits.
constexpr std::int64_t kFewTokens = 1024;

RouteShape shape_for(int experts, const Routing& routing, bool many_tokens) {
  const int items = device::kRunItems * (many_tokens ? 2 : 1);
  const int run_lanes = device::run_lanes_for(routing.top_k);
  const bool drops_groups = routing.top_groups < routing.groups;
  return {.experts = experts,
          .groups = drops_groups ? routing.groups : 1,
          .groups_by_top2 = drops_groups && routing.group_rank == GroupRank::kTop2,
          .run_lanes = run_lanes,
          .team_lanes = std::clamp(device::power_of_two_from(ceil_div(experts, items)), run_lanes,
                                   device::kWarpLanes)};
}

struct RouteTypes {
  DType logits;
  DType input;  ///< What precision="input" rounds to.
  std::optional<DType> bias;
};

jit::KernelSource source_for(const RouteShape& shape, const Routing& routing,
                             const RouteTypes& types, const device::RouteExtras& extras = {}) {
  const DType rounded = routing.precision == Precision::kInput ? types.input : DType::kFloat32;
  return {"route", "device/route/route.cuh",
          fmt::format("Route<RouteShape{{{}, {}, {}, {}, {}}}, Score, {}, {}, {}, "
                      "RouteExtras{{{}, {}, {}, {}}}>",
                      shape.experts, shape.groups, shape.groups_by_top2, shape.run_lanes,
                      shape.team_lanes, type_name(types.logits), type_name(rounded),
                      types.bias ? type_name(*types.bias) : "void", extras.logit_bias,
                      extras.expert_scales, extras.expert_table, extras.shared_gate),
          routing.score.formula(shape.experts)
              .cuda_struct("Score", fmt::format("  static constexpr float kTailRate = {};\n",
                                                ops::tail_rate(routing.score)))};
}

jit::KernelSource layer_source(const ops::SelectorSpec& spec, bool many_tokens, bool bfloat16) {
  return source_for(shape_for(spec.experts, spec.routing, many_tokens), spec.routing,
                    {.logits = DType::kFloat32,
                     .input = bfloat16 ? DType::kBFloat16 : DType::kFloat16,
                     .bias = spec.bias.empty() ? std::nullopt : std::optional(DType::kFloat32)},
                    {.logit_bias = !spec.logit_bias.empty(),
                     .expert_scales = !spec.expert_scales.empty(),
                     .expert_table = !spec.expert_table.empty(),
                     .shared_gate = spec.gates_shared});
}

jit::KernelSource balance_source() { return {"balance", "device/route/balance.cuh", "Balance"}; }

/// Few tokens are spread over this many blocks, so that every multiprocessor loads logits.
int spread_blocks(int multiprocessors) { return 2 * multiprocessors; }

int tokens_per_block(const RouteShape& shape, std::int64_t tokens, int multiprocessors) {
  return static_cast<int>(std::clamp<std::int64_t>(ceil_div(tokens, spread_blocks(multiprocessors)),
                                                   1, shape.max_tokens_per_block()));
}

/// Completes `params` and launches. Returns the number of blocks.
std::int64_t launch(const jit::Kernel& kernel, const RouteShape& shape, const Routing& routing,
                    RouteParams params, int multiprocessors, Stream stream) {
  params.tokens_per_block = tokens_per_block(shape, params.tokens, multiprocessors);
  params.top_k = routing.top_k;
  params.top_groups = routing.top_groups;
  params.renormalize = routing.renormalize;
  params.scale = routing.scale;
  const std::int64_t blocks = ceil_div(params.tokens, params.tokens_per_block);
  if (blocks > 0) {
    kernel({.blocks = blocks, .threads = device::kRouteThreads, .overlap_previous = true}, params,
           stream);
  }
  return blocks;
}

}  // namespace

std::vector<jit::KernelSource> Selector::sources(const ops::SelectorSpec& spec) {
  std::vector all{balance_source()};
  for (const bool many_tokens : {false, true}) {
    for (const bool bfloat16 : {false, true}) {
      jit::KernelSource source = layer_source(spec, many_tokens, bfloat16);
      if (std::ranges::count(all, source.type, &jit::KernelSource::type) == 0) {
        all.push_back(std::move(source));
      }
    }
  }
  return all;
}

Selector::Selector(const jit::Gpu& gpu, const ops::SelectorSpec& spec, Stream stream)
    : experts_(spec.experts),
      routing_(spec.routing),
      multiprocessors_(gpu.facts().multiprocessors),
      bias_(upload(gpu, spec.bias, stream)),
      logit_bias_(upload(gpu, spec.logit_bias, stream)),
      expert_scales_(upload(gpu, spec.expert_scales, stream)),
      expert_table_(upload(gpu, spec.expert_table, stream)),
      table_rows_(std::ssize(spec.expert_table) / routing_.top_k) {
  jit::preload(gpu, sources(spec));
  balance_ = {gpu, balance_source()};
  for (const bool many_tokens : {false, true}) {
    for (const bool bfloat16 : {false, true}) {
      kernels_[many_tokens][bfloat16] = {gpu, layer_source(spec, many_tokens, bfloat16)};
    }
  }
}

void Selector::reserve(Arena& arena, std::int64_t tokens) const {
  // The shape for few tokens has the smaller blocks.
  const int full_block = shape_for(experts_, routing_, false).max_tokens_per_block();
  const std::int64_t spread = std::min<std::int64_t>(tokens, spread_blocks(multiprocessors_));
  arena.take<float>(std::max(spread, ceil_div(tokens, full_block)) * experts_);
}

void Selector::run(const LogitParts& logits, const ops::RouterCall& call, Arena arena,
                   Stream stream) const {
  const bool many_tokens = call.tokens > kFewTokens;
  RouteParams params{};
  params.logits = logits.data;
  params.part_stride = logits.part_stride;
  params.row_stride = logits.row_stride;
  params.stride = 1;
  params.parts = logits.parts;
  params.tokens = call.tokens;
  params.bias = bias_.get();
  params.bias_stride = 1;
  params.ids = call.ids;
  params.weights = call.weights;
  params.logit_bias = static_cast<const float*>(logit_bias_.get());
  params.expert_scales = static_cast<const float*>(expert_scales_.get());
  params.expert_table = static_cast<const std::int32_t*>(expert_table_.get());
  params.table_rows = table_rows_;
  params.token_ids = call.token_ids;
  params.wide_token_ids = call.token_ids_dtype == DType::kInt64;
  params.shared_weights = call.shared_weights;
  // The only buffer, and so it runs to the end of what was reserved.
  if (call.statistics) params.block_shares = arena.take<float>(0);
  const std::int64_t blocks = launch(kernels_[many_tokens][call.dtype == DType::kBFloat16],
                                     shape_for(experts_, routing_, many_tokens), routing_, params,
                                     multiprocessors_, stream);
  if (!call.statistics) return;

  balance_({.threads = device::kBalanceThreads, .overlap_previous = true},
           device::BalanceParams{.ids = call.ids,
                                 .block_shares = params.block_shares,
                                 .blocks = blocks,
                                 .tokens = call.tokens,
                                 .tokens_before = call.statistics->tokens_before,
                                 .experts = experts_,
                                 .top_k = routing_.top_k,
                                 .tokens_per_expert = call.statistics->tokens_per_expert,
                                 .score_sums = call.statistics->score_sums,
                                 .balance_loss = call.statistics->balance_loss},
           stream);
}

std::vector<jit::KernelSource> route_sources(int experts, const Routing& routing, DType logits,
                                             std::optional<DType> bias) {
  const RouteTypes types{.logits = logits, .input = logits, .bias = bias};
  return {source_for(shape_for(experts, routing, false), routing, types),
          source_for(shape_for(experts, routing, true), routing, types)};
}

void route(const jit::Gpu& gpu, const Tensor& logits, const Routing& routing,
           const std::optional<Tensor>& bias, const Tensor& ids, const Tensor& weights,
           Stream stream) {
  RouteParams params{};
  params.logits = logits.data();
  params.row_stride = logits.strides()[0];
  params.stride = logits.strides()[1];
  params.parts = 1;
  params.tokens = logits.shape()[0];
  params.bias = bias ? bias->data() : nullptr;
  params.bias_stride = bias ? bias->strides()[0] : 0;
  params.ids = ids.data_as<std::int32_t>();
  params.weights = weights.data_as<float>();

  const auto experts = static_cast<int>(logits.shape()[1]);
  const bool many_tokens = params.tokens > kFewTokens;
  const auto bias_type = bias ? std::optional(bias->dtype()) : std::nullopt;
  auto key =
      std::tuple(experts, device::run_lanes_for(routing.top_k), routing.groups, routing.top_groups,
                 routing.group_rank, routing.score.kind(), &routing.score.formula(experts),
                 routing.precision, logits.dtype(), bias_type);
  static KernelSets<decltype(key)> loaded;
  const std::vector<jit::Kernel>& kernels = loaded.get(
      gpu, key, [&] { return route_sources(experts, routing, logits.dtype(), bias_type); });
  launch(kernels[many_tokens], shape_for(experts, routing, many_tokens), routing, params,
         gpu.facts().multiprocessors, stream);
}

}  // namespace expertile::cuda
