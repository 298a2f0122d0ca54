// Gathering one MoE layer from the files of a checkpoint.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "expertile/moe.hpp"
#include "io/dialects.hpp"

namespace expertile::io {

/// A module of the routed experts or of the shared one.
struct ExpertModule {
  std::string name;
  ModuleShape shape;
};

/// See `Family::router_channel_weights`. Both are [H].
struct ChannelWeights {
  Tensor router;
  StoredTensor experts;
};

/// Views of the mapped files, with one matrix for each expert.
struct StoredLayer {
  Weight router;
  std::optional<Tensor> router_bias;
  RouterExtras router_extras;
  std::optional<Weight> shared_gate;  ///< [1, H]
  std::optional<ChannelWeights> channel_weights;
  Routing routing;
  ExpertWeights experts;
  std::optional<ExpertWeights> shared;
  std::optional<Latent> latent;
  std::vector<ExpertModule> expert_modules;
};

/// `scans_scales` is as for `read_module`, and concerns the experts.
StoredLayer map_layer(const std::filesystem::path& folder, std::optional<int> layer,
                      bool scans_scales = true);

}  // namespace expertile::io
