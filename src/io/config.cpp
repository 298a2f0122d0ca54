#include "io/config.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <system_error>
#include <utility>

#include "io/dialects.hpp"
#include "io/file.hpp"
#include "io/json.hpp"

namespace expertile::io {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

/// Far above any real model, and low enough that no product of them overflows.
constexpr int kMaxLayers = 1 << 16;
constexpr int kMaxWidth = 1 << 20;

constexpr std::array kMethods{"greedy"sv, "group_limited_greedy"sv};
constexpr std::string_view kSitu = "situ";
constexpr FixedOption kNoClamp{"swiglu_limit", "null"};

/// By their names in transformers.
constexpr std::array<std::pair<std::string_view, Activation::Kind>, 6> kActivations{
    {{"silu", Activation::kSwiglu},
     {"swish", Activation::kSwiglu},
     {"gelu", Activation::kGeglu},
     {"gelu_pytorch_tanh", Activation::kGegluTanh},
     {"gelu_new", Activation::kGegluTanh},
     {"relu2", Activation::kRelu2}}};

fs::path find_config(const fs::path& folder) {
  std::error_code error;
  if (fs::is_regular_file(folder, error)) {
    fail_in(folder, "it is a file, expected the folder that holds config.json");
  }
  if (!fs::is_directory(folder, error)) {
    fail_in(folder, "there is no such folder; a model on a hub must be downloaded first");
  }
  fs::path file = folder / "config.json";
  if (!is_present(file) && is_present(folder / "snapshots")) {
    fail_in(folder, "it is a Hugging Face cache, expected one of the folders in its snapshots/");
  }
  return file;
}

int integer_or(const Json& value, int fallback, int low, int high) {
  return value ? static_cast<int>(value.integer(low, high)) : fallback;
}

float positive(const Json& value) {
  const float number = value.finite_float();
  if (!std::isnormal(number) || number < 0) value.refuse("a positive number");
  return number;
}

Json first_present(const Json& model, const Aliases& keys) {
  const auto found = std::ranges::find_if(keys, [&](auto key) { return bool{model[key]}; });
  return model[found != keys.end() ? *found : keys.front()];
}

const Family& find_family(const Json& model_type) {
  std::vector<std::string_view> known;
  for (const Family& family : families()) known.push_back(family.model_type);
  return *std::ranges::find(families(), model_type.one_of(known), &Family::model_type);
}

void check_fixed(const Json& model, const FixedOption& option) {
  if (const Json value = model[option.key]; value && !value.equals(option.json)) {
    value.refuse(fmt::format("{}, the only value that is implemented", option.json));
  }
}

Activation read_activation(const Json& model, const Family& family) {
  Activation activation = family.activation;
  if (const Json given = model[family.activation_key]) {
    std::vector<std::string_view> names;
    for (const auto& [name, kind] : kActivations) {
      const bool fits = family.clamp ? kind == Activation::kSwiglu
                                     : Activation(kind).is_gated() == activation.is_gated();
      if (fits) names.push_back(name);
    }
    if (family.has_situ) names.push_back(kSitu);
    const std::string_view name = given.one_of(names);
    if (name == kSitu) {
      activation = Situ{positive(model["activation_situ_beta"]),
                        positive(model["activation_situ_linear_beta"])};
    } else {
      activation =
          std::ranges::find_if(kActivations, [&](auto one) { return one.first == name; })->second;
    }
  }
  if (!family.clamp) {
    check_fixed(model, kNoClamp);
    return activation;
  }
  ClampedSwiglu clamp = *family.clamp;
  if (const Json limit = model[kNoClamp.key]) clamp.limit = positive(limit);
  return clamp;
}

Routing read_routing(const Json& model, const Family& family, int experts) {
  Routing routing = family.routing;
  const Json renormalize = model[family.renormalize_key];
  if (renormalize) routing.renormalize = renormalize.boolean();
  if (renormalize.is_null()) routing.renormalize = false;  // Python takes None for false.
  if (const Json value = model[family.scale_key]) routing.scale = value.finite_float();
  const Json method = model[family.method_key];
  if (family.always_groups || (method && method.one_of(kMethods) != "greedy")) {
    routing.groups = static_cast<int>(model[family.groups_key].integer(1, experts));
    if (experts % routing.groups != 0) {
      model[family.groups_key].refuse(fmt::format("a divisor of the {} experts", experts));
    }
    routing.top_groups = static_cast<int>(model["topk_group"].integer(1, routing.groups));
  }
  const int eligible = experts / routing.groups * routing.top_groups;
  routing.top_k =
      static_cast<int>(model[family.top_k_key].integer(1, std::min(eligible, kMaxTopK)));
  return routing;
}

enum class LayerKind : std::uint8_t { kDense, kSparse, kByTable };

std::vector<LayerKind> listed_kinds(const Json& listed, const LayerTypes& types) {
  std::vector<LayerKind> kinds;
  Aliases known = types.dense;
  known.insert(known.end(), types.sparse.begin(), types.sparse.end());
  if (!types.by_table.empty()) known.push_back(types.by_table);
  for (const Json& element : listed.elements()) {
    const std::string_view name = element.one_of(known);
    const bool is_sparse = std::ranges::count(types.sparse, name) != 0;
    kinds.push_back(name == types.by_table ? LayerKind::kByTable
                    : is_sparse            ? LayerKind::kSparse
                                           : LayerKind::kDense);
  }
  return kinds;
}

std::vector<LayerKind> pattern_kinds(const Json& pattern) {
  if (pattern.string().find_first_not_of("EM*-") != std::string::npos) {
    pattern.refuse("one of E, M, * and - for each layer");
  }
  std::vector<LayerKind> kinds;
  for (const char layer : pattern.string()) {
    kinds.push_back(layer == 'E' ? LayerKind::kSparse : LayerKind::kDense);
  }
  return kinds;
}

std::set<std::int64_t> layer_set(const Json& list) {
  std::set<std::int64_t> layers;
  for (const Json& layer : list.elements()) layers.insert(layer.integer(-kMaxLayers, kMaxLayers));
  return layers;
}

std::vector<LayerKind> read_layer_kinds(const Json& model, const Family& family) {
  const Json count = model["num_hidden_layers"];
  const Json list = model[family.layer_types.key];
  if (const Json listed = list ? list : model[family.pattern_key]) {
    std::vector kinds = list ? listed_kinds(list, family.layer_types) : pattern_kinds(listed);
    const std::int64_t layers = count ? count.integer(1, kMaxLayers) : std::ssize(kinds);
    if (std::ssize(kinds) < layers)
      listed.refuse(fmt::format("a type for each of {} layers", layers));
    kinds.resize(layers);
    return kinds;
  }
  const Json named = model[family.moe_layers_key];
  const std::set sparse = layer_set(named);
  const std::set dense = layer_set(model[family.dense_layers_key]);
  const int first = integer_or(model[family.first_moe_layer_key], 0, 0, kMaxLayers);
  const int step = integer_or(model[family.moe_layer_step_key], 1, 1, kMaxLayers);
  const int tables = integer_or(model[family.table_layers_key], family.table_layers, 0, kMaxLayers);
  std::vector kinds(count.integer(1, kMaxLayers), LayerKind::kDense);
  for (int layer = first; layer < std::ssize(kinds); ++layer) {
    if (named ? sparse.contains(layer) : (layer + 1) % step == 0 && !dense.contains(layer)) {
      kinds[layer] = layer < tables ? LayerKind::kByTable : LayerKind::kSparse;
    }
  }
  return kinds;
}

}  // namespace

int Config::choose_layer(std::optional<int> layer) const {
  if (!layer) return moe_layers.front();
  if (*layer < 0 || *layer >= layers) {
    fail_in(file, "layer is {}, expected 0 to {}", *layer, layers - 1);
  }
  if (!std::ranges::binary_search(moe_layers, *layer)) {
    fail_in(file, "layer {} is dense, expected one with experts; the first is layer {}", *layer,
            moe_layers.front());
  }
  return *layer;
}

Config read_config(const fs::path& folder) {
  Config config;
  config.file = find_config(folder);
  const Json root = Json::read(config.file);
  // A model that takes images too describes its language model one level down.
  const Json model = root["text_config"] ? root["text_config"] : root;
  const Family& family = find_family((model["model_type"] ? model : root)["model_type"]);
  config.family = &family;

  config.activation = read_activation(model, family);
  for (const FixedOption& option : family.fixed) check_fixed(model, option);
  check_quantization((root["quantization_config"] ? root : model)["quantization_config"], folder);

  for (const LayerKind kind : read_layer_kinds(model, family)) {
    if (kind != LayerKind::kDense) config.moe_layers.push_back(config.layers);
    if (kind == LayerKind::kByTable) config.table_layers.push_back(config.layers);
    ++config.layers;
  }
  if (config.moe_layers.empty()) fail_in(config.file, "all {} layers are dense", config.layers);
  config.experts =
      static_cast<int>(first_present(model, family.experts_key).integer(1, kMaxExperts));
  config.hidden = model["hidden_size"].integer(1, kMaxWidth);
  config.width = model[family.width_key].integer(1, kMaxWidth);
  config.shared_width =
      family.shared_width_key.empty()
          ? config.width * integer_or(model[family.shared_count_key], 0, 0, kMaxExperts)
          : model[family.shared_width_key].integer(0, kMaxWidth);
  config.latent_width = integer_or(model[family.latent.width_key], 0, 1, kMaxWidth);
  if (const Json norm = model[family.latent.norm_key]; norm && norm.boolean()) {
    config.latent_epsilon = positive(model["rms_norm_eps"]);
  }
  config.routing = read_routing(model, family, config.experts);
  return config;
}

}  // namespace expertile::io
