// What config.json says of a model's MoE layers.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "expertile/routing.hpp"
#include "io/families.hpp"

namespace expertile::io {

struct Config {
  std::filesystem::path file;
  const Family* family = nullptr;
  int layers = 0;
  std::vector<int> moe_layers;    ///< Ascending, and never empty.
  std::vector<int> table_layers;  ///< Those of them that have an expert table.
  int experts = 0;
  std::int64_t hidden = 0;
  std::int64_t width = 0;
  std::int64_t shared_width = 0;        ///< Zero if there is no shared expert.
  std::int64_t latent_width = 0;        ///< Zero if the routed experts work at `hidden`.
  std::optional<float> latent_epsilon;  ///< If their sum has a norm.
  Activation activation;
  Routing routing;

  /// `layer`, if it has experts; by default, the first that has.
  int choose_layer(std::optional<int> layer) const;
};

/// Refuses, by name, a family or an option that is not implemented.
Config read_config(const std::filesystem::path& folder);

}  // namespace expertile::io
