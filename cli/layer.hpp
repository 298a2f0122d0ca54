// The layer that a command runs, and what one call of it costs.
#pragma once

#include <cstdint>
#include <string>

#include "cli/options.hpp"
#include "expertile/moe.hpp"

namespace expertile::cli {

struct Layer {
  std::string source;    ///< Where it comes from, in words.
  LayerWeights weights;  ///< As stored, for the reference.
  MoE moe;
  double build_seconds = 0;

  std::int64_t hidden() const { return moe.hidden_size(); }
  /// The type of tokens that suits its model.
  DType natural_dtype() const;
  double flops_per_token() const;
  /// What must move if `experts_used` experts get tokens: their stored weights, those that
  /// every token meets, and the tokens in and out.
  double bytes_moved(std::int64_t experts_used, const Tensor& tokens) const;
};

/// From the checkpoint, or else random weights.
Layer build_layer(const Options& options);

/// A format or a dense type; those of gate and down if they differ.
std::string format_of(const ExpertWeights& weights);

/// Some experts, as they are stored.
struct Contents {
  std::int64_t count = 0;
  std::int64_t hidden = 0;
  std::int64_t width = 0;
  std::string format;
  std::size_t bytes = 0;
};
Contents contents_of(const ExpertWeights& weights);

}  // namespace expertile::cli
