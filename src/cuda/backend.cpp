#include "cuda/backend.hpp"

#include <fmt/ranges.h>

#include <array>
#include <map>
#include <mutex>
#include <set>

#include "base/check.hpp"
#include "cuda/copy.hpp"
#include "cuda/experts.hpp"
#include "cuda/grouped/grouped_gemm.hpp"
#include "cuda/grouped/operands.hpp"
#include "cuda/linear.hpp"
#include "cuda/quantize.hpp"
#include "cuda/route.hpp"
#include "cuda/router.hpp"
#include "cuda/sm100/native.hpp"
#include "cuda/topk.hpp"
#include "jit/compiler.hpp"
#include "jit/gpu.hpp"

namespace expertile::cuda {
namespace {

/// Throws a DeviceError unless our kernels can be built for this GPU.
void check_usable(int index, const jit::GpuFacts& facts) {
  require<DeviceError>(facts.compute_capability >= 80,
                       "cuda:{} ({}) has compute capability {}.{}, expected 8.0 (Ampere) or later",
                       index, facts.name, facts.compute_capability / 10,
                       facts.compute_capability % 10);
  jit::nvrtc_version();
}

class CudaBackend final : public ops::Backend {
 public:
  explicit CudaBackend(int index) : gpu_(index) {}

  std::shared_ptr<void> allocate(std::size_t bytes) const override { return gpu_.allocate(bytes); }

  void copy_bytes(void* to, const void* from, std::size_t bytes, Stream stream) const override {
    gpu_.copy(to, from, bytes, stream);
    gpu_.synchronize(stream);
  }

  void copy_elements(void* to, const Tensor& from, std::int64_t first, std::int64_t count,
                     Stream stream) const override {
    cuda::copy_elements(gpu_, to, from, first, count, stream);
  }

  void synchronize(Stream stream) const override { gpu_.synchronize(stream); }

  std::vector<double> time_runs(int repeats,
                                const std::function<void(Stream)>& work) const override {
    return gpu_.time_graph(repeats, work);
  }

  void quantize(const Tensor& weight, const QuantizedTensor& out, Stream stream) const override {
    cuda::quantize(gpu_, weight, out, stream);
  }

  void dequantize(const QuantizedTensor& weight, const Tensor& out, Stream stream) const override {
    cuda::dequantize(gpu_, weight, out, stream);
  }

  void copy_scales(const QuantizedTensor& weight, ScaleLayout layout, const Tensor& out,
                   Stream stream) const override {
    cuda::copy_scales(gpu_, weight, layout, out, stream);
  }

  void route(const Tensor& logits, const Routing& routing, const std::optional<Tensor>& bias,
             const Tensor& ids, const Tensor& weights, Stream stream) const override {
    cuda::route(gpu_, logits, routing, bias, ids, weights, stream);
  }

  std::size_t topk_workspace_size(const ops::TopKCall& call) const override {
    return cuda::topk_workspace_size(call, plan_topk(call, gpu_.facts()));
  }

  void topk(const ops::TopKCall& call, Arena arena, Stream stream) const override {
    cuda::topk(gpu_, call, plan_topk(call, gpu_.facts()), arena, stream);
  }

  std::size_t grouped_gemm_workspace_size(const ops::GroupedGemmCall& call) const override {
    if (sm100::serves(gpu_.facts(), call)) return sm100::workspace_size(gpu_, call);
    return cuda::grouped_gemm_workspace_size(gpu_, call);
  }

  void grouped_gemm(const ops::GroupedGemmCall& call, Arena arena, Stream stream) const override {
    if (sm100::serves(gpu_.facts(), call)) {
      sm100::grouped_gemm(*this, gpu_, call, arena, stream);
    } else {
      cuda::grouped_gemm(gpu_, call, arena, stream);
    }
  }

  std::unique_ptr<ops::PackedMatrices> pack(const ops::PackedSpec& spec,
                                            std::span<const ops::Matrix> matrices,
                                            Stream stream) const override {
    return cuda::pack(gpu_, spec, matrices, stream);
  }

  std::unique_ptr<ops::ExpertsKernel> build_experts(const ops::ExpertsSpec& spec,
                                                    const ops::ExpertMatrices& matrices,
                                                    Stream stream) const override {
    return std::make_unique<Experts>(gpu_, spec, matrices,
                                     Experts::default_tiles(spec, gpu_.facts()), stream);
  }

  std::unique_ptr<ops::Linear> build_linear(const ops::LinearSpec& spec, const ops::Matrix& matrix,
                                            Stream stream) const override {
    return std::make_unique<Linear>(gpu_, spec, matrix, stream);
  }

  std::unique_ptr<ops::Router> build_router(const ops::RouterSpec& spec,
                                            Stream stream) const override {
    return std::make_unique<Router>(gpu_, spec, stream);
  }

 private:
  jit::Gpu gpu_;
};

/// Of one multiprocessor, in dense 16-bit products with float32 sums.
double flops_per_cycle(int compute_capability) {
  if (compute_capability == 80) return 2048;
  if (compute_capability == 90) return 4096;
  return compute_capability / 10 == 10 ? 8192 : 1024;
}

/// All that decides which kernels a layer has.
jit::GpuFacts facts_of(std::string_view architecture) {
  constexpr auto kSharedKib = std::to_array<std::pair<int, int>>({{80, 163},
                                                                  {86, 99},
                                                                  {87, 163},
                                                                  {89, 99},
                                                                  {90, 227},
                                                                  {100, 227},
                                                                  {103, 227},
                                                                  {120, 99},
                                                                  {121, 99}});
  std::vector<std::string> known;
  for (const auto& [capability, kib] : kSharedKib) {
    jit::GpuFacts facts{.name = fmt::format("sm_{}", capability),
                        .compute_capability = capability,
                        .shared_bytes_per_block = kib * 1024};
    if (architecture == facts.name || architecture == facts.architecture()) return facts;
    known.push_back(facts.name);
  }
  fail("precompile: architecture is {:?}, expected one of {}", architecture,
       fmt::join(known, ", "));
}

BackendStatus status_of(int index) {
  BackendStatus status{.name = "hopper", .device = Device::cuda(index), .detail = ""};
  try {
    const jit::GpuFacts facts = jit::gpu_facts(index);
    if (!facts.runs_wgmma()) status.name = "portable";
    check_usable(index, facts);
    status.available = true;
    status.detail = fmt::format("{}, {} SMs, NVRTC {} for {}", facts.name, facts.multiprocessors,
                                jit::nvrtc_version(), facts.architecture());
    status.peak_bytes_per_second = facts.bytes_per_second;
    status.peak_flops =
        flops_per_cycle(facts.real_compute_capability) * facts.multiprocessors * facts.clock_hertz;
  } catch (const DeviceError& error) {
    status.detail = error.what();
  }
  return status;
}

}  // namespace

const ops::Backend& backend(int index) {
  static std::mutex mutex;
  // Never destroyed: layers in other static objects may outlive it.
  static auto& opened = *new std::map<int, CudaBackend>;
  const std::scoped_lock lock(mutex);
  if (!opened.contains(index)) check_usable(index, jit::gpu_facts(index));
  return opened.try_emplace(index, index).first->second;
}

Precompiled precompile(std::span<const ops::ExpertsSpec> experts,
                       std::span<const ops::LinearSpec> linears, const ops::RouterSpec& router,
                       std::string_view architecture) {
  const jit::GpuFacts gpu = facts_of(architecture);
  std::vector<jit::KernelSource> sources;
  std::set<std::string> seen;
  const auto add = [&](const std::vector<jit::KernelSource>& more) {
    for (const jit::KernelSource& source : more) {
      if (seen.insert(source.text()).second) sources.push_back(source);
    }
  };
  for (const ops::ExpertsSpec& spec : experts)
    add(Experts::sources(spec, Experts::default_tiles(spec, gpu)));
  for (const ops::LinearSpec& spec : linears) add(Linear::sources(spec, gpu));
  add(Router::sources(router.selector, static_cast<int>(router.weight.shape()[1]), gpu));
  return {static_cast<int>(sources.size()), jit::precompile(gpu, sources)};
}

std::vector<BackendStatus> status() {
  std::vector<BackendStatus> all{status_of(0)};
  try {
    for (int index = 1; index < jit::gpu_count(); ++index) all.push_back(status_of(index));
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): the first entry says why.
  }
  all.push_back(sm100::status(all));
  return all;
}

}  // namespace expertile::cuda
