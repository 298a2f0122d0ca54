// The contract between the public API and a back end. The API validates every argument, splits
// large batches and straightens strided tokens, so a back end sees only well-formed work.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "expertile/device.hpp"
#include "expertile/quantize.hpp"
#include "expertile/routing.hpp"
#include "expertile/tensor.hpp"
#include "ops/experts.hpp"
#include "ops/grouped_gemm.hpp"
#include "ops/linear.hpp"
#include "ops/router.hpp"
#include "ops/topk.hpp"

namespace expertile::ops {

/// One for each device, alive until the process ends. Tensors are on that device and not empty,
/// unless a comment says otherwise; inputs may have any strides, and outputs are contiguous.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Aligned to 256 bytes.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) const = 0;
  /// Copies between any two of this device and the host, and waits for `stream`.
  virtual void copy_bytes(void* to, const void* from, std::size_t bytes, Stream stream) const = 0;
  /// Copies elements [first, first + count) of `from`, counted in row-major order.
  virtual void copy_elements(void* to, const Tensor& from, std::int64_t first, std::int64_t count,
                             Stream stream) const = 0;
  virtual void synchronize(Stream stream) const = 0;
  virtual std::vector<double> time_runs(int repeats,
                                        const std::function<void(Stream)>& work) const = 0;

  virtual void quantize(const Tensor& weight, const QuantizedTensor& out, Stream stream) const = 0;
  /// A single global scale may be on the host.
  virtual void dequantize(const QuantizedTensor& weight, const Tensor& out,
                          Stream stream) const = 0;
  virtual void copy_scales(const QuantizedTensor& weight, ScaleLayout layout, const Tensor& out,
                           Stream stream) const = 0;

  virtual void route(const Tensor& logits, const Routing& routing,
                     const std::optional<Tensor>& bias, const Tensor& ids, const Tensor& weights,
                     Stream stream) const = 0;

  virtual std::size_t topk_workspace_size(const TopKCall& call) const = 0;
  virtual void topk(const TopKCall& call, Arena arena, Stream stream) const = 0;

  virtual std::size_t grouped_gemm_workspace_size(const GroupedGemmCall& call) const = 0;
  virtual void grouped_gemm(const GroupedGemmCall& call, Arena arena, Stream stream) const = 0;

  /// These four wait for `stream`, and keep no reference to the tensors that they were given.
  virtual std::unique_ptr<PackedMatrices> pack(const PackedSpec& spec,
                                               std::span<const Matrix> matrices,
                                               Stream stream) const = 0;
  virtual std::unique_ptr<ExpertsKernel> build_experts(const ExpertsSpec& spec,
                                                       const ExpertMatrices& matrices,
                                                       Stream stream) const = 0;
  virtual std::unique_ptr<Linear> build_linear(const LinearSpec& spec, const Matrix& matrix,
                                               Stream stream) const = 0;
  virtual std::unique_ptr<Router> build_router(const RouterSpec& spec, Stream stream) const = 0;
};

}  // namespace expertile::ops
