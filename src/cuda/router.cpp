#include "cuda/router.hpp"

#include <algorithm>
#include <array>

#include "cuda/gemm/tiles.hpp"
#include "cuda/split_terms.hpp"
#include "device/route/params.hpp"

namespace expertile::cuda {
namespace {

constexpr std::array kTokenTypes{DType::kBFloat16, DType::kFloat16};

/// A router has few rows, so its tiles are narrow, and K is split to fill the GPU.
constexpr std::array<device::TileConfig, 2> kTiles{
    {{8, 8, 1, 1, 2, 2, 1, 1}, {64, 32, 2, 1, 2, 1, 1, 2}}};
/// A logit's parts whatever the batch, if that is asked for: enough for a lone token's latency.
constexpr int kInvariantParts = 4;
static_assert(kInvariantParts >= kMostTerms && kTiles[0].stage_blocks == kTiles[1].stage_blocks);

GemmSpec logits_spec(int logits, int hidden, DType dtype, const device::TileConfig& config) {
  const auto encoding =
      dtype == DType::kBFloat16 ? ops::Encoding::kBFloat16 : ops::Encoding::kFloat16;
  return {GemmRole::kLogits, {encoding, logits, hidden}, dtype, config};
}

}  // namespace

std::vector<jit::KernelSource> Router::sources(const ops::SelectorSpec& selector, int hidden,
                                               const jit::GpuFacts& gpu) {
  const int logits = selector.logits();
  std::vector<jit::KernelSource> all = Selector::sources(selector);
  for (const DType dtype : kTokenTypes) {
    for (const device::TileConfig& config : kTiles) {
      all.push_back(logits_spec(logits, hidden, dtype, fitted(config, gpu)).source());
    }
  }
  all.push_back(
      PackedWeights::source(logits_spec(logits, hidden, kTokenTypes[0], kTiles[0]).weights));
  return all;
}

Router::Router(const jit::Gpu& gpu, const ops::RouterSpec& spec, Stream stream)
    : gpu_(gpu),
      logits_(spec.selector.logits()),
      batch_invariant_(spec.batch_invariant),
      products_(build_products(spec, stream)),
      selector_(gpu, spec.selector, stream) {}

std::vector<Router::Product> Router::build_products(const ops::RouterSpec& spec,
                                                    Stream stream) const {
  const auto hidden = static_cast<int>(spec.weight.shape()[1]);
  jit::preload(gpu_, sources(spec.selector, hidden, gpu_.facts()));
  std::vector<Product> products;
  for (const DType dtype : kTokenTypes) {
    std::vector<Gemm> gemms;
    for (const device::TileConfig& config : kTiles) {
      gemms.emplace_back(gpu_, logits_spec(logits_, hidden, dtype, fitted(config, gpu_.facts())));
    }
    // Each term is an expert to the GEMM.
    const std::vector<ops::Matrix> terms = split_terms(spec.weight, dtype);
    const std::array<PackedWeights::Part, 1> parts{{{"router_weight", terms}}};
    products.push_back({dtype, static_cast<int>(terms.size()),
                        PackedWeights(gpu_, gemms[0].spec().weights, parts, stream), gemms});
  }
  return products;
}

int Router::k_parts(const Gemm& gemm, int terms, std::int64_t tokens) const {
  const GemmSpec& spec = gemm.spec();
  const std::int64_t tiles = ceil_div(tokens, spec.config.tokens) *
                             device::Columns{.count = logits_}.tiles(spec.config.rows()) * terms;
  const int stages = ceil_div(spec.weights.k_blocks(), spec.config.stage_blocks);
  // Where K is cut shows in the last bits of a logit.
  if (batch_invariant_) return std::min(stages, kInvariantParts / terms);
  return static_cast<int>(std::clamp<std::int64_t>(
      gpu_.facts().multiprocessors / tiles, 1, std::min(stages, device::kMostLogitParts / terms)));
}

float* Router::take_logits(Arena& arena, std::int64_t tokens) const {
  // K is split only while there are fewer tiles than multiprocessors.
  const std::int64_t split_rows = std::int64_t{gpu_.facts().multiprocessors} * kTiles.back().tokens;
  const std::int64_t rows =
      std::max(tokens * kInvariantParts, std::min(tokens * device::kMostLogitParts, split_rows));
  return arena.take<float>(rows * round_up(logits_, device::kBandRows));
}

void Router::reserve(Arena& arena, std::int64_t tokens) const {
  take_logits(arena, tokens);
  selector_.reserve(arena, tokens);
}

void Router::run(const ops::RouterCall& call, Arena arena, Stream stream) const {
  const std::int64_t row_stride = round_up(logits_, device::kBandRows);
  float* const sums = take_logits(arena, call.tokens);
  LogitParts logits{
      .data = sums, .part_stride = call.tokens * row_stride, .row_stride = row_stride};
  if (call.tokens > 0) {
    const Product& product = *std::ranges::find(products_, call.dtype, &Product::dtype);
    const Gemm& gemm = product.gemms[call.tokens <= 2 * kTiles[0].tokens ? 0 : 1];
    const device::Schedule::Common common{.tokens = static_cast<int>(call.tokens),
                                          .experts = product.terms,
                                          .k_parts = k_parts(gemm, product.terms, call.tokens)};
    logits.parts = common.experts * common.k_parts;
    gemm({.schedule = {.common = common},
          .columns = {.count = logits_},
          .banks = {{}, product.weights.bank()},
          .tokens = call.x,
          .out = sums,
          .weights_read_once = false},
         stream);
  }
  selector_.run(logits, call, arena, stream);
}

}  // namespace expertile::cuda
