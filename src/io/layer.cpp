#include "io/layer.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "io/config.hpp"
#include "io/dialects.hpp"
#include "io/shards.hpp"

namespace expertile::io {
namespace {

/// Where the layers are: in a language model, in one saved without its head, in the two
/// spellings of one that sits inside a larger model, in Nemotron, and in transformers' Kimi K2.5.
constexpr std::array kLayerLists{"model.layers",
                                 "layers",
                                 "model.language_model.layers",
                                 "language_model.model.layers",
                                 "backbone.layers",
                                 "language_model.model.blocks"};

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

/// `parent.child`, or the parent itself for an empty child.
std::string joined(const std::string& parent, std::string_view child) {
  return child.empty() ? parent : fmt::format("{}.{}", parent, child);
}

bool names_each_expert(std::string_view pattern) {
  return pattern.find("{}") != std::string_view::npos;
}

class BlockReader {
 public:
  BlockReader(const std::filesystem::path& folder, const Config& config, int layer,
              bool scans_scales)
      : scans_scales_(scans_scales),
        config_(config),
        family_(*config.family),
        has_table_(std::ranges::binary_search(config.table_layers, layer)),
        shards_(folder) {
    std::vector<std::string> blocks;
    for (const char* layers : kLayerLists) {
      for (const std::string_view block : family_.block) {
        blocks.push_back(joined(fmt::format("{}.{}", layers, layer), block));
      }
    }
    block_ = first_that(blocks, [&](const std::string& name) { return shards_.has_module(name); });
  }

  StoredLayer read() && {
    read_router();
    const ExpertNames& names = best_of(family_.experts);
    const bool has_latent = config_.latent_width > 0;
    if (has_latent) layer_.latent = read_latent();
    layer_.experts = read_experts(
        names, config_.experts, has_latent ? config_.latent_width : config_.hidden, config_.width);
    layer_.experts.weights_on_input = family_.weights_on_input;
    if (family_.biases) layer_.experts.biases = read_biases(names);
    if (config_.shared_width > 0) {
      layer_.shared =
          read_experts(best_of(family_.shared), std::nullopt, config_.hidden, config_.shared_width);
      if (!family_.shared_gate.empty())
        layer_.shared_gate = read_matrix(family_.shared_gate, 1, config_.hidden);
    }
    check_nothing_left();
    return std::move(layer_);
  }

 private:
  std::string module(std::string_view pattern, int expert = 0) const {
    return joined(block_, fmt::format(fmt::runtime(pattern), expert));
  }

  bool has(std::string_view pattern) const {
    return !pattern.empty() && has_weights(shards_, module(pattern));
  }

  std::string_view first_present(const Aliases& names) const {
    if (names.empty()) return "";
    return first_that(names, [&](std::string_view name) { return has(name); });
  }

  /// Prefers names that are all there, since alternatives may have some in common.
  const ExpertNames& best_of(const std::vector<ExpertNames>& options) const {
    return *std::ranges::max_element(options, {}, [&](const ExpertNames& names) {
      return int{has(names.gate)} + int{has(names.up)} + int{has(names.down)};
    });
  }

  const StoredTensor& floats(const std::string& name, const Shape& shape, std::string_view role) {
    return shards_.at(name)
        .of({DType::kFloat32, DType::kBFloat16, DType::kFloat16}, role)
        .shaped(shape);
  }

  /// One number for each expert, if the family has such a tensor.
  std::optional<Tensor> per_expert(std::string_view name, std::string_view role) {
    if (name.empty()) return std::nullopt;
    return floats(module(name), {config_.experts}, role).view();
  }

  Weight read_matrix(std::string_view name, std::int64_t rows, std::int64_t columns) {
    return read_module(shards_, module(name), {.rows = rows, .columns = columns}).front().weight;
  }

  Latent read_latent() {
    const LatentNames& names = family_.latent;
    const std::int64_t width = config_.latent_width;
    Latent latent{read_matrix(names.to_experts, width, config_.hidden),
                  read_matrix(names.from_experts, config_.hidden, width)};
    if (config_.latent_epsilon) {
      latent.norm = floats(module(names.norm) + ".weight", {width}, "a norm's weights").view();
      latent.epsilon = *config_.latent_epsilon;
    }
    return latent;
  }

  void read_router() {
    layer_.routing = config_.routing;
    layer_.router = read_matrix(first_present(family_.router), config_.experts, config_.hidden);
    layer_.router_extras.logit_bias = per_expert(family_.logit_bias, "a bias");
    layer_.router_extras.expert_scales = per_expert(family_.expert_scales, "scales");
    if (has_table_) {
      layer_.router_extras.expert_table = read_table();
    } else {
      layer_.router_bias = per_expert(first_present(family_.selection_bias), "a bias");
    }
    if (family_.router_channel_weights.empty()) return;
    layer_.channel_weights = {
        floats(module(family_.router_channel_weights), {config_.hidden}, "scales").view(),
        floats(module(family_.expert_channel_weights), {config_.hidden}, "a norm's weights")};
  }

  Tensor read_table() {
    const StoredTensor& stored =
        shards_.at(module(family_.expert_table)).of({DType::kInt64, DType::kInt32}, "expert ids");
    const std::int64_t tokens =
        stored.shape.rank() == 2 ? std::max<std::int64_t>(stored.shape[0], 1) : 1;
    Tensor table = stored.shaped({tokens, config_.routing.top_k}).view();
    const auto check = [&](auto id) {
      for (std::int64_t i = 0; i < table.size(); ++i) {
        std::memcpy(&id, table.data_as<std::byte>() + i * sizeof id, sizeof id);
        if (id < 0 || id >= config_.experts) {
          stored.refuse(fmt::format("holds {}, expected 0 to {}", id, config_.experts - 1));
        }
      }
    };
    stored.is(DType::kInt64) ? check(std::int64_t{}) : check(std::int32_t{});
    return table;
  }

  std::vector<StoredMatrix> read_projection(std::string_view pattern, ModuleShape shape) {
    const int count =
        names_each_expert(pattern) ? std::exchange(shape.stack, std::nullopt).value_or(1) : 1;
    std::vector<StoredMatrix> matrices;
    for (int expert = 0; expert < count; ++expert) {
      layer_.expert_modules.push_back({module(pattern, expert), shape});
      std::ranges::move(
          read_module(shards_, layer_.expert_modules.back().name, shape, scans_scales_),
          std::back_inserter(matrices));
    }
    return matrices;
  }

  ExpertWeights read_experts(const ExpertNames& names, std::optional<int> count,
                             std::int64_t hidden, std::int64_t width) {
    const bool gated = !names.gate.empty();
    const bool fused = names.up.empty();
    const ModuleShape widening{count,  fused ? 2 : 1,     width,
                               hidden, names.interleaved, names.transposed};
    const auto first = read_projection(gated ? names.gate : names.up, widening);
    const auto up = gated && !fused ? read_projection(names.up, widening) : first;
    const auto down =
        read_projection(names.down, {count, 1, hidden, width, false, names.transposed});
    check_alike(first, first.front());
    check_alike(up, first.front());
    check_alike(down, down.front());
    ExpertWeights weights{.gate = {},
                          .up = weights_of(up, widening.parts - 1, widening.parts),
                          .down = weights_of(down),
                          .activation = config_.activation};
    if (gated) weights.gate = weights_of(first, 0, widening.parts);
    return weights;
  }

  /// [E, rows], copied from the modules of single experts.
  Tensor gather_biases(std::string_view pattern, std::int64_t rows) {
    const auto bytes = std::make_shared<std::vector<std::byte>>();
    const DType dtype = floats(module(pattern) + ".bias", {rows}, "a bias").view().dtype();
    for (int expert = 0; expert < config_.experts; ++expert) {
      const Tensor bias = shards_.at(module(pattern, expert) + ".bias")
                              .of({dtype}, "a bias like the first expert's")
                              .shaped({rows})
                              .view();
      std::copy_n(bias.data_as<std::byte>(), bias.bytes(), std::back_inserter(*bytes));
    }
    return {bytes->data(), dtype, {config_.experts, rows}, {rows, 1}, Device::cpu(), bytes};
  }

  ExpertBiases read_biases(const ExpertNames& names) {
    const std::int64_t width = config_.width;
    if (names_each_expert(names.down) && shards_.contains(module(names.down) + ".bias")) {
      return {gather_biases(names.gate, width), gather_biases(names.up, width),
              gather_biases(names.down, config_.hidden)};
    }
    const ExpertNames& stacks = family_.experts.front();
    const Tensor both =
        floats(module(stacks.gate) + "_bias", {config_.experts, 2 * width}, "biases").view();
    const auto part = [&](int index) {
      return both.view(index * (stacks.interleaved ? 1 : width), {config_.experts, width},
                       {2 * width, stacks.interleaved ? 2 : 1});
    };
    return {
        part(0), part(1),
        floats(module(stacks.down) + "_bias", {config_.experts, config_.hidden}, "biases").view()};
  }

  /// A bias, a smoothing scale or a further expert changes the result, so none may go unnoticed.
  void check_nothing_left() {
    std::vector<std::string> unread;
    for (const std::string_view part : family_.parts) {
      std::ranges::move(shards_.unread(joined(block_, part)), std::back_inserter(unread));
    }
    for (const std::string& name : unread) {
      if (is_activation_scale(name)) continue;
      if (const StoredTensor& tensor = shards_.at(name); tensor.shape.product() > 0) {
        tensor.refuse(fmt::format(
            "is not implemented: it has no place in the {} layer that config.json describes",
            family_.model_type));
      }
    }
  }

  bool scans_scales_;
  const Config& config_;
  const Family& family_;
  bool has_table_;
  Shards shards_;
  std::string block_;
  StoredLayer layer_;
};

}  // namespace

StoredLayer map_layer(const std::filesystem::path& folder, std::optional<int> layer,
                      bool scans_scales) {
  const Config config = read_config(folder);
  return BlockReader(folder, config, config.choose_layer(layer), scans_scales).read();
}

}  // namespace expertile::io
