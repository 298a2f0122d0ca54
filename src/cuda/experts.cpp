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

using ops::Encoding;

/// Each part of a shared expert adds a row of results for every token.
constexpr int kMostMergedParts = 4;

/// The tensor cores take two operands of one type, and only quantised weights are exact in both.
std::vector<DType> token_types(const ops::ExpertsSpec& spec) {
  std::vector<DType> types;
  for (const auto& [dtype, dense] : {std::pair{DType::kBFloat16, Encoding::kBFloat16},
                                     std::pair{DType::kFloat16, Encoding::kFloat16}}) {
    const auto fits = [dense = dense](Encoding stored) {
      return is_quantized(stored) || stored == dense;
    };
    if (fits(spec.gate_up.encoding) && fits(spec.down.encoding)) types.push_back(dtype);
  }
  require<TypeError>(!types.empty(),
                     "Experts: gate is {} and down is {}, expected on a GPU quantised weights, or "
                     "dense ones that are all bfloat16 or all float16",
                     name_of(spec.gate_up.encoding), name_of(spec.down.encoding));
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

}  // namespace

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
  const int cut = std::max(is_quantized(ours.down.encoding) ? ours.down.scale_columns() : 1,
                           down_shape(ours).format.depth());
  const bool cuts_cleanly = parts * ours.intermediate == theirs.intermediate &&
                            (parts == 1 || (ours.intermediate % cut == 0 &&
                                            gate_up_shape(ours).rows % device::kBandRows == 0));
  return alike && cuts_cleanly && parts <= kMostMergedParts ? static_cast<int>(parts) : 0;
}

}  // namespace expertile::cuda
