#include "cuda/experts.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/check.hpp"
#include "cuda/combine.hpp"
#include "cuda/copy.hpp"
#include "cuda/fp8_rows.hpp"
#include "cuda/upload.hpp"

namespace expertile::cuda {
namespace {

using device::Schedule;
using ops::Encoding;

/// Of what grows with a batch; the API's buffers and the router's come on top, within 1 GiB.
constexpr std::int64_t kWorkspaceBudget = std::int64_t{1000} << 20;
/// Each block of the sort counts every slot.
constexpr std::int64_t kMostSlots = 1 << 18;
/// Each part of a shared expert adds a row of results for every token.
constexpr int kMostMergedParts = 4;

WeightShape gate_up_shape(const ops::ExpertsSpec& spec) {
  return {{spec.gate_up, spec.fp8},
          static_cast<int>(spec.input_matrices() * spec.intermediate),
          static_cast<int>(spec.hidden)};
}

WeightShape down_shape(const ops::ExpertsSpec& spec) {
  return {
      {spec.down, spec.fp8}, static_cast<int>(spec.hidden), static_cast<int>(spec.intermediate)};
}

std::int64_t activation_width(const ops::ExpertsSpec& spec) {
  return round_up(gate_up_shape(spec).rows, device::kBandRows) / spec.input_matrices();
}

std::int64_t result_width(const ops::ExpertsSpec& spec) {
  return round_up(spec.hidden, device::kBandRows);
}

/// The tensor cores take two operands of one type, and only quantised weights are exact in both.
std::vector<DType> token_types(const ops::ExpertsSpec& spec) {
  std::vector<DType> types;
  for (const auto& [dtype, dense] : {std::pair{DType::kBFloat16, Encoding::kBFloat16},
                                     std::pair{DType::kFloat16, Encoding::kFloat16}}) {
    const auto fits = [dense = dense](Encoding stored) {
      return is_quantized(stored) || stored == dense;
    };
    if (fits(spec.gate_up) && fits(spec.down)) types.push_back(dtype);
  }
  require<TypeError>(!types.empty(),
                     "Experts: gate is {} and down is {}, expected on a GPU quantised weights, or "
                     "dense ones that are all bfloat16 or all float16",
                     name_of(spec.gate_up), name_of(spec.down));
  return types;
}

GemmSpec gate_up_spec(const ops::ExpertsSpec& spec, DType dtype, const TilePair& tiles) {
  return {GemmRole::kGateUp,    gate_up_shape(spec),        dtype,
          tiles.gate_up,        &spec.activation.formula(), spec.gate_up_biases,
          spec.weights_on_input};
}

GemmSpec down_spec(const ops::ExpertsSpec& spec, DType dtype, const TilePair& tiles) {
  return {GemmRole::kDown, down_shape(spec), dtype, tiles.down, nullptr, spec.down_biases};
}

jit::KernelSource quantize_tokens_source(const ops::ExpertsSpec& spec, DType dtype) {
  return quantize_rows_source(dtype, spec.hidden, spec.hidden);
}

jit::KernelSource quantize_activations_source(const ops::ExpertsSpec& spec) {
  return quantize_rows_source(DType::kBFloat16, spec.intermediate, activation_width(spec));
}

PackedWeights pack_gate_up(const jit::Gpu& gpu, const ops::ExpertsSpec& spec,
                           const ops::ExpertMatrices& matrices, Stream stream) {
  const std::array<PackedWeights::Part, 2> parts{{{"gate", matrices.gate}, {"up", matrices.up}}};
  return {gpu, gate_up_shape(spec), std::span(parts).last(spec.input_matrices()), stream};
}

std::shared_ptr<void> pack_biases(const jit::Gpu& gpu, std::span<const float> biases, int experts,
                                  int parts, const WeightShape& shape, Stream stream) {
  return upload(
      gpu, ops::deal_biases(biases, experts, parts, 1, round_up(shape.rows, device::kBandRows)),
      stream);
}

const Experts* on_gpu(const ops::ExpertsKernel* experts) {
  return static_cast<const Experts*>(experts);
}

}  // namespace

/// What the two projections write.
struct Experts::Rows {
  std::uint16_t* activations;
  std::uint16_t* results;
  std::optional<Fp8Rows> fp8_tokens;
  std::optional<Fp8Rows> fp8_activations;
  float* token_scales = nullptr;  ///< For each row of the activations, if `Rescaled` makes them.

  Rows(Arena& arena, const ops::ExpertsSpec& spec, std::int64_t tokens, std::int64_t rows)
      : activations(arena.take<std::uint16_t>(rows * activation_width(spec))),
        results(arena.take<std::uint16_t>(rows * result_width(spec))) {
    if (!spec.fp8) {
      if (spec.weights_on_input) token_scales = arena.take<float>(rows);
      return;
    }
    fp8_tokens.emplace(arena, tokens, spec.hidden, rows);
    fp8_activations.emplace(arena, rows, spec.intermediate, rows);
    token_scales = fp8_tokens->scales();
  }
};

struct Experts::Buffers {
  int merged_parts;
  SortedSlots sorted;
  Rows rows;
  std::optional<Rows> shared_rows;  ///< For a shared expert that needs launches of its own.

  Buffers(Arena& arena, const Experts& experts, std::int64_t tokens, int top_k,
          const Experts* shared)
      : merged_parts(experts.merged_parts(shared)),
        sorted(arena, tokens * top_k, experts.spec().experts),
        rows(arena, experts.spec(), tokens, tokens * (top_k + merged_parts)) {
    if (shared != nullptr && merged_parts == 0)
      shared_rows.emplace(arena, shared->spec(), tokens, tokens);
  }
};

std::vector<TilePair> Experts::default_tiles(const ops::ExpertsSpec& spec,
                                             const jit::GpuFacts& gpu) {
  require(!spec.fp8 || gpu.runs_wgmma(),
          "Experts: activations is \"fp8\" on the portable kernels of {}, expected Hopper's",
          gpu.name);
  return candidate_tiles(gate_up_shape(spec), down_shape(spec), gpu);
}

std::vector<jit::KernelSource> Experts::sources(const ops::ExpertsSpec& spec,
                                                std::span<const TilePair> tiles) {
  std::vector<jit::KernelSource> all{sort_source(), copy_source(),
                                     PackedWeights::source(gate_up_shape(spec)),
                                     PackedWeights::source(down_shape(spec))};
  if (spec.weights_on_input) all.push_back(weigh_rows_source());
  if (spec.fp8) all.push_back(quantize_activations_source(spec));
  for (const DType dtype : token_types(spec)) {
    all.push_back(combine_source(dtype, spec.hidden));
    if (spec.fp8) all.push_back(quantize_tokens_source(spec, dtype));
  }
  for (const TilePair& pair : tiles) {
    for (const DType dtype : token_types(spec)) {
      all.push_back(down_spec(spec, dtype, pair).source());
      all.push_back(gate_up_spec(spec, dtype, pair).source());
    }
  }
  std::ranges::reverse(all);  // The slowest to compile start first.
  return all;
}

Experts::Experts(const jit::Gpu& gpu, const ops::ExpertsSpec& spec,
                 const ops::ExpertMatrices& matrices, std::vector<TilePair> tiles, Stream stream)
    : ExpertsKernel(spec),
      gpu_(gpu),
      tiles_(std::move(tiles)),
      kernels_(load_kernels()),
      sort_(gpu, sort_source()),
      weigh_rows_(spec.weights_on_input ? jit::Kernel(gpu, weigh_rows_source()) : jit::Kernel()),
      gate_up_(pack_gate_up(gpu, spec, matrices, stream)),
      down_(gpu, down_shape(spec), std::array<PackedWeights::Part, 1>{{{"down", matrices.down}}},
            stream),
      gate_up_biases_(pack_biases(gpu, matrices.gate_up_biases, spec.experts, spec.input_matrices(),
                                  gate_up_shape(spec), stream)),
      down_biases_(
          pack_biases(gpu, matrices.down_biases, spec.experts, 1, down_shape(spec), stream)) {}

std::vector<Experts::Kernels> Experts::load_kernels() const {
  jit::preload(gpu_, sources(spec(), tiles_));
  std::vector<Kernels> all;
  for (const DType dtype : token_types(spec())) {
    Kernels kernels{dtype, {}, {}, jit::Kernel(gpu_, combine_source(dtype, spec().hidden))};
    for (const TilePair& pair : tiles_) {
      kernels.gate_up.emplace_back(gpu_, gate_up_spec(spec(), dtype, pair));
      kernels.down.emplace_back(gpu_, down_spec(spec(), dtype, pair));
    }
    if (spec().fp8) {
      kernels.quantize_tokens = {gpu_, quantize_tokens_source(spec(), dtype)};
      kernels.quantize_activations = {gpu_, quantize_activations_source(spec())};
    }
    all.push_back(std::move(kernels));
  }
  return all;
}

const Experts::Kernels& Experts::kernels_for(DType dtype) const {
  return *std::ranges::find(kernels_, dtype, &Kernels::dtype);
}

std::size_t Experts::weight_bytes() const { return gate_up_.bytes() + down_.bytes(); }

void Experts::check_token_type(std::string_view operation, DType dtype) const {
  if (dtype == DType::kFloat16) {
    gate_up_.check_float16(operation, "x");
    down_.check_float16(operation, "x");
  }
  if (std::ranges::find(kernels_, dtype, &Kernels::dtype) != kernels_.end()) return;
  fail<TypeError>("{}: x is {}, expected {} for these weights on a GPU", operation, dtype,
                  fmt::join(token_types(spec()), " or "));
}

int Experts::merged_parts(const Experts* shared) const {
  if (shared == nullptr) return 0;
  const ops::ExpertsSpec& ours = spec();
  const ops::ExpertsSpec& theirs = shared->spec();
  const bool alike = theirs.gate_up == ours.gate_up && theirs.down == ours.down &&
                     theirs.activation == ours.activation && theirs.fp8 == ours.fp8;
  const auto biased = [](const ops::ExpertsSpec& spec) {
    return spec.gate_up_biases || spec.down_biases;
  };
  if (biased(ours) || biased(theirs)) return 0;
  const std::int64_t parts = theirs.intermediate / ours.intermediate;
  const int cut = ours.down == Encoding::kFp8 ? scale_block(ours.down).columns
                                              : down_shape(ours).format.depth();
  const bool cuts_cleanly = parts * ours.intermediate == theirs.intermediate &&
                            (parts == 1 || (ours.intermediate % cut == 0 &&
                                            gate_up_shape(ours).rows % device::kBandRows == 0));
  return alike && cuts_cleanly && parts <= kMostMergedParts ? static_cast<int>(parts) : 0;
}

std::int64_t Experts::max_tokens(int top_k, const ExpertsKernel* shared) const {
  constexpr std::int64_t kSample = 1024;
  Arena sample;
  reserve(sample, kSample, top_k, shared);
  // Beside ours: a contiguous copy of the token and its choices, and the router's logits and
  // scores.
  const std::int64_t others =
      2 * spec().hidden + 12L * top_k + 16L * round_up(spec().experts, device::kBandRows);
  const auto token_bytes = static_cast<std::int64_t>(sample.bytes_needed()) / kSample + others;
  return std::min(kWorkspaceBudget / token_bytes, kMostSlots / std::max(top_k, 1));
}

void Experts::reserve(Arena& arena, std::int64_t tokens, int top_k,
                      const ExpertsKernel* shared) const {
  Buffers(arena, *this, tokens, top_k, on_gpu(shared));
}

void Experts::run(const ops::ExpertsCall& call, Arena arena, Stream stream) const {
  const Experts* const shared = on_gpu(call.shared);
  const Buffers buffers(arena, *this, call.tokens, call.top_k, shared);
  device::ExpertResults results{
      .routed = buffers.rows.results,
      .slot_rows =
          project(call, buffers.sorted, shared, buffers.merged_parts, buffers.rows, stream),
      .shared = buffers.rows.results + call.tokens * call.top_k * result_width(spec()),
      .shared_parts = buffers.merged_parts,
      .shared_weights = call.shared_weights};
  if (buffers.shared_rows) {
    ops::ExpertsCall unrouted = call;
    unrouted.top_k = 0;
    shared->project(unrouted, buffers.sorted, shared, 1, *buffers.shared_rows, stream);
    results.shared = buffers.shared_rows->results;
    results.shared_parts = 1;
  }
  combine(kernels_for(call.dtype).combine, spec(), call, results, stream);
}

const int* Experts::project(const ops::ExpertsCall& call, const SortedSlots& sorted,
                            const Experts* common, int parts, const Rows& rows,
                            Stream stream) const {
  if (call.top_k + parts == 0) return nullptr;
  const Plan plan = choose_plan(
      tiles_,
      {gate_up_shape(spec()), down_shape(spec()), call.tokens, spec().experts, call.top_k, parts},
      gpu_.facts());
  const device::TileConfig& config = tiles_[plan.tiles].gate_up;
  const auto tokens = static_cast<int>(call.tokens);
  const device::ExpertIds ids = ids_of(call, spec().experts);
  Schedule schedule{.routed = plan.sorts ? sorted.sort(sort_, ids, config, stream)
                                         : Schedule::Routed{tokens * call.top_k, ids},
                    .common = {tokens, parts},
                    .pending = call.top_k > 0};
  const bool read_once = schedule.rows() <= spec().experts * config.tokens;
  const device::WeightBank none;

  const Kernels& kernels = kernels_for(call.dtype);
  const int* const slot_rows = plan.sorts ? sorted.slot_rows() : nullptr;
  device::GemmParams params{
      schedule,
      {gate_up_.bank(), parts > 0 ? common->gate_up_.bank_cut_by_rows(parts) : none},
      call.x,
      rows.activations,
      read_once,
      rows.token_scales,
      static_cast<const float*>(gate_up_biases_.get())};
  if (rows.fp8_tokens) {
    rows.fp8_tokens->fill_with_tokens(kernels.quantize_tokens, call.x, schedule, slot_rows, stream);
    params.tokens = rows.fp8_tokens->bytes();
  }
  if (spec().weights_on_input) {
    weigh_rows(weigh_rows_, spec(), call, schedule, slot_rows, rows.token_scales, stream);
  }
  kernels.gate_up[plan.tiles](params, stream);

  schedule.pending = false;
  if (plan.sorts) ++schedule.routed.claimed_tiles;
  params = {schedule,
            {down_.bank(), parts > 0 ? common->down_.bank_cut_by_k(parts) : none},
            rows.activations,
            rows.results,
            read_once,
            nullptr,
            static_cast<const float*>(down_biases_.get())};
  if (rows.fp8_activations) {
    rows.fp8_activations->fill_with_rows(kernels.quantize_activations, rows.activations,
                                         schedule.rows(), stream);
    params.tokens = rows.fp8_activations->bytes();
    params.row_scales = rows.fp8_activations->scales();
  }
  kernels.down[plan.tiles](params, stream);
  return slot_rows;
}

}  // namespace expertile::cuda
