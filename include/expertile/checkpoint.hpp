#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "expertile/export.hpp"
#include "expertile/moe.hpp"
#include "expertile/tensor.hpp"

namespace expertile {

/// The layers of the Hugging Face checkpoint in `folder` that have experts. Reads only config.json.
EXPERTILE_API std::vector<int> moe_layers(const std::filesystem::path& folder);

/// Layer `layer` of that checkpoint; by default, its first MoE layer. The tensors are read-only
/// views of the mapped files, of any alignment; the files must not change while they live.
EXPERTILE_API LayerWeights read_layer(const std::filesystem::path& folder,
                                      std::optional<int> layer = {});

/// One of `count` consecutive parts, which are as nearly equal as they can be.
struct Part {
  int index = 0;
  int count = 1;
};

struct ReadOptions {
  Part experts_part{};
  /// Of every expert's channels, in whole blocks of scales. The results of all parts add up to the
  /// layer's, so only the first has the bias of down.
  Part width_part{};
  /// Rounds dense weights to this format, in new memory on `device`.
  std::optional<Format> quantize{};
  Device device{};
};

/// The routed experts of that layer. Of a part, it touches only the pages that hold it.
EXPERTILE_API ExpertWeights read_experts(const std::filesystem::path& folder,
                                         std::optional<int> layer = {},
                                         const ReadOptions& options = {});

namespace io {
class Shards;
}

/// A checkpoint's tensors as they were before it was quantised: each quantised linear module is one
/// tensor, MODULE.weight, beside its bias. It serves one thread at a time.
class EXPERTILE_API Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);

  std::vector<std::string> names() const;
  /// A copy on the host. What was quantised comes as float32.
  Tensor read(const std::string& name) const;

 private:
  std::shared_ptr<io::Shards> shards_;
};

/// The names in a safetensors file, sorted.
EXPERTILE_API std::vector<std::string> tensor_names(const std::filesystem::path& file);

/// A copy, on the host, of one tensor of a safetensors file.
EXPERTILE_API Tensor read_tensor(const std::filesystem::path& file, std::string_view name);

/// Saves tensors of any device and strides as a safetensors file. The file appears, or replaces an
/// older one, only once it is whole.
EXPERTILE_API void write_tensors(const std::filesystem::path& file,
                                 const std::map<std::string, Tensor>& tensors, Stream stream = {});

}  // namespace expertile
