#include "io/layer.hpp"

#include <algorithm>
#include <array>
#include <iterator>
#include <string>
#include <utility>
#include <vector>

#include "io/config.hpp"
#include "io/dialects.hpp"
#include "io/shards.hpp"

namespace expertile::io {
namespace {

/// Where the layers are: in a language model, in one saved without its head, and in the two
/// spellings of one that sits inside a larger model.
constexpr std::array kLayerLists{"model.layers", "layers", "model.language_model.layers",
                                 "language_model.model.layers"};

/// The first of `options` that passes, or else the very first, for an error to name.
template <class Options, class Test>
auto first_that(const Options& options, const Test& test) {
  const auto found = std::ranges::find_if(options, test);
  return found != options.end() ? *found : options.front();
}

void check_alike(const std::vector<StoredMatrix>& matrices, const StoredMatrix& first) {
  for (const StoredMatrix& matrix : matrices) {
    if (matrix.encoding() != first.encoding()) {
      matrix.values->refuse(fmt::format(
          "is {}, expected {} like {}: gate and up, and all experts, must share a format",
          matrix.encoding(), first.encoding(), first.values->name));
    }
  }
}

/// Every `step`th weight, from `first` on.
std::vector<Weight> weights_of(const std::vector<StoredMatrix>& matrices, std::size_t first = 0,
                               std::size_t step = 1) {
  std::vector<Weight> weights;
  for (std::size_t i = first; i < matrices.size(); i += step) weights.push_back(matrices[i].weight);
  return weights;
}

class BlockReader {
 public:
  BlockReader(const std::filesystem::path& folder, const Config& config, int layer)
      : config_(config), family_(*config.family), shards_(folder) {
    std::vector<std::string> blocks;
    for (const char* layers : kLayerLists) {
      for (const std::string_view block : family_.block) {
        blocks.push_back(fmt::format("{}.{}.{}", layers, layer, block));
      }
    }
    block_ = first_that(blocks, [&](const std::string& name) { return shards_.has_module(name); });
  }

  StoredLayer read() {
    StoredLayer layer{.router = read_router(),
                      .router_bias = read_selection_bias(),
                      .routing = config_.routing,
                      .experts = read_experts(routed_names(), config_.experts, config_.width),
                      .shared = {}};
    if (config_.shared_width > 0) {
      layer.shared = read_experts(family_.shared, std::nullopt, config_.shared_width);
    }
    check_nothing_left();
    return layer;
  }

 private:
  std::string module(std::string_view pattern, int expert = 0) const {
    return block_ + '.' + fmt::format(fmt::runtime(pattern), expert);
  }

  bool has(std::string_view pattern) const {
    return !pattern.empty() && has_weights(shards_, module(pattern));
  }

  /// Prefers names that are all there, since alternatives may have some in common.
  const ExpertNames& routed_names() const {
    return *std::ranges::max_element(family_.experts, {}, [&](const ExpertNames& names) {
      return int{has(names.gate)} + int{has(names.up)} + int{has(names.down)};
    });
  }

  Weight read_router() {
    const auto name = first_that(family_.router, [&](std::string_view one) { return has(one); });
    return read_module(shards_, module(name), {.rows = config_.experts, .columns = config_.hidden})
        .front()
        .weight;
  }

  std::optional<Tensor> read_selection_bias() {
    if (family_.selection_bias.empty()) return std::nullopt;
    return shards_.at(module(family_.selection_bias))
        .of({DType::kFloat32, DType::kBFloat16, DType::kFloat16}, "a bias")
        .shaped({config_.experts})
        .view();
  }

  std::vector<StoredMatrix> read_projection(std::string_view pattern, ModuleShape shape) {
    if (pattern.find("{}") == std::string_view::npos) {
      return read_module(shards_, module(pattern), shape);
    }
    const int count = std::exchange(shape.stack, std::nullopt).value_or(1);
    std::vector<StoredMatrix> matrices;
    for (int expert = 0; expert < count; ++expert) {
      std::ranges::move(read_module(shards_, module(pattern, expert), shape),
                        std::back_inserter(matrices));
    }
    return matrices;
  }

  ExpertWeights read_experts(const ExpertNames& names, std::optional<int> count,
                             std::int64_t width) {
    const bool fused = names.up.empty();
    const ModuleShape widening{count, fused ? 2 : 1, width, config_.hidden};
    const auto gate = read_projection(names.gate, widening);
    const auto up = fused ? gate : read_projection(names.up, widening);
    const auto down = read_projection(names.down, {count, 1, config_.hidden, width});
    check_alike(gate, gate.front());
    check_alike(up, gate.front());
    check_alike(down, down.front());
    return {.gate = weights_of(gate, 0, widening.parts),
            .up = weights_of(up, widening.parts - 1, widening.parts),
            .down = weights_of(down)};
  }

  /// A bias, a smoothing scale or a further expert changes the result, so none may go unnoticed.
  void check_nothing_left() {
    for (const std::string& name : shards_.unread(block_)) {
      if (is_activation_scale(name)) continue;
      if (const StoredTensor& tensor = shards_.at(name); tensor.shape.product() > 0) {
        tensor.refuse(fmt::format(
            "is not implemented: it has no place in the {} layer that config.json describes",
            family_.model_type));
      }
    }
  }

  const Config& config_;
  const Family& family_;
  Shards shards_;
  std::string block_;
};

}  // namespace

StoredLayer map_layer(const std::filesystem::path& folder, std::optional<int> layer) {
  const Config config = read_config(folder);
  return BlockReader(folder, config, config.choose_layer(layer)).read();
}

}  // namespace expertile::io
