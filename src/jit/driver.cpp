#include "jit/driver.hpp"

namespace expertile::jit {
namespace {

const Driver& symbols() {
  static const Driver loaded = [] {
    void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    if (library == nullptr) fail<DeviceError>("no NVIDIA driver was found: {}", dlerror());
    // An older one lacks some of the other functions.
    int version = 0;
    Symbol<int(int*)>(library, "cuDriverGetVersion")(&version);
    require<DeviceError>(version >= 12000,
                         "the NVIDIA driver supports CUDA {}.{}, expected 12.0 or later: update "
                         "it to release 525 or a later one",
                         version / 1000, version % 1000 / 10);
    return Driver{library};
  }();
  return loaded;
}

}  // namespace

const Driver& driver() {
  static const Driver& initialised = []() -> const Driver& {
    symbols().init(0);
    return symbols();
  }();
  return initialised;
}

Owned capture(void* stream, const std::function<void()>& work) {
  void* graph = nullptr;
  driver().begin_capture(stream, Driver::kThreadLocalCapture);
  try {
    work();
  } catch (...) {
    driver().end_capture.ignoring_errors(stream, &graph);
    driver().destroy_graph.ignoring_errors(graph);
    throw;
  }
  driver().end_capture(stream, &graph);
  return {graph, {&driver().destroy_graph}};
}

void fail_driver_call(std::string_view name, int result) {
  const char* reason = nullptr;
  symbols().error_string(result, &reason);
  fail<DeviceError>("{} failed with CUDA error {}: {}", name, result,
                    reason == nullptr ? "unknown error" : reason);
}

}  // namespace expertile::jit
