#include "cpu/backend.hpp"

#include <fmt/format.h>
#include <omp.h>

#include <chrono>
#include <cstring>

#include "cpu/experts.hpp"
#include "cpu/grouped_gemm.hpp"
#include "cpu/kernels.hpp"
#include "cpu/linear.hpp"
#include "cpu/memory.hpp"
#include "cpu/quantize.hpp"
#include "cpu/route.hpp"
#include "cpu/router.hpp"
#include "cpu/strided.hpp"
#include "cpu/topk.hpp"

namespace expertile::cpu {
namespace {

class CpuBackend final : public ops::Backend {
 public:
  std::shared_ptr<void> allocate(std::size_t bytes) const override { return cpu::allocate(bytes); }

  void copy_bytes(void* to, const void* from, std::size_t bytes, Stream /*stream*/) const override {
    std::memcpy(to, from, bytes);
  }

  void copy_elements(void* to, const Tensor& from, std::int64_t first, std::int64_t count,
                     Stream /*stream*/) const override {
    cpu::copy_elements(to, from, first, count);
  }

  void synchronize(Stream /*stream*/) const override {}

  std::vector<double> time_runs(int repeats,
                                const std::function<void(Stream)>& work) const override {
    std::vector<double> seconds(repeats);
    for (double& elapsed : seconds) {
      const auto start = std::chrono::steady_clock::now();
      work({});
      elapsed = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    return seconds;
  }

  void quantize(const Tensor& weight, const QuantizedTensor& out,
                Stream /*stream*/) const override {
    cpu::quantize(weight, out);
  }

  void dequantize(const QuantizedTensor& weight, const Tensor& out,
                  Stream /*stream*/) const override {
    cpu::dequantize(weight, out);
  }

  void copy_scales(const QuantizedTensor& weight, ScaleLayout layout, const Tensor& out,
                   Stream /*stream*/) const override {
    cpu::copy_scales(weight, layout, out);
  }

  void route(const Tensor& logits, const Routing& routing, const std::optional<Tensor>& bias,
             const Tensor& ids, const Tensor& weights, Stream /*stream*/) const override {
    cpu::route(logits, routing, bias, ids, weights);
  }

  std::size_t topk_workspace_size(const ops::TopKCall& call) const override {
    return cpu::topk_workspace_size(call);
  }

  void topk(const ops::TopKCall& call, Arena arena, Stream /*stream*/) const override {
    cpu::topk(call, arena);
  }

  std::size_t grouped_gemm_workspace_size(const ops::GroupedGemmCall& call) const override {
    return cpu::grouped_gemm_workspace_size(call);
  }

  void grouped_gemm(const ops::GroupedGemmCall& call, Arena arena,
                    Stream /*stream*/) const override {
    cpu::grouped_gemm(call, arena);
  }

  std::unique_ptr<ops::PackedMatrices> pack(const ops::PackedSpec& spec,
                                            std::span<const ops::Matrix> matrices,
                                            Stream /*stream*/) const override {
    return cpu::pack(spec, matrices);
  }

  std::unique_ptr<ops::ExpertsKernel> build_experts(const ops::ExpertsSpec& spec,
                                                    const ops::ExpertMatrices& matrices,
                                                    Stream /*stream*/) const override {
    return cpu::build_experts(spec, matrices);
  }

  std::unique_ptr<ops::Linear> build_linear(const ops::LinearSpec& spec, const ops::Matrix& matrix,
                                            Stream /*stream*/) const override {
    return cpu::build_linear(spec, matrix);
  }

  std::unique_ptr<ops::Router> build_router(const ops::RouterSpec& spec,
                                            Stream /*stream*/) const override {
    return cpu::build_router(spec);
  }
};

}  // namespace

const ops::Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

BackendStatus status() {
  return {.name = "cpu",
          .device = Device::cpu(),
          .available = true,
          .detail = fmt::format("{}, {} threads", best_kernels().name(), omp_get_max_threads())};
}

}  // namespace expertile::cpu
