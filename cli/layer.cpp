#include "cli/layer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <span>
#include <utility>
#include <variant>

#include "cli/random.hpp"
#include "cli/tokens.hpp"
#include "expertile/expertile.hpp"

namespace expertile::cli {
namespace {

/// Random bytes, from `lowest` to `lowest + mask`.
Tensor random_bytes(DType dtype, const Shape& shape, std::uint64_t seed, std::uint8_t mask = 0xFF,
                    std::uint8_t lowest = 0) {
  Tensor tensor = Tensor::empty(dtype, shape);
  const std::span bytes(tensor.data_as<std::uint8_t>(), tensor.bytes());
#pragma omp parallel for
  for (std::size_t first = 0; first < bytes.size(); first += 8) {
    std::uint64_t word = random_word(seed, first / 8);
    for (std::size_t i = first; i < std::min(first + 8, bytes.size()); ++i, word >>= 8) {
      bytes[i] = lowest + (word & mask);
    }
  }
  return tensor;
}

/// Codes and scales are drawn as they are stored. A row's norm is about 1, as in a trained layer.
QuantizedTensor random_weights(Format format, const Shape& shape, std::uint64_t seed) {
  /// Each byte of a scale is drawn by itself, from `lowest` to `lowest + mask`.
  struct Recipe {
    std::uint8_t code_mask;
    std::uint8_t scale_mask;
    std::uint8_t lowest;
    double rms;  ///< Of code times scale.
  };
  // In the order of `Format`. FP8's mask keeps its codes finite.
  constexpr std::array<Recipe, 4> kRecipes{{{0xFF, 0x0F, 0x38, 6.8},
                                            {0xFF, 0x01, 127, 4.6},
                                            {0xFF, 0x01, 0x3F, 9.0},
                                            {0xF7, 0x01, 0x3F, 170}}};
  const Recipe& recipe = kRecipes.at(static_cast<std::size_t>(format));
  const QuantizedShapes shapes = quantized_shapes(shape, format);
  return {random_bytes(shapes.codes_dtype, shapes.codes, random_word(seed, 0), recipe.code_mask),
          random_bytes(shapes.scales_dtype, shapes.scales, random_word(seed, 1), recipe.scale_mask,
                       recipe.lowest),
          static_cast<float>(1 / (recipe.rms * std::sqrt(shape[-1]))), format};
}

LayerWeights random_layer(const LayerShape& shape, Format format, std::uint64_t seed) {
  const auto [hidden, width, experts, top_k] = shape;
  return {
      .router_weight = random_normal(DType::kBFloat16, {experts, hidden}, random_word(seed, 0),
                                     1 / std::sqrt(hidden)),
      .router_bias = {},
      .routing = {.top_k = top_k, .renormalize = true},
      .experts = {.gate = random_weights(format, {experts, width, hidden}, random_word(seed, 1)),
                  .up = random_weights(format, {experts, width, hidden}, random_word(seed, 2)),
                  .down = random_weights(format, {experts, hidden, width}, random_word(seed, 3))},
      .shared = {}};
}

/// How a projection is stored.
struct Storage {
  std::string_view format;
  std::size_t bytes = 0;
  Shape shape;
};

Storage storage_of(const Tensor& dense) {
  return {name_of(dense.dtype()), dense.bytes(), dense.shape()};
}

Storage storage_of(const QuantizedTensor& quantized) {
  return {name_of(quantized.format()), quantized.codes().bytes() + quantized.scales().bytes(),
          quantized.shape()};
}

Storage storage_of(const std::vector<Weight>& list) {
  const Storage one = std::visit([](const auto& first) { return storage_of(first); }, list.front());
  return {one.format, one.bytes * list.size(), {std::ssize(list), one.shape[0], one.shape[1]}};
}

Storage storage_of(const Projection& projection) {
  return std::visit([](const auto& weights) { return storage_of(weights); }, projection);
}

double bytes_of(const ExpertWeights& weights) {
  return static_cast<double>((weights.gate ? 2 : 1) * storage_of(weights.up).bytes +
                             storage_of(weights.down).bytes);
}

double bytes_of(const Latent& latent) {
  const auto bytes = [](const auto& weight) { return storage_of(weight).bytes; };
  return static_cast<double>(std::visit(bytes, latent.to_experts) +
                             std::visit(bytes, latent.from_experts));
}

/// The commands have no token ids, so by default they pass over layers with an expert table.
int default_layer(const std::filesystem::path& checkpoint) {
  const std::vector<int> layers = moe_layers(checkpoint);
  const auto found = std::ranges::find_if(
      layers, [&](int layer) { return !read_layer(checkpoint, layer).router_extras.expert_table; });
  return found != layers.end() ? *found : layers.front();
}

std::string source_of(const Options& options, int layer) {
  if (options.checkpoint) return fmt::format("layer {} of {}", layer, *options.checkpoint);
  return fmt::format("random weights{}, seed {}",
                     options.shape == kQwen3Shape ? " in the shape of Qwen3-30B" : "",
                     options.seed);
}

}  // namespace

DType Layer::natural_dtype() const {
  return weights.router_weight.dtype() == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
}

double Layer::flops_per_token() const {
  const auto weights_of = [&](const Experts& one) {
    return (weights.experts.gate ? 3 : 2) * one.hidden_size() * one.intermediate_size();
  };
  const std::int64_t latent = weights.latent ? 2 * moe.experts().hidden_size() : 0;
  return static_cast<double>(2 * (moe.routing().top_k * weights_of(moe.experts()) +
                                  (moe.shared() ? weights_of(*moe.shared()) : 0) +
                                  hidden() * (moe.experts().count() + latent)));
}

double Layer::bytes_moved(std::int64_t experts_used, const Tensor& tokens) const {
  return bytes_of(weights.experts) * static_cast<double>(experts_used) / moe.experts().count() +
         (weights.shared ? bytes_of(*weights.shared) : 0) +
         (weights.latent ? bytes_of(*weights.latent) : 0) +
         static_cast<double>(weights.router_weight.bytes() + 2 * tokens.bytes());
}

Layer build_layer(const Options& options) {
  const Device device = options.device ? *options.device : default_device();
  synchronize(device);  // Fails at once, if it is going to.
  const int layer = options.checkpoint && !options.layer ? default_layer(*options.checkpoint)
                                                         : options.layer.value_or(0);
  LayerWeights weights = options.checkpoint
                             ? read_layer(*options.checkpoint, layer)
                             : random_layer(options.shape, options.format, options.seed);
  const auto start = std::chrono::steady_clock::now();
  MoE moe(weights, {.device = device});
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return {source_of(options, layer), std::move(weights), std::move(moe), elapsed.count()};
}

std::string format_of(const ExpertWeights& weights) {
  const std::string_view gate = storage_of(weights.up).format;
  const std::string_view down = storage_of(weights.down).format;
  return gate == down ? std::string(gate) : fmt::format("{} and {}", gate, down);
}

Contents contents_of(const ExpertWeights& weights) {
  const Shape up = storage_of(weights.up).shape;
  return {up[0], up[2], up[1], format_of(weights), static_cast<std::size_t>(bytes_of(weights))};
}

}  // namespace expertile::cli
