// Preparing a checkpoint for use: quantising it, examining it, and compiling its kernels.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "expertile/export.hpp"
#include "expertile/moe.hpp"

namespace expertile {

/// How far rounding moved a layer's experts: |quantised - original| / |original|, in the 2-norm.
struct QuantizedLayer {
  int layer = 0;
  double error = 0;
  double worst_error = 0;  ///< Of any one matrix...
  std::string worst;       ///< ...and its module.
};

struct QuantizeProgress {
  std::uint64_t bytes_read = 0;
  std::uint64_t bytes_in_all = 0;
  std::optional<QuantizedLayer> finished{};  ///< Once for each layer.
};

/// Copies a Hugging Face checkpoint to the new folder `to`, with its experts rounded to NVFP4 or
/// MXFP4 as compressed-tensors stores them. It holds about one shard in memory, and `to` appears
/// only once it is whole. `report` is called after each matrix, and may throw to stop the work.
EXPERTILE_API void quantize_checkpoint(const std::filesystem::path& from,
                                       const std::filesystem::path& to, Format format,
                                       const std::function<void(const QuantizeProgress&)>& report);

struct Finding {
  bool is_fault = false;  ///< The layer cannot give right results. Else it is only suspect.
  std::string text;
};

/// Reads every value that could be amiss: all but the codes of four bits. The tensors are on the
/// host, as `read_layer` gives them.
EXPERTILE_API std::vector<Finding> examine(const LayerWeights& weights);

struct Precompiled {
  int kernels = 0;
  int compiled = 0;  ///< The others were in the cache already.
};

/// Puts in the kernel cache all that `MoE(weights)` would compile on a GPU of `architecture`, such
/// as "sm_90". It needs NVRTC, but no GPU or driver. Throws if the cache cannot be written.
EXPERTILE_API Precompiled precompile(const LayerWeights& weights, std::string_view architecture,
                                     Activations activations = Activations::kExact);

}  // namespace expertile
