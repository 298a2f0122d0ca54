// The part of the CUDA driver's ABI that we use. It is declared here, and loaded on first use, so
// that the library builds without a CUDA toolkit and starts without a GPU.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "jit/library.hpp"

namespace expertile::jit {

enum class Attribute : std::int32_t {  // NOLINT(performance-enum-size): the driver's ABI
  kClockKilohertz = 13,
  kMultiprocessors = 16,
  kMemoryClockKilohertz = 36,
  kMemoryBusBits = 37,
  kComputeMajor = 75,
  kComputeMinor = 76,
  kSharedBytesPerBlock = 97,
};

/// CUlaunchAttribute, for the attributes whose values are integers.
struct LaunchAttribute {
  static constexpr int kClusterDimension = 4;
  static constexpr int kProgrammaticSerialization = 6;

  int id;
  alignas(8) std::array<unsigned, 16> value;
};

struct Geometry {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
};

/// CUDA_KERNEL_NODE_PARAMS_v2.
struct KernelNode {
  void* function;
  Geometry geometry;
  const void* const* params;
  std::array<void*, 3> unused{};
};

/// CUlaunchConfig.
struct LaunchConfig {
  Geometry geometry;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

/// A driver function that throws a DeviceError when it fails.
template <class... Args>
class DriverCall {
 public:
  DriverCall(void* library, const char* name) : symbol_(library, name) {}

  void operator()(Args... args) const;
  /// For clean-up, which must not throw, and may run after the driver has shut down.
  void ignoring_errors(Args... args) const { symbol_(args...); }

 private:
  Symbol<int(Args...)> symbol_;
};

/// Handles (contexts, modules, functions, streams, events, graphs) and device pointers are `void*`.
struct Driver {
  static constexpr int kStaticSharedBytes = 1;
  static constexpr int kMaxDynamicSharedBytes = 8;
  static constexpr unsigned kNonBlockingStream = 1;
  static constexpr int kThreadLocalCapture = 1;
  static constexpr int kRelaxedCapture = 2;

  void* library;
  Symbol<int(int, const char**)> error_string{library, "cuGetErrorString"};
  DriverCall<unsigned> init{library, "cuInit"};
  DriverCall<int*> version{library, "cuDriverGetVersion"};

  DriverCall<int*> device_count{library, "cuDeviceGetCount"};
  DriverCall<int*, int> get_device{library, "cuDeviceGet"};
  DriverCall<char*, int, int> device_name{library, "cuDeviceGetName"};
  DriverCall<int*, Attribute, int> device_attribute{library, "cuDeviceGetAttribute"};
  DriverCall<void**, int> retain_primary_context{library, "cuDevicePrimaryCtxRetain"};
  DriverCall<void*> push_context{library, "cuCtxPushCurrent_v2"};
  DriverCall<void**> pop_context{library, "cuCtxPopCurrent_v2"};

  DriverCall<void**, std::size_t> allocate{library, "cuMemAlloc_v2"};
  DriverCall<void*> free{library, "cuMemFree_v2"};
  DriverCall<void*, const void*, std::size_t, void*> copy{library, "cuMemcpyAsync"};
  DriverCall<void*, unsigned char, std::size_t, void*> fill{library, "cuMemsetD8Async"};
  DriverCall<void*, int, unsigned, const void*, const std::uint64_t*, const std::uint64_t*,
             const unsigned*, const unsigned*, int, int, int, int>
      encode_tensor_map{library, "cuTensorMapEncodeTiled"};

  DriverCall<void**, const void*> load_module{library, "cuModuleLoadData"};
  DriverCall<void**, void*, const char*> get_function{library, "cuModuleGetFunction"};
  DriverCall<int*, int, void*> function_attribute{library, "cuFuncGetAttribute"};
  DriverCall<void*, int, int> set_function_attribute{library, "cuFuncSetAttribute"};
  DriverCall<const LaunchConfig*, void*, const void* const*, void**> launch{library,
                                                                            "cuLaunchKernelEx"};

  DriverCall<void**, unsigned> create_stream{library, "cuStreamCreate"};
  DriverCall<void*> destroy_stream{library, "cuStreamDestroy_v2"};
  DriverCall<void*> synchronize_stream{library, "cuStreamSynchronize"};

  DriverCall<void**, unsigned> create_event{library, "cuEventCreate"};
  DriverCall<void*> destroy_event{library, "cuEventDestroy_v2"};
  DriverCall<void*, void*> record_event{library, "cuEventRecord"};
  DriverCall<float*, void*, void*> elapsed_milliseconds{library, "cuEventElapsedTime"};

  DriverCall<void*, int> begin_capture{library, "cuStreamBeginCapture_v2"};
  DriverCall<void*, void**> end_capture{library, "cuStreamEndCapture"};
  DriverCall<void*, int*> capture_status{library, "cuStreamIsCapturing"};
  DriverCall<int*> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};
  DriverCall<void**, void*, std::uint64_t> instantiate_graph{library,
                                                             "cuGraphInstantiateWithFlags"};
  DriverCall<void*, void**, std::size_t*> graph_nodes{library, "cuGraphGetNodes"};
  DriverCall<void*, KernelNode*> get_kernel_node{library, "cuGraphKernelNodeGetParams_v2"};
  DriverCall<void*, void*, const KernelNode*> update_kernel_node{
      library, "cuGraphExecKernelNodeSetParams_v2"};
  DriverCall<void*, void*> launch_graph{library, "cuGraphLaunch"};
  DriverCall<void*> destroy_graph{library, "cuGraphDestroy"};
  DriverCall<void*> destroy_executable_graph{library, "cuGraphExecDestroy"};
};

/// Loaded and initialised, or else a DeviceError that says why not.
const Driver& driver();

struct Destroy {
  const DriverCall<void*>* call = nullptr;
  void operator()(void* handle) const { call->ignoring_errors(handle); }
};
using Owned = std::unique_ptr<void, Destroy>;

template <class Create, class... Args>
Owned create(const Create& make, const DriverCall<void*>& destroy, Args... args) {
  void* handle = nullptr;
  make(&handle, args...);
  return {handle, {&destroy}};
}

/// The graph of what `work` queues on `stream`.
Owned capture(void* stream, const std::function<void()>& work);

/// While it lives, this thread may allocate and free without ending anybody's graph capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver_.exchange_capture_mode.ignoring_errors(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver_.exchange_capture_mode.ignoring_errors(&mode_); }

 private:
  const Driver& driver_ = driver();
  int mode_ = Driver::kRelaxedCapture;
};

[[noreturn]] void fail_driver_call(std::string_view name, int result);

template <class... Args>
void DriverCall<Args...>::operator()(Args... args) const {
  if (const int result = symbol_(args...); result != 0) fail_driver_call(symbol_.name(), result);
}

}  // namespace expertile::jit
