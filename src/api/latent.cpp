#include "api/latent.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "api/backend.hpp"
#include "api/batches.hpp"
#include "api/matrices.hpp"
#include "base/check.hpp"
#include "ops/argument.hpp"
#include "ops/floats.hpp"

namespace expertile::api {
namespace {

ops::LinearSpec describe(std::string_view name, const Weight& weight, bool batch_invariant) {
  const auto* const dense = std::get_if<Tensor>(&weight);
  if (dense != nullptr) ops::Argument("MoE", name, *dense).floating();
  if (dense != nullptr && !dense->device().is_cpu()) ops::Argument("MoE", name, *dense).aligned();
  const Shape shape = std::visit([](const auto& held) { return Shape(held.shape()); }, weight);
  require(shape.rank() == 2 && std::min(shape[0], shape[1]) >= 1 &&
              std::max(shape[0], shape[1]) <= ops::kMaxWidth,
          "MoE: {} has shape {}, expected a matrix with widths of 1 to {}", name, shape,
          ops::kMaxWidth);
  return {.name = name,
          .rows = shape[0],
          .columns = shape[1],
          .packing = dense != nullptr ? ops::dense_encoding(dense->dtype())
                                      : ops::packing_of(std::get<QuantizedTensor>(weight)),
          .batch_invariant = batch_invariant};
}

std::unique_ptr<ops::Linear> build(const ops::LinearSpec& spec, const Weight& weight, Device device,
                                   Stream stream) {
  const Projection one = std::vector{weight};
  return backend_of(device).build_linear(spec, split(spec.name, one, device, stream)[0], stream);
}

class LatentExperts final : public ops::ExpertsKernel {
 public:
  LatentExperts(const ops::ExpertsSpec& spec, std::shared_ptr<const ExpertsKernel> inner,
                std::unique_ptr<ops::Linear> in, std::unique_ptr<ops::Linear> out)
      : ExpertsKernel(spec), inner_(std::move(inner)), in_(std::move(in)), out_(std::move(out)) {}

  std::size_t weight_bytes() const override { return inner_->weight_bytes(); }

  void check_token_type(std::string_view operation, DType dtype) const override {
    inner_->check_token_type(operation, dtype);
    in_->check_token_type(dtype);
    out_->check_token_type(dtype);
  }

  std::int64_t max_tokens(int top_k, const ExpertsKernel* shared) const override {
    // The experts leave room for one copy of their own tokens. Half of it goes to our two others.
    constexpr std::int64_t kMostElements = std::int64_t{3} << 24;
    const std::int64_t most = std::min(ceil_div(inner_->max_tokens(top_k, nullptr), 2),
                                       kMostElements / (spec().hidden + inner_->spec().hidden));
    return shared == nullptr ? most : std::min(most, shared->max_tokens(0, shared));
  }

  void reserve(Arena& arena, std::int64_t tokens, int top_k,
               const ExpertsKernel* shared) const override {
    take_rows(arena, tokens);
    // The four steps have the rest in turn.
    std::array<Arena, 4> steps{arena, arena, arena, arena};
    in_->reserve(steps[0], tokens);
    inner_->reserve(steps[1], tokens, top_k, nullptr);
    if (shared != nullptr) shared->reserve(steps[2], tokens, 0, shared);
    out_->reserve(steps[3], tokens);
    arena = std::ranges::max(steps, {}, &Arena::bytes_needed);
  }

  void run(const ops::ExpertsCall& call, Arena arena, Stream stream) const override {
    const auto [inputs, results] = take_rows(arena, call.tokens);
    in_->run({call.tokens, call.dtype, call.x, inputs}, arena, stream);

    ops::ExpertsCall routed = call;
    routed.x = inputs;
    routed.y = results;
    routed.shared = nullptr;
    routed.shared_weights = nullptr;
    inner_->run(routed, arena, stream);

    if (call.shared != nullptr) {
      ops::ExpertsCall unrouted = call;
      unrouted.top_k = 0;
      call.shared->run(unrouted, arena, stream);
    }
    out_->run({call.tokens, call.dtype, results, call.y, call.shared != nullptr}, arena, stream);
  }

 private:
  std::array<void*, 2> take_rows(Arena& arena, std::int64_t tokens) const {
    return {take_token_buffer(arena, *inner_, tokens), take_token_buffer(arena, *inner_, tokens)};
  }

  std::shared_ptr<const ExpertsKernel> inner_;
  std::unique_ptr<ops::Linear> in_;
  std::unique_ptr<ops::Linear> out_;
};

}  // namespace

std::array<ops::LinearSpec, 2> describe_latent(const Latent& latent,
                                               const ops::ExpertsSpec& experts, Stream stream) {
  const auto in = describe("latent.to_experts", latent.to_experts, experts.batch_invariant);
  auto out = describe("latent.from_experts", latent.from_experts, experts.batch_invariant);
  require(in.rows == experts.hidden,
          "MoE: {} has shape [{}, {}], expected [{}, H] for these experts", in.name, in.rows,
          in.columns, experts.hidden);
  require(out.rows == in.columns && out.columns == in.rows,
          "MoE: {} has shape [{}, {}], expected [{}, {}]", out.name, out.rows, out.columns,
          in.columns, in.rows);
  if (latent.norm) {
    ops::Argument("MoE", "latent.norm", *latent.norm).floating().shaped({experts.hidden});
    require(std::isfinite(latent.epsilon) && latent.epsilon > 0,
            "MoE: latent.epsilon is {}, expected a positive number", latent.epsilon);
    out.norm = ops::floats_of(*latent.norm, stream);
    out.epsilon = latent.epsilon;
  }
  return {in, out};
}

std::shared_ptr<const ops::ExpertsKernel> within(const Latent& latent,
                                                 std::shared_ptr<const ops::ExpertsKernel> experts,
                                                 Stream stream) {
  ops::ExpertsSpec spec = experts->spec();
  const auto [in, out] = describe_latent(latent, spec, stream);
  spec.hidden = in.columns;
  return std::make_shared<LatentExperts>(spec, std::move(experts),
                                         build(in, latent.to_experts, spec.device, stream),
                                         build(out, latent.from_experts, spec.device, stream));
}

}  // namespace expertile::api
