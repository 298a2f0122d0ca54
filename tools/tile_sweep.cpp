// Times experts under each tile configuration in turn, beside the cost model's own choice: the
// measurements that src/cuda/plan.cpp is fitted to. It reaches inside the library to force tiles.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <set>

#include "cuda/experts.hpp"
#include "support/tensors.hpp"
#include "sweep.hpp"

namespace expertile::tools {
namespace {

constexpr DType kTokenType = DType::kBFloat16;

struct Options {
  ops::ExpertsSpec spec{
      .experts = 128, .hidden = 2048, .intermediate = 768, .device = Device::cuda()};
  std::optional<Format> format;  ///< None for bfloat16.
  int top_k = 8;
  std::vector<std::int64_t> tokens{1, 16, 128, 1024, 8192};
  std::vector<TileFields> extra_tiles;
  bool only_extra_tiles = false;
  bool also_skewed = false;
};

/// One expert in twenty gets ten times the mean load, or every token, and half get none.
Tensor skewed_ids(std::int64_t tokens, int top_k, int experts, std::uint32_t seed) {
  const int hot = std::max(experts / 20, 1);
  const int warm = std::max(experts / 2 - hot, top_k);
  const double hot_chance = std::min(10.0 * top_k / experts, 1.0);
  const double warm_chance = (top_k - hot * hot_chance) / warm;
  std::mt19937 engine(seed);
  std::vector<int> order(experts);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, engine);
  std::vector<double> ids;
  for (std::int64_t token = 0; token < tokens; ++token) {
    // With the chances laid end to end, k points one apart fall on k different experts.
    const double first = std::uniform_real_distribution()(engine);
    for (int choice = 0; choice < top_k; ++choice) {
      const double past_hot = first + choice - hot * hot_chance;
      ids.push_back(
          order[static_cast<int>(hot + past_hot / (past_hot < 0 ? hot_chance : warm_chance))]);
    }
  }
  return test::tensor_of(DType::kInt32, {tokens, top_k}, ids);
}

/// Every expert gets the same values, but a packed copy of its own.
std::vector<ops::Matrix> random_matrices(const Options& options, const Shape& shape) {
  ops::Matrix matrix;
  matrix.values = test::normal(kTokenType, shape, 1, 0.02).to(options.spec.device);
  if (options.format) {
    const QuantizedTensor quantized = quantize(matrix.values, *options.format);
    matrix = {quantized.codes(), quantized.scales(), ScaleLayout::kRowMajor,
              test::vector_of<float>(quantized.global_scale())[0]};
  }
  return std::vector(options.spec.experts, matrix);
}

/// Calls with other routing each, so that L2 does not hold their weights.
class Batch {
 public:
  Batch(const Options& options, const Tensor& x, bool skewed)
      : x_(x),
        y_(Tensor::empty(kTokenType, x.shape(), x.device())),
        weights_(test::filled(DType::kFloat32, {x.shape()[0], options.top_k}, 0.1).to(x.device())) {
    const std::int64_t tokens = x.shape()[0];
    const int calls = tokens <= 16 ? 24 : x.size() <= 1 << 22 ? 4 : 1;
    for (int seed = 0; seed < calls; ++seed) {
      const Tensor ids = (skewed ? skewed_ids : test::random_ids)(
          tokens, options.top_k, static_cast<int>(options.spec.experts), seed);
      const std::vector<int> chosen = test::vector_of<int>(ids);
      used_experts_ += static_cast<double>(std::set(chosen.begin(), chosen.end()).size()) / calls;
      ids_.push_back(ids.to(x.device()));
    }
  }

  double mean_load() const { return static_cast<double>(weights_.size()) / used_experts_; }

  /// On an H100: see docs/performance.md.
  double floor(const cuda::Experts& experts) const {
    const ops::ExpertsSpec& spec = experts.spec();
    const double bytes =
        used_experts_ / spec.experts * static_cast<double>(experts.weight_bytes()) +
        2 * static_cast<double>(x_.bytes());
    const auto flop = static_cast<double>(6 * weights_.size() * spec.hidden * spec.intermediate);
    return std::max(bytes / 3.02e6, flop / 798e6);
  }

  double microseconds(const jit::Gpu& gpu, const cuda::Experts& experts) const {
    ops::ExpertsCall call{.tokens = x_.shape()[0],
                          .top_k = static_cast<int>(weights_.shape()[1]),
                          .x = x_.data(),
                          .weights = weights_.data(),
                          .y = y_.data()};
    Arena sizes;
    experts.reserve(sizes, call.tokens, call.top_k, nullptr);
    const std::shared_ptr<void> workspace = gpu.allocate(sizes.bytes_needed());
    return rested_microseconds(gpu, ids_, [&](const Tensor& ids, Stream stream) {
      call.ids = ids.data();
      experts.run(call, Arena(workspace.get()), stream);
    });
  }

 private:
  Tensor x_;
  Tensor y_;
  Tensor weights_;
  std::vector<Tensor> ids_;
  double used_experts_ = 0;
};

void sweep(const Options& options) {
  const ops::ExpertsSpec& spec = options.spec;
  const jit::Gpu gpu(0);
  const std::vector<cuda::TilePair> candidates = cuda::Experts::default_tiles(spec, gpu.facts());
  std::vector<cuda::TilePair> tiles;
  if (!options.only_extra_tiles) tiles = candidates;
  for (const auto& fields : options.extra_tiles) {
    const auto config = tile_of(fields, gpu);
    tiles.push_back({config, config});
  }
  jit::preload(gpu, cuda::Experts::sources(spec, tiles));

  const auto gate = random_matrices(options, {spec.intermediate, spec.hidden});
  const ops::ExpertMatrices matrices{gate, gate,
                                     random_matrices(options, {spec.hidden, spec.intermediate})};
  const Tensor host_x =
      test::normal(kTokenType, {std::ranges::max(options.tokens), spec.hidden}, 2);
  const Tensor x = host_x.to(spec.device);

  std::vector<std::unique_ptr<cuda::Experts>> columns;
  std::vector<int> most_tokens;
  const auto add = [&](const std::string& name, std::vector<cuda::TilePair> allowed) {
    fmt::print(" {:>9}", name);
    most_tokens.push_back(allowed.back().down.tokens);
    columns.push_back(
        std::make_unique<cuda::Experts>(gpu, spec, matrices, std::move(allowed), Stream{}));
  };
  fmt::print("{:>13} {:>9}", "tokens", "floor");
  add("chosen", options.only_extra_tiles ? tiles : candidates);
  for (const cuda::TilePair& pair : tiles) add(label(pair.down), {pair});

  for (const bool skewed : {false, true}) {
    if (skewed && !options.also_skewed) break;
    for (const std::int64_t tokens : options.tokens) {
      const Batch batch(options, x.slice(0, 0, tokens), skewed);
      fmt::print("\n{:6} {:6} {:9.1f}", skewed ? "skewed" : "", tokens, batch.floor(*columns[0]));
      for (std::size_t i = 0; i < columns.size(); ++i) {
        const bool hopeless = most_tokens[i] < 64 && batch.mean_load() > 5 * most_tokens[i];
        fmt::print(" {:9.1f}", hopeless ? NAN : batch.microseconds(gpu, *columns[i]));
      }
    }
  }
  fmt::print("\n");
}

}  // namespace
}  // namespace expertile::tools

int main(int argc, char** argv) try {
  using expertile::ops::Encoding;
  expertile::tools::Options options;
  std::string format = "nvfp4";
  CLI::App app("Microseconds for each tile configuration (weight rows x tokens)");
  app.add_option("--experts", options.spec.experts);
  app.add_option("--hidden", options.spec.hidden);
  app.add_option("--intermediate", options.spec.intermediate);
  app.add_option("--top-k", options.top_k);
  app.add_option("--tokens", options.tokens);
  app.add_option("--tile", options.extra_tiles, "The fields of one more TileConfig to try");
  app.add_flag("--only", options.only_extra_tiles, "Leave out the library's own tiles");
  app.add_flag("--skewed", options.also_skewed, "Add rows in which a few experts get most tokens");
  app.add_option("--format", format, "Of the weights: a quantised one, or bfloat16");
  app.add_flag("--fp8", options.spec.fp8, "Round the tokens to fp8");
  CLI11_PARSE(app, argc, argv);
  if (format != "bfloat16") options.format = expertile::parse_format(format);
  options.spec.gate_up = options.spec.down =
      options.format ? expertile::ops::encoding_of(*options.format) : Encoding::kBFloat16;
  expertile::tools::sweep(options);
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
