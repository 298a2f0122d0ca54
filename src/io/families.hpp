// What sets one family of models apart: its keys in config.json and the names of its tensors.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "expertile/activation.hpp"
#include "expertile/routing.hpp"

namespace expertile::io {

/// Spellings of one thing. The first that the checkpoint has is used, and errors name the first.
using Aliases = std::vector<std::string_view>;

/// The modules that hold the three projections, relative to the MoE block.
struct ExpertNames {
  /// Has `{}` for the expert's number if each expert is a module; else the modules are stacks.
  std::string_view gate;  ///< Empty if the experts have none.
  std::string_view up;    ///< Empty if its rows are in the gate's module.
  std::string_view down;
  /// There, the rows of gate and up alternate; else the gate's come first.
  bool interleaved = false;
  bool transposed = false;  ///< Stacks are [E, K, N].
};

/// A list in config.json that names the kind of each layer.
struct LayerTypes {
  std::string_view key{};
  Aliases sparse{};
  Aliases dense{};
  std::string_view by_table{};  ///< A layer whose experts follow from the token's id.
};

/// Routed experts that work at a width of their own, if the configuration names one.
struct LatentNames {
  std::string_view width_key{};
  std::string_view to_experts{};  ///< Modules, relative to the MoE block, as is `norm`.
  std::string_view from_experts{};
  std::string_view norm_key{};  ///< Whether there is one. It has "rms_norm_eps".
  std::string_view norm{};
};

/// An option of which one value is implemented. It may be absent.
struct FixedOption {
  std::string_view key;
  std::string_view json;
};

/// A key left empty is one that the family does not have.
struct Family {
  std::string_view model_type;

  Aliases experts_key;
  std::string_view width_key;
  std::string_view shared_count_key{};  ///< The shared expert is this many times as wide...
  std::string_view shared_width_key{};  ///< ...or this wide.
  LatentNames latent{};

  std::string_view activation_key = "hidden_act";
  Activation::Kind activation = Activation::kSwiglu;  ///< If that key is absent.
  std::optional<ClampedSwiglu> clamp{};               ///< "swiglu_limit" replaces its limit.
  bool has_situ = false;                              ///< Whether that key may say "situ".
  /// Of the routed experts: each module's ".bias", or "_bias" after the first of `experts`.
  bool biases = false;
  bool weights_on_input = false;

  Routing routing{};  ///< What holds unless one of the keys below says otherwise.
  std::string_view top_k_key = "num_experts_per_tok";
  std::string_view renormalize_key{};
  std::string_view scale_key{};
  std::string_view method_key{};  ///< "greedy", or "group_limited_greedy" to choose groups first.
  bool always_groups = false;
  std::string_view groups_key = "n_group";

  // Which layers have experts. The first of these three that a checkpoint has replaces all others.
  LayerTypes layer_types{};
  std::string_view pattern_key{};  ///< A string with a character for each layer, "E" for experts.
  std::string_view moe_layers_key{};
  std::string_view first_moe_layer_key{};
  std::string_view moe_layer_step_key{};  ///< Only the last of every so many layers has experts.
  std::string_view dense_layers_key{};
  std::string_view table_layers_key{};  ///< So many layers at the start have an expert table...
  int table_layers = 0;                 ///< ...or this many, if it is absent.

  std::vector<FixedOption> fixed{};

  Aliases block;      ///< The MoE block, relative to its layer. Empty if it is the layer itself...
  Aliases parts{""};  ///< ...of which only these modules then belong to it.
  Aliases router;
  std::vector<ExpertNames> experts;  ///< Alternatives, as with Aliases.
  std::vector<ExpertNames> shared{};
  std::string_view shared_gate{};

  // These are tensors, where the others are modules.
  Aliases selection_bias{};
  std::string_view logit_bias{};
  std::string_view expert_scales{};
  std::string_view expert_table{};
  /// In Gemma 4, router and experts read one normalised token, each under a weight of its own for
  /// every channel. The layer's input has the experts' applied already.
  std::string_view router_channel_weights{};
  std::string_view expert_channel_weights{};
};

std::span<const Family> families();

}  // namespace expertile::io
