// How each tool stores the weights of a linear module.
//
// The tensors themselves tell which tool wrote a module, and whether it was quantised at all. Lists
// of ignored modules are therefore never matched: each tool has its own patterns, written for the
// names in its memory, which need not be those in the files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "expertile/experts.hpp"
#include "io/json.hpp"
#include "io/shards.hpp"

namespace expertile::io {

/// Refuses, by name, a method or an option that is not implemented. `config` is the
/// quantization_config of config.json, which may be absent.
void check_quantization(const Json& config, const std::filesystem::path& folder);

/// A module holds [parts * rows, columns], or a stack of those.
struct ModuleShape {
  std::optional<int> stack{};
  int parts = 1;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  bool interleaved = false;  ///< The rows of the parts alternate.
  bool transposed = false;   ///< Columns come before rows, except in gpt-oss's blocks.
};

/// One [rows, columns] matrix, as a view of the files.
struct StoredMatrix {
  Weight weight;
  const StoredTensor* values;  ///< Holds its dense values or its codes.

  /// Such as "nvfp4" or "BF16".
  std::string encoding() const;
};

/// Whether any tool's tensors of `module` are there.
bool has_weights(const Shards& shards, const std::string& module);

/// What its codes say of a module that is one quantised matrix. Nothing for any other.
std::optional<ModuleShape> quantized_matrix_shape(Shards& shards, const std::string& module);

/// The matrices of `module`, by expert and then by part. `scans_scales` reads every block scale, to
/// name the tensor of one that is not finite; packing would name only its expert.
std::vector<StoredMatrix> read_module(Shards& shards, const std::string& module,
                                      const ModuleShape& shape, bool scans_scales = true);

/// Whether a tensor serves only to quantise activations, which are left unquantised here.
bool is_activation_scale(std::string_view name);

}  // namespace expertile::io
