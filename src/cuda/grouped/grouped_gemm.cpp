#include "cuda/grouped/grouped_gemm.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

#include "cuda/copy.hpp"
#include "cuda/gemm/weights.hpp"
#include "cuda/grouped/maps.hpp"
#include "cuda/grouped/operands.hpp"
#include "cuda/kernel_sets.hpp"
#include "cuda/type_name.hpp"
#include "device/gemm/spans.hpp"

namespace expertile::cuda {
namespace {

using device::GroupedParams;
using device::PrepareParams;
using ops::Encoding;

/// What the tensor cores multiply. Quantised values are exact in either type: packed ones decode
/// faster to bfloat16, and those as stored to float16.
DType element_type(const ops::GroupedGemmCall& call) {
  const bool half = call.a == Encoding::kFloat16 || call.b == Encoding::kFloat16 ||
                    (call.a == Encoding::kNvfp4 && call.b == Encoding::kNvfp4 && !call.b_packed);
  return half ? DType::kFloat16 : DType::kBFloat16;
}

std::int64_t product_count(const ops::GroupedGemmCall& call) {
  std::int64_t count = 0;
  for (const GemmGroup& group : call.groups) {
    if (group.out.size() > 0) count += group.out.shape().without_last(2).product();
  }
  return count;
}

/// Calls `visit` with each group that has results, once `stager` has seen its arrays.
template <class Visit>
void for_each_batch(const ops::GroupedGemmCall& call, Stager& stager, Visit visit) {
  for (const GemmGroup& group : call.groups) {
    if (group.out.size() > 0) visit(GroupBatch(call, group, stager));
  }
}

/// The GEMM's arguments, but for its groups, with its own part of the workspace.
GroupedParams start_params(const ops::GroupedGemmCall& call, const GroupedPlan& plan,
                           Arena& arena) {
  const std::int64_t products = product_count(call);
  GroupedParams params{};
  params.groups = static_cast<int>(call.offsets != nullptr ? call.offsets->size() : products);
  params.span_rows = plan.span_rows;
  params.weights_read_once = plan.weights_read_once;
  if (products > GroupedParams::kInlineGroups)
    params.table = arena.take<device::GroupRecord>(products);
  if (plan.dealing != Dealing::kInTurn) params.counters = arena.take<device::Counters>(1);
  if (plan.dealing == Dealing::kSplit) {
    params.saved_sums =
        arena.take<float>(std::int64_t{plan.blocks} * plan.tile.rows() * plan.tile.tokens);
  }
  return params;
}

/// Collects groups, and launches the preparing kernel for as many at a time as it can take.
class Preparer {
 public:
  Preparer(const jit::Kernel& kernel, const GroupedParams& gemm, Stream stream)
      : kernel_(kernel), stream_(stream) {
    params_.table = gemm.table;
    params_.counters = gemm.counters;
  }

  void add(const device::GroupRecord& record) {
    if (params_.count == GroupedParams::kInlineGroups) flush();
    params_.first_blocks[params_.count] = static_cast<int>(blocks_);
    params_.records[params_.count++] = record;
    const device::Group& group = record.group;
    if (group.arranged == nullptr) return;
    blocks_ += std::int64_t{ceil_div(group.m, PrepareParams::kRows)} *
               ceil_div(group.k, PrepareParams::kBlocks * device::kBlockK);
  }

  void flush() {
    if (blocks_ > 0 || params_.table != nullptr || params_.counters != nullptr) {
      kernel_({.blocks = std::max<std::int64_t>(blocks_, 1),
               .threads = PrepareParams::kThreads,
               .overlap_previous = true},
              params_, stream_);
    }
    if (params_.table != nullptr) params_.table += params_.count;
    params_.counters = nullptr;
    params_.count = 0;
    blocks_ = 0;
  }

 private:
  const jit::Kernel& kernel_;
  Stream stream_;
  PrepareParams params_{};
  std::int64_t blocks_ = 0;
};

/// So that short tiles fill the gaps at the end.
void longest_tiles_first(std::span<device::GroupRecord> records, const GroupedPlan& plan) {
  std::ranges::sort(records, std::greater(), [&](const device::GroupRecord& record) {
    const device::Group& group = record.group;
    return group.k * device::stage_cost(group.m / device::span_count(group.m, plan.span_rows));
  });
}

void run(const jit::Gpu& gpu, const ops::GroupedGemmCall& call, const GroupedPlan& plan,
         const jit::Kernel& prepare, const jit::Kernel& multiply, Arena arena, Stream stream) {
  GroupedParams params = start_params(call, plan, arena);
  Arena same_buffers = arena;
  Stager inputs(gpu, Stager::Phase::kCopyInputs, arena, stream);
  Preparer preparer(prepare, params, stream);
  device::GroupRecord* inlined = params.inlined;
  for_each_batch(call, inputs, [&](const GroupBatch& batch) {
    if (call.offsets != nullptr) params.stack = batch.stack(*call.offsets);
    for (std::int64_t i = 0; i < batch.size(); ++i) {
      device::GroupRecord record{.maps = {}, .group = batch[i]};
      if (plan.tile.on_hopper()) add_maps(gpu, call, plan, params.stack, record);
      preparer.add(record);
      if (params.table == nullptr) *inlined++ = record;
    }
  });
  preparer.flush();
  if (plan.dealing != Dealing::kSplit)
    longest_tiles_first(std::span(params.inlined, inlined), plan);
  multiply(gemm_launch(plan.tile, call.b, plan.blocks), params, stream);

  if (!inputs.has_staged_outputs()) return;
  Stager outputs(gpu, Stager::Phase::kCopyOutputs, same_buffers, stream);
  for_each_batch(call, outputs, [](const GroupBatch& /*batch*/) {});
}

}  // namespace

jit::KernelSource grouped_gemm_source(const ops::GroupedGemmCall& call,
                                      const device::TileConfig& tile) {
  return {"grouped_gemm", "device/grouped/products.cuh",
          fmt::format("Gemm<Products<{}, {}{}, {}Operand, {}>>", source_of(tile),
                      call.b_packed ? "" : "Stored", unit_type(call.b, element_type(call)),
                      call.b_packed ? "Packed" : "Stored", type_name(call.out))};
}

jit::KernelSource prepare_source(const ops::GroupedGemmCall& call) {
  return {"prepare", "device/grouped/prepare.cuh",
          fmt::format("Prepare<{}, {}, {}>", type_name(element_type(call)),
                      call.a == Encoding::kNvfp4, call.b == Encoding::kNvfp4 && !call.b_packed)};
}

std::size_t grouped_gemm_workspace_size(const jit::Gpu& gpu, const ops::GroupedGemmCall& call,
                                        const GroupedPlan& plan) {
  Arena arena;
  start_params(call, plan, arena);
  Stager stager(gpu, Stager::Phase::kMeasure, arena, {});
  for_each_batch(call, stager, [](const GroupBatch& /*batch*/) {});
  return arena.bytes_needed();
}

std::size_t grouped_gemm_workspace_size(const jit::Gpu& gpu, const ops::GroupedGemmCall& call) {
  return grouped_gemm_workspace_size(gpu, call, plan_grouped_gemm(call, gpu.facts()));
}

void grouped_gemm(const jit::Gpu& gpu, const ops::GroupedGemmCall& call, const GroupedPlan& plan,
                  Arena arena, Stream stream) {
  run(gpu, call, plan, jit::Kernel(gpu, prepare_source(call)),
      jit::Kernel(gpu, grouped_gemm_source(call, plan.tile)), arena, stream);
}

void grouped_gemm(const jit::Gpu& gpu, const ops::GroupedGemmCall& call, Arena arena,
                  Stream stream) {
  static KernelSets<std::tuple<Encoding, ops::Packing, bool, DType>> sets;
  const auto tiles = grouped_tiles(call.b, call.b_packed, gpu.facts());
  const auto& kernels = sets.get(gpu, {call.a, call.b, call.b_packed, call.out}, [&] {
    std::vector<jit::KernelSource> sources;
    for (const device::TileConfig& tile : tiles) sources.push_back(grouped_gemm_source(call, tile));
    sources.insert(sources.end(), {prepare_source(call), copy_source()});
    return sources;
  });
  const GroupedPlan plan = plan_grouped_gemm(call, gpu.facts());
  run(gpu, call, plan, kernels[tiles.size()],
      kernels[std::ranges::find(tiles, plan.tile) - tiles.begin()], arena, stream);
}

}  // namespace expertile::cuda
