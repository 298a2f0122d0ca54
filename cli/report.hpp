// What the commands print, as text and as JSON.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/ceilings.hpp"
#include "cli/check.hpp"
#include "cli/layer.hpp"
#include "cli/measure.hpp"
#include "expertile/checkpoint_tools.hpp"

namespace expertile::cli {

/// A layer on its device.
struct Setup {
  Layer layer;
  DType dtype;  ///< Of the tokens.
  BackendStatus backend;
  Ceilings ceilings;
};

struct Result {
  Measurement measurement;
  Check check;
};

struct Inspection {
  int layer = 0;
  std::optional<Contents> experts{};  ///< Unless the layer cannot be read.
  std::optional<Contents> shared{};
  std::vector<Finding> findings{};
};

void print_setup(const Setup& setup);
void print_measurement(const Measurement& measurement);
void print_check(const Result& result);
void print_table_head();
void print_table_row(const Result& result);
void print_backends(std::span<const BackendStatus> backends);
/// `done` is the share of the checkpoint that has been read.
void print_quantized_layer(const QuantizedLayer& layer, double done, bool with_head);
void print_quantized(const std::string& folder, double seconds);
void print_inspection(const Inspection& layer, bool with_head);
void print_totals(std::span<const Inspection> layers);

void print_json(const Setup& setup, std::span<const Result> results);
void print_json(std::span<const BackendStatus> backends);
void print_json(std::span<const QuantizedLayer> layers);
void print_json(std::span<const Inspection> layers);

}  // namespace expertile::cli
