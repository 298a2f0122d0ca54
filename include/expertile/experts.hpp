#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "expertile/activation.hpp"
#include "expertile/device.hpp"
#include "expertile/export.hpp"
#include "expertile/quantize.hpp"
#include "expertile/tensor.hpp"

namespace expertile {

/// One projection of every expert: a stack [E, N, K], or a list of E matrices [N, K].
using Projection = std::variant<Tensor, QuantizedTensor, std::vector<Weight>>;

/// Added to the projections' results. Each is float16, bfloat16 or float32, on any device.
struct ExpertBiases {
  std::optional<Tensor> gate{};  ///< [E, I]
  std::optional<Tensor> up{};    ///< [E, I]
  std::optional<Tensor> down{};  ///< [E, H]
};

/// Everything that defines E experts, before they are packed for a device.
struct ExpertWeights {
  std::optional<Projection> gate;  ///< [E, I, H], if the activation takes one.
  Projection up;                   ///< [E, I, H]
  Projection down;                 ///< [E, H, I]
  Activation activation{};
  ExpertBiases biases{};
  /// A token's weight scales the expert's input instead of its result, as in Llama 4.
  bool weights_on_input = false;
};

/// What the weights are multiplied by.
enum class Activations : std::uint8_t {
  kExact,  ///< The tokens as they are.
  /// Tokens, activations and weights are rounded to e4m3: lossy, and faster for large batches. It
  /// needs NVFP4 weights and a Hopper GPU.
  kFp8,
};

/// From "exact" or "fp8".
EXPERTILE_API Activations parse_activations(std::string_view text);

struct ExpertsOptions {
  /// Makes the bits of a token's result independent of the rest of its batch.
  bool batch_invariant = false;
  /// Where the experts run; by default, where their weights are.
  std::optional<Device> device{};
  /// The stream on which the weights are ready. Building waits for it.
  Stream stream{};
  Activations activations = Activations::kExact;
};

namespace ops {
class ExpertsKernel;
}

/// E feed-forward networks, down(activation(gate x, up x)). It is immutable: copies share the
/// packed weights, and any number of threads and streams may call it at once.
class EXPERTILE_API Experts {
 public:
  /// Packs its own copy of the weights, and compiles every kernel that a call can need.
  explicit Experts(const ExpertWeights& weights, const ExpertsOptions& options = {});
  /// SwiGLU experts with no biases.
  Experts(const Projection& gate, const Projection& up, const Projection& down,
          const ExpertsOptions& options = {})
      : Experts(ExpertWeights{gate, up, down}, options) {}

  int count() const;
  std::int64_t hidden_size() const;
  std::int64_t intermediate_size() const;
  const Activation& activation() const;
  Device device() const;
  /// The memory that the packed weights take.
  std::size_t weight_bytes() const;

  /// Enough workspace for any call with up to `tokens` tokens.
  std::size_t workspace_size(std::int64_t tokens, int top_k) const;

  /// y[t] = sum over j of weights[t, j] * expert ids[t, j] of x[t], skipping ids outside [0, E).
  /// `x` is [..., H]; `ids` (int32 or int64) and `weights` are [..., k]; `y` is contiguous, with
  /// the shape and type of `x`.
  void operator()(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& y,
                  Workspace workspace, Stream stream = {}) const;

 private:
  friend class MoE;
  std::shared_ptr<const ops::ExpertsKernel> kernel_;
};

}  // namespace expertile
