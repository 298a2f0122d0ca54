#include "expertile/device.hpp"

#include "api/backend.hpp"
#include "base/check.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "expertile/launches.hpp"
#include "jit/launcher.hpp"

namespace expertile {

const ops::Backend& api::backend_of(Device device) {
  return device.is_cpu() ? cpu::backend() : cuda::backend(device.index);
}

std::vector<BackendStatus> backends() {
  std::vector<BackendStatus> all = cuda::status();
  all.insert(all.begin(), cpu::status());
  return all;
}

Device default_device() {
  for (const BackendStatus& gpu : cuda::status()) {
    if (gpu.available) return gpu.device;
  }
  return Device::cpu();
}

void synchronize(Device device, Stream stream) { api::backend_of(device).synchronize(stream); }

void merge_launches(const std::function<void()>& work) { jit::merge_launches(work); }

std::vector<double> time_runs(Device device, int repeats, const std::function<void(Stream)>& work) {
  require(repeats >= 1, "time_runs: repeats is {}, expected at least 1", repeats);
  return api::backend_of(device).time_runs(repeats, work);
}

}  // namespace expertile
