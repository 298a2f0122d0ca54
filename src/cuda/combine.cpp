#include "cuda/combine.hpp"

#include <fmt/format.h>

#include "cuda/type_name.hpp"

namespace expertile::cuda {
namespace {

using device::CombineParams;
using device::SlotWeights;
using device::WeighRowsParams;

SlotWeights weights_of(const ops::ExpertsCall& call) {
  if (call.weights_dtype == DType::kBFloat16) return {call.weights, SlotWeights::Type::kBFloat16};
  if (call.weights_dtype == DType::kFloat16) return {call.weights, SlotWeights::Type::kFloat16};
  return {call.weights, SlotWeights::Type::kFloat32};
}

}  // namespace

jit::KernelSource combine_source(DType dtype, std::int64_t hidden) {
  return {"combine", "device/layer/combine.cuh",
          fmt::format("Combine<{}, {}>", type_name(dtype), hidden)};
}

device::ExpertIds ids_of(const ops::ExpertsCall& call, int experts) {
  return {call.ids, call.ids_dtype == DType::kInt64, experts, call.top_k};
}

void combine(const jit::Kernel& kernel, const ops::ExpertsSpec& spec, const ops::ExpertsCall& call,
             const device::ExpertResults& results, Stream stream) {
  const std::int64_t warps = call.tokens * results.columns.tiles(CombineParams::kChannelsPerWarp);
  kernel({.blocks = ceil_div(warps, CombineParams::kThreads / 32),
          .threads = CombineParams::kThreads,
          .overlap_previous = true},
         CombineParams{.ids = ids_of(call, spec.experts),
                       .weights = spec.weights_on_input ? SlotWeights{} : weights_of(call),
                       .results = results,
                       .y = call.y,
                       .tokens = static_cast<int>(call.tokens)},
         stream);
}

jit::KernelSource weigh_rows_source() {
  return {"weigh_rows", "device/layer/weigh_rows.cuh", "WeighRows"};
}

void weigh_rows(const jit::Kernel& kernel, const ops::ExpertsSpec& spec,
                const ops::ExpertsCall& call, const device::Schedule& schedule,
                const int* slot_rows, float* row_scales, Stream stream) {
  kernel({.blocks = ceil_div(schedule.rows(), WeighRowsParams::kThreads),
          .threads = WeighRowsParams::kThreads,
          .overlap_previous = true},
         WeighRowsParams{ids_of(call, spec.experts), weights_of(call), slot_rows,
                         schedule.routed.slots, schedule.rows(), row_scales, spec.fp8},
         stream);
}

}  // namespace expertile::cuda
