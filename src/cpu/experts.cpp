// A call sorts its choices and converts its tokens, and then threads share two stages:
//
//   activate   a task takes a group of rows through some panels of gate and up
//   combine    a task owns some columns of y, and takes every group through those panels of down
//
// An element of y so has one owner, which adds its experts in rising order and the shared one last.
// The number of threads changes no bit of it, and the rest of the batch does so only by calling
// for the matrix unit, which batch-invariant experts never use.
#include "cpu/experts.hpp"

#include <omp.h>

#include <algorithm>
#include <optional>

#include "base/check.hpp"
#include "cpu/assignment.hpp"
#include "cpu/evaluator.hpp"
#include "cpu/operand.hpp"

namespace expertile::cpu {
namespace {

/// Long runs stream their weights best, but each thread needs several tasks to even out the load.
/// `copies` is the number of tasks that each run gives.
Runs runs_of(std::int64_t panels, std::int64_t copies) {
  constexpr std::int64_t kTasksPerThread = 8;
  return {panels, std::min(panels, ceil_div(kTasksPerThread * omp_get_num_threads(), copies))};
}

/// One projection's biases, in the order of its panels' rows.
class Biases {
 public:
  Biases(std::span<const float> biases, int experts, int parts, int lanes, const Panels& panels)
      : panel_rows_(kPanelStrips * lanes),
        panels_(panels.count()),
        values_(ops::deal_biases(biases, experts, parts, lanes, panels_ * panel_rows_)) {}

  /// Null if there are none.
  const float* of(int expert, std::int64_t panel, int first_row = 0) const {
    return values_.empty() ? nullptr
                           : &values_[(expert * panels_ + panel) * panel_rows_ + first_row];
  }

 private:
  int panel_rows_;
  std::int64_t panels_;
  std::vector<float> values_;
};

struct PackedExperts {
  PackedExperts(const ops::ExpertsSpec& spec, const ops::ExpertMatrices& matrices,
                const Kernels& kernels)
      : spec(spec),
        kernels(kernels),
        activation(spec.activation.formula(), kernels),
        inputs(spec.input_matrices()),
        gate_up(inputs == 2 ? Panels(spec.gate_up, kernels.lanes(),
                                     {{"gate", matrices.gate}, {"up", matrices.up}})
                            : Panels(spec.gate_up, kernels.lanes(), {{"up", matrices.up}})),
        down(spec.down, kernels.lanes(), {{"down", matrices.down}}),
        gate_up_biases(matrices.gate_up_biases, spec.experts, inputs, kernels.lanes(), gate_up),
        down_biases(matrices.down_biases, spec.experts, 1, kernels.lanes(), down) {}

  ops::ExpertsSpec spec;
  const Kernels& kernels;
  Evaluator activation;
  int inputs;  ///< Of the activation: the strips of a panel that make one strip of channels.
  Panels gate_up;
  Panels down;
  Biases gate_up_biases;
  Biases down_biases;
};

/// Turns a group's sums into activations. With few rows it waits for several panels, since the
/// evaluator is fast only on many elements.
class Activator {
 public:
  /// `weights` are those on the rows' inputs, or null.
  Activator(const PackedExperts& experts, const Operand& to, const Assignment::Group& group,
            const float* weights)
      : experts_(experts), to_(to), group_(group), weights_(weights) {}

  void add(std::int64_t panel, const Sums& sums) {
    for (int strip = 0; strip < kPanelStrips; strip += experts_.inputs) {
      const std::int64_t column = (panel * kPanelStrips + strip) / experts_.inputs * lanes_;
      if (column >= to_.columns()) return;
      for (int row = 0; row < group_.rows; row += kVectors) {
        add({row, std::min(kVectors, group_.rows - row), column}, panel, strip, sums);
      }
    }
  }

  void flush() {
    experts_.activation({values_[0], values_[1]}, values_[0], vectors_ * lanes_);
    const float* from = values_[0];
    for (const auto& [row, rows, column] : std::span(pieces_, piece_count_)) {
      // An activation may make NaN of the padding, which the next product reads.
      const auto width = std::clamp<std::int64_t>(experts_.spec.intermediate - column, 0, lanes_);
      experts_.kernels.scatter(from, rows, static_cast<int>(width),
                               to_.at(group_.first_row + row, column), to_.stride(), to_.type());
      from += rows * lanes_;
    }
    vectors_ = piece_count_ = 0;
  }

 private:
  /// So that the evaluator's values stay in the nearest cache.
  static constexpr int kVectors = 32;

  /// One strip of channels, for some of the group's rows.
  struct Piece {
    int row;
    int rows;
    std::int64_t column;
  };

  void add(const Piece& piece, std::int64_t panel, int first_strip, const Sums& sums) {
    if (vectors_ + piece.rows > kVectors) flush();
    for (int input = 0; input < experts_.inputs; ++input) {
      const int strip = first_strip + input;
      const Finish how{experts_.gate_up.global_scale(group_.expert, strip),
                       experts_.gate_up_biases.of(group_.expert, panel, strip * lanes_),
                       weights_ == nullptr ? nullptr : weights_ + piece.row};
      experts_.kernels.finish(sums.values + (piece.row * kPanelStrips + strip) * lanes_, piece.rows,
                              how, values_[input] + vectors_ * lanes_);
    }
    vectors_ += piece.rows;
    pieces_[piece_count_++] = piece;
  }

  alignas(Sums) float values_[kPanelStrips][kVectors * kMaxLanes];
  Piece pieces_[kVectors];
  const PackedExperts& experts_;
  const Operand& to_;
  const Assignment::Group& group_;
  const float* weights_;
  int lanes_ = experts_.kernels.lanes();
  int vectors_ = 0;
  int piece_count_ = 0;
};

/// One batch on its way through the routed experts, or through the shared one.
class Pass {
 public:
  Pass(Arena& arena, const PackedExperts& experts, DType dtype, std::int64_t tokens, int top_k,
       bool batch_invariant)
      : experts_(experts),
        many_rows_(!batch_invariant && tokens * top_k >= kManyRows * experts.spec.experts),
        assignment_(arena, experts.spec.experts, tokens * top_k),
        tokens_(arena, experts.kernels, experts.gate_up, dtype, tokens, many_rows_),
        activations_(arena, experts.kernels, experts.down, dtype, tokens * top_k, many_rows_) {}

  Assignment& assignment() { return assignment_; }

  void load(const ops::ExpertsCall& call) const {
    tokens_.load(call.x, call.dtype, call.tokens, experts_.spec.hidden);
  }

  /// Every thread calls this, and takes tasks until none is left.
  void activate() const {
    const std::span groups = assignment_.groups();
    if (groups.empty()) return;
    const Runs runs = runs_of(experts_.gate_up.count(), std::ssize(groups));
#pragma omp for schedule(dynamic) collapse(2) nowait
    for (const Assignment::Group& group : groups) {
      for (std::int64_t run = 0; run < runs.count; ++run) {
        activate(group, runs.begin(run), runs.end(run));
      }
    }
  }

  /// Adds to the totals of panels [begin, end), which lie `totals_stride` apart.
  void combine(std::int64_t begin, std::int64_t end, float* totals,
               std::int64_t totals_stride) const {
    Sums sums;
    for (const Assignment::Group& group : assignment_.groups()) {
      for (std::int64_t panel = begin; panel < end; ++panel) {
        activations_.multiply(
            group.expert, panel, group.rows, [&](int i) { return group.first_row + i; }, sums);
        const Finish how{experts_.down.global_scale(group.expert, 0),
                         experts_.down_biases.of(group.expert, panel),
                         experts_.spec.weights_on_input ? nullptr : assignment_.weights(group)};
        experts_.kernels.accumulate(sums, how, assignment_.tokens(group),
                                    totals + panel * totals_stride);
      }
    }
  }

 private:
  void activate(const Assignment::Group& group, std::int64_t begin, std::int64_t end) const {
    const std::span tokens = assignment_.tokens(group);
    Activator activator(experts_, activations_, group,
                        experts_.spec.weights_on_input ? assignment_.weights(group) : nullptr);
    Sums sums;
    for (std::int64_t panel = begin; panel < end; ++panel) {
      tokens_.multiply(group.expert, panel, group.rows, [&](int i) { return tokens[i]; }, sums);
      activator.add(panel, sums);
    }
    activator.flush();
  }

  const PackedExperts& experts_;
  bool many_rows_;
  Assignment assignment_;
  Operand tokens_;
  Operand activations_;
};

/// The buffers of a call, and its stages.
class Batch {
 public:
  Batch(Arena& arena, const PackedExperts& routed, const PackedExperts* shared,
        const ops::ExpertsCall& call)
      : call_(call),
        experts_(routed),
        panel_rows_(kPanelStrips * routed.kernels.lanes()),
        totals_(arena.take<float>(routed.down.count() * call.tokens * panel_rows_)),
        routed_(arena, routed, call.dtype, call.tokens, call.top_k, routed.spec.batch_invariant) {
    if (shared != nullptr) {
      shared_.emplace(arena, *shared, call.dtype, call.tokens, 1,
                      routed.spec.batch_invariant || shared->spec.batch_invariant);
    }
  }

  void run() {
    routed_.assignment().sort(call_);
    routed_.load(call_);
    if (shared_) {
      shared_->assignment().assign_all(static_cast<int>(call_.tokens), call_.shared_weights);
      shared_->load(call_);
    }
#pragma omp parallel
    {
      routed_.activate();
      if (shared_) shared_->activate();
#pragma omp barrier

      const Runs runs = runs_of(experts_.down.count(), 1);
#pragma omp for schedule(dynamic) nowait
      for (std::int64_t run = 0; run < runs.count; ++run) combine(runs.begin(run), runs.end(run));
    }
  }

 private:
  void combine(std::int64_t begin, std::int64_t end) const {
    const std::int64_t stride = call_.tokens * panel_rows_;
    std::fill(totals_ + begin * stride, totals_ + end * stride, 0.0F);
    routed_.combine(begin, end, totals_, stride);
    if (shared_) shared_->combine(begin, end, totals_, stride);

    const std::int64_t hidden = experts_.spec.hidden;
    const std::size_t element_bytes = size_of(call_.dtype);
    for (std::int64_t token = 0; token < call_.tokens; ++token) {
      for (std::int64_t panel = begin; panel < end && panel * panel_rows_ < hidden; ++panel) {
        const std::int64_t column = panel * panel_rows_;
        experts_.kernels.convert(
            static_cast<std::byte*>(call_.y) + (token * hidden + column) * element_bytes,
            call_.dtype, totals_ + panel * stride + token * panel_rows_, DType::kFloat32,
            std::min(panel_rows_, hidden - column));
      }
    }
  }

  const ops::ExpertsCall& call_;
  const PackedExperts& experts_;
  std::int64_t panel_rows_;
  float* totals_;  ///< [panels of down][tokens][rows of a panel]
  Pass routed_;
  std::optional<Pass> shared_;
};

class CpuExperts final : public ops::ExpertsKernel {
 public:
  CpuExperts(const ops::ExpertsSpec& spec, const ops::ExpertMatrices& matrices,
             const Kernels& kernels)
      : ExpertsKernel(spec), packed_(spec, matrices, kernels) {}

  std::size_t weight_bytes() const override {
    return packed_.gate_up.bytes() + packed_.down.bytes();
  }

  void check_token_type(std::string_view operation, DType dtype) const override {
    require<TypeError>(
        dtype == DType::kFloat16 || dtype == DType::kBFloat16 || dtype == DType::kFloat32,
        "{}: x is {}, expected float16 or bfloat16 or float32", operation, dtype);
  }

  std::int64_t max_tokens(int top_k, const ExpertsKernel* shared) const override {
    // The layer adds two copies of the tokens and their logits, which at most double this.
    constexpr std::int64_t kMaxBytes = std::int64_t{384} << 20;
    constexpr std::int64_t kMaxTokens = 4096;
    Arena arena;
    reserve(arena, kMaxTokens, top_k, shared);
    const auto bytes = static_cast<std::int64_t>(arena.bytes_needed());
    return std::min(kMaxTokens, kMaxTokens * kMaxBytes / bytes);
  }

  void reserve(Arena& arena, std::int64_t tokens, int top_k,
               const ExpertsKernel* shared) const override {
    Batch(arena, packed_, packed_of(shared),
          {.tokens = tokens, .top_k = top_k, .dtype = DType::kFloat32});
  }

  void run(const ops::ExpertsCall& call, Arena arena, Stream /*stream*/) const override {
    Batch(arena, packed_, packed_of(call.shared), call).run();
  }

 private:
  static const PackedExperts* packed_of(const ExpertsKernel* experts) {
    return experts == nullptr ? nullptr : &static_cast<const CpuExperts*>(experts)->packed_;
  }

  PackedExperts packed_;
};

}  // namespace

std::unique_ptr<ops::ExpertsKernel> build_experts(const ops::ExpertsSpec& spec,
                                                  const ops::ExpertMatrices& matrices) {
  return std::make_unique<CpuExperts>(spec, matrices, best_kernels());
}

}  // namespace expertile::cpu
