// What the user asked for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "expertile/experts.hpp"

namespace expertile::cli {

struct LayerShape {
  std::int64_t hidden = 0;
  std::int64_t width = 0;
  int experts = 0;
  int top_k = 0;

  bool operator==(const LayerShape&) const = default;
};

inline constexpr LayerShape kQwen3Shape{.hidden = 2048, .width = 768, .experts = 128, .top_k = 8};

struct Options {
  std::optional<std::string> checkpoint;
  std::optional<int> layer;
  LayerShape shape = kQwen3Shape;  ///< Of the layer that is made when there is no checkpoint.
  Format format = Format::kNvfp4;  ///< Of that layer, or what `quantize` writes.
  std::uint32_t seed = 0;
  std::optional<Device> device;
  std::optional<DType> dtype;
  std::optional<std::int64_t> rows_to_check;
  bool json = false;

  // Of `run`.
  std::int64_t tokens = 128;
  std::optional<std::string> input;
  std::optional<std::string> input_tensor;
  std::optional<std::string> output;  ///< And of `quantize`.
  bool force = false;

  // Of `bench`.
  std::vector<std::int64_t> token_counts{1, 16, 128, 1024, 8192};

  // Of `precompile`.
  std::vector<std::string> architectures;
  Activations activations = Activations::kExact;
};

}  // namespace expertile::cli
