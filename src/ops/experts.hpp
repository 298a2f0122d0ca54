// The experts' side of the back-end contract.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/arena.hpp"
#include "expertile/experts.hpp"
#include "ops/encoding.hpp"

namespace expertile::ops {

/// Far above any real model, and low enough that kernels index within a matrix in 32 bits.
inline constexpr std::int64_t kMaxWidth = std::int64_t{1} << 17;

/// One [N, K] matrix as the caller gave it, with any strides and, if it comes from a file, any
/// alignment. A GPU's back end may also get one on the host, which is then contiguous.
struct Matrix {
  Tensor values;  ///< Dense [N, K], or codes.
  Tensor scales;  ///< A matrix if row-major; contiguous if swizzled. Empty for dense values.
  ScaleLayout scale_layout = ScaleLayout::kRowMajor;
  float global_scale = 1.0F;  ///< Finite.
};

/// One matrix for each expert.
struct ExpertMatrices {
  std::vector<Matrix> gate;  ///< Empty if the activation takes none.
  std::vector<Matrix> up;
  std::vector<Matrix> down;
  /// [E, 2, I] of gate and up, or [E, 1, I] of up alone; then [E, 1, H]. Empty if the spec has
  /// none.
  std::vector<float> gate_up_biases{};
  std::vector<float> down_biases{};
};

struct ExpertsSpec {
  int experts = 0;
  std::int64_t hidden = 0;        ///< A multiple of 16 if gate and up are quantised.
  std::int64_t intermediate = 0;  ///< A multiple of 16 if down is quantised.
  Packing gate_up = Encoding::kNvfp4;
  Packing down = Encoding::kNvfp4;
  Activation activation{};
  bool batch_invariant = false;
  Device device;
  bool fp8 = false;  ///< Only with NVFP4 weights, on a GPU.
  bool gate_up_biases = false;
  bool down_biases = false;
  bool weights_on_input = false;

  /// The matrices that the tokens meet: gate and up, or up alone.
  int input_matrices() const { return activation.is_gated() ? 2 : 1; }
  bool suits_fp8() const { return gate_up == Encoding::kNvfp4 && down == Encoding::kNvfp4; }
};

class ExpertsKernel;

/// One batch of at least one token. Arrays are contiguous, and `x` is aligned to 16 bytes.
struct ExpertsCall {
  std::int64_t tokens = 0;
  int top_k = 0;                   ///< 0 to kMaxTopK.
  DType dtype = DType::kBFloat16;  ///< Of `x` and `y`; `check_token_type` has accepted it.
  const void* x = nullptr;
  const void* ids = nullptr;
  DType ids_dtype = DType::kInt32;  ///< int32 or int64.
  const void* weights = nullptr;
  DType weights_dtype = DType::kFloat32;  ///< float32, float16 or bfloat16.
  void* y = nullptr;
  /// One expert of the same back end and hidden size, added last.
  const ExpertsKernel* shared = nullptr;
  const float* shared_weights = nullptr;  ///< Of its result, for each token. Null stands for ones.
};

/// Packed experts on one device.
class ExpertsKernel {
 public:
  explicit ExpertsKernel(ExpertsSpec spec) : spec_(std::move(spec)) {}
  virtual ~ExpertsKernel() = default;

  const ExpertsSpec& spec() const { return spec_; }
  virtual std::size_t weight_bytes() const = 0;
  /// Throws a TypeError that starts with `operation` unless these experts can take such tokens.
  virtual void check_token_type(std::string_view operation, DType dtype) const = 0;

  /// The most tokens that one `run` should take, so that its workspace stays bounded.
  virtual std::int64_t max_tokens(int top_k, const ExpertsKernel* shared) const = 0;
  /// Takes from `arena` at least what `run` takes for any call with up to `tokens` tokens.
  virtual void reserve(Arena& arena, std::int64_t tokens, int top_k,
                       const ExpertsKernel* shared) const = 0;
  virtual void run(const ExpertsCall& call, Arena arena, Stream stream) const = 0;

 private:
  ExpertsSpec spec_;
};

/// Throws unless the weights form experts.
ExpertsSpec describe_experts(const ExpertWeights& weights, const ExpertsOptions& options);

/// The biases of [E, parts, N] in the order of packed rows: for each expert, `padded` values, in
/// which the parts take turns with `run` rows each. The rest are zero.
std::vector<float> deal_biases(std::span<const float> biases, int experts, int parts, int run,
                               std::int64_t padded);

/// What `pack` calls its argument. The errors below take a name that starts with "latent." for
/// an argument of `MoE`, and any other for one of `Experts`.
inline constexpr std::string_view kPackedProjection = "weight";

/// Such as "Experts: gate of expert 3".
std::string matrix_name(std::string_view projection, std::int64_t index);

/// For a back end that finds such a block scale, or such an FP8 code, while it packs.
[[noreturn]] void fail_not_finite(std::string_view projection, int expert, Encoding encoding);
[[noreturn]] void fail_global_scale(std::string_view projection, std::int64_t expert, float scale);

}  // namespace expertile::ops
