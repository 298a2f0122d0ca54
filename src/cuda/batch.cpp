// How experts on a GPU run one batch: its workspace, and its launches.
#include <algorithm>
#include <optional>

#include "cuda/combine.hpp"
#include "cuda/experts.hpp"
#include "cuda/fp8_rows.hpp"

namespace expertile::cuda {
namespace {

using device::Columns;
using device::Schedule;

// A workspace stays under 1 GiB: our own buffers, and those of the API and the router.
constexpr std::int64_t kOurBudget = std::int64_t{800} << 20;
constexpr std::int64_t kOthersBudget = std::int64_t{200} << 20;
/// Each block of the sort counts every slot.
constexpr std::int64_t kMostSlots = 1 << 18;
/// The results of down are most of a workspace. Making them a few columns at a time costs less than
/// taking fewer tokens, whose spans would be shorter and would read all the weights again.
constexpr int kMostPasses = 4;
static_assert(1 + kMostPasses <= SortedSlots::kMostGemms);

/// The padded columns of each of so many passes.
int pass_width(int hidden, int passes) {
  return std::min(round_up(ceil_div(hidden, passes), Columns::kAlignment),
                  Columns{.count = hidden}.padded());
}

const Experts* on_gpu(const ops::ExpertsKernel* experts) {
  return static_cast<const Experts*>(experts);
}

}  // namespace

/// What lies between the two projections.
struct Experts::Rows {
  std::uint16_t* activations;
  std::optional<Fp8Rows> fp8_tokens;
  std::optional<Fp8Rows> fp8_activations;
  float* token_scales = nullptr;  ///< For each row of the activations, if `Rescaled` makes them.

  Rows(Arena& arena, const ops::ExpertsSpec& spec, std::int64_t tokens, std::int64_t rows)
      : activations(arena.take<std::uint16_t>(rows * activation_width(spec))) {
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
  std::size_t start;
  int merged_parts;
  int shared_parts;
  SortedSlots sorted;
  Rows rows;
  std::optional<Rows> shared_rows;  ///< For a shared expert that needs launches of its own.
  std::int64_t least_bytes;         ///< That would do, with the most passes.
  int columns;                      ///< Of a pass.
  std::uint16_t* results;           ///< The slots' rows, then the shared expert's.

  Buffers(Arena& arena, const Experts& experts, std::int64_t tokens, int top_k,
          const Experts* shared)
      : start(arena.bytes_needed()),
        merged_parts(experts.merged_parts(shared)),
        shared_parts(shared == nullptr ? 0 : std::max(merged_parts, 1)),
        sorted(arena, tokens * top_k, experts.spec().experts,
               {static_cast<int>(tokens), merged_parts}),
        rows(arena, experts.spec(), tokens, tokens * (top_k + merged_parts)) {
    if (shared_parts > merged_parts) shared_rows.emplace(arena, shared->spec(), tokens, tokens);
    const auto taken = static_cast<std::int64_t>(arena.bytes_needed() - start);
    const auto hidden = static_cast<int>(experts.spec().hidden);
    const auto bytes_for = [&](int passes) {
      return taken + 2 * tokens * (top_k + shared_parts) * pass_width(hidden, passes);
    };
    least_bytes = bytes_for(kMostPasses);
    // No fewer even if the passes leave some unused, so that a larger batch never needs less.
    const std::int64_t bytes = std::clamp(kOurBudget, least_bytes, bytes_for(1));
    int passes = 1;
    while (bytes_for(passes) > bytes) ++passes;
    columns = pass_width(hidden, passes);
    results = arena.take<std::uint16_t>((bytes - taken) / 2);
  }
};

/// The two projections of a batch's slots, and of `parts` cuts of `common` for every token.
class Experts::Projections {
 public:
  /// Launches all that leads up to down.
  Projections(const Experts& experts, const ops::ExpertsCall& call, const SortedSlots& sorted,
              const Experts* common, int parts, const Rows& rows, Stream stream)
      : stream_(stream) {
    const ops::ExpertsSpec& spec = experts.spec();
    const Plan plan = choose_plan(
        experts.tiles_,
        {gate_up_shape(spec), down_shape(spec), call.tokens, spec.experts, call.top_k, parts},
        experts.gpu_.facts());
    const TilePair& tiles = experts.tiles_[plan.tiles];
    const auto tokens = static_cast<int>(call.tokens);
    const device::ExpertIds ids = ids_of(call, spec.experts);
    const Schedule schedule{.routed = plan.sorts
                                          ? sorted.sort(experts.sort_, ids, tiles.gate_up, stream)
                                          : Schedule::Routed{tokens * call.top_k, ids},
                            .common = {tokens, parts},
                            .pending = call.top_k > 0};
    if (plan.sorts) slot_rows_ = sorted.slot_rows();
    const device::WeightBank none;

    const Kernels& kernels = experts.kernels_for(call.dtype);
    params_ = {.schedule = schedule,
               .columns = {.count = gate_up_shape(spec).rows},
               .handover = {plan.hands_over ? sorted.finished_tiles() : nullptr},
               .banks = {experts.gate_up_.bank(),
                         parts > 0 ? common->gate_up_.bank_cut_by_rows(parts) : none},
               .tokens = call.x,
               .out = rows.activations,
               .weights_read_once = schedule.rows() <= spec.experts * tiles.down.tokens,
               .row_scales = rows.token_scales,
               .biases = static_cast<const float*>(experts.gate_up_biases_.get())};
    if (rows.fp8_tokens) {
      rows.fp8_tokens->fill_with_tokens(kernels.quantize_tokens, call.x, schedule, slot_rows_,
                                        stream);
      params_.tokens = rows.fp8_tokens->bytes();
    }
    if (spec.weights_on_input) {
      weigh_rows(experts.weigh_rows_, spec, call, schedule, slot_rows_, rows.token_scales, stream);
    }
    kernels.gate_up[plan.tiles](params_, stream);

    down_ = &kernels.down[plan.tiles];
    params_.schedule.pending = false;
    if (plan.hands_over)
      params_.handover.awaited_tiles = params_.columns.tiles(tiles.gate_up.rows());
    params_.banks[Schedule::kRoutedBank] = experts.down_.bank();
    if (parts > 0) params_.banks[Schedule::kCommonBank] = common->down_.bank_cut_by_k(parts);
    params_.tokens = rows.activations;
    params_.biases = static_cast<const float*>(experts.down_biases_.get());
    if (rows.fp8_activations) {
      rows.fp8_activations->fill_with_rows(kernels.quantize_activations, rows.activations,
                                           schedule.rows(), stream);
      params_.tokens = rows.fp8_activations->bytes();
      params_.row_scales = rows.fp8_activations->scales();
    }
  }

  /// Null if the slots' rows are in order.
  const int* slot_rows() const { return slot_rows_; }

  void project_down(Columns columns, std::uint16_t* results) {
    if (slot_rows_ != nullptr) ++params_.schedule.routed.claimed_tiles;
    params_.columns = columns;
    params_.out = results;
    (*down_)(params_, stream_);
    params_.handover = {};  // The next pass must wait until these results have been read.
  }

 private:
  Stream stream_;
  const int* slot_rows_ = nullptr;
  const Gemm* down_ = nullptr;
  device::GemmParams params_{};
};

std::int64_t Experts::max_tokens(int top_k, const ExpertsKernel* shared) const {
  constexpr std::int64_t kSample = 1024;
  Arena sample;
  const std::int64_t ours = Buffers(sample, *this, kSample, top_k, on_gpu(shared)).least_bytes;
  // A contiguous copy of the token and its choices, and the router's logits and scores.
  const std::int64_t others =
      2 * spec().hidden + 12L * top_k + 20L * round_up(spec().experts + 1, device::kBandRows);
  return std::min(
      {kOurBudget * kSample / ours, kOthersBudget / others, kMostSlots / std::max(top_k, 1)});
}

void Experts::reserve(Arena& arena, std::int64_t tokens, int top_k,
                      const ExpertsKernel* shared) const {
  Buffers(arena, *this, tokens, top_k, on_gpu(shared));
}

void Experts::run(const ops::ExpertsCall& call, Arena arena, Stream stream) const {
  const Experts* const shared = on_gpu(call.shared);
  const Buffers buffers(arena, *this, call.tokens, call.top_k, shared);
  std::optional<Projections> routed;
  std::optional<Projections> separate;
  if (call.top_k + buffers.merged_parts > 0) {
    routed.emplace(*this, call, buffers.sorted, shared, buffers.merged_parts, buffers.rows, stream);
  }
  const auto hidden = static_cast<int>(spec().hidden);
  for (int first = 0; first < hidden; first += buffers.columns) {
    const Columns columns{first, std::min(buffers.columns, hidden - first)};
    std::uint16_t* const shared_results =
        buffers.results + call.tokens * call.top_k * columns.padded();
    if (routed) routed->project_down(columns, buffers.results);
    if (buffers.shared_rows && !separate) {
      ops::ExpertsCall unrouted = call;
      unrouted.top_k = 0;
      separate.emplace(*shared, unrouted, buffers.sorted, shared, 1, *buffers.shared_rows, stream);
    }
    if (separate) separate->project_down(columns, shared_results);
    combine(kernels_for(call.dtype).combine, spec(), call,
            {.columns = columns,
             .routed = buffers.results,
             .slot_rows = routed ? routed->slot_rows() : nullptr,
             .shared = shared_results,
             .shared_parts = buffers.shared_parts,
             .shared_weights = call.shared_weights},
            stream);
  }
}

}  // namespace expertile::cuda
