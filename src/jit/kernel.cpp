#include "jit/kernel.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <limits>
#include <map>
#include <mutex>
#include <thread>
#include <tuple>
#include <vector>

#include "jit/disk_cache.hpp"
#include "jit/driver.hpp"
#include "jit/kernel_log.hpp"
#include "jit/launcher.hpp"

namespace expertile::jit {
namespace {

std::atomic<int> compilations{0};

std::string key_of(const KernelSource& source, const std::string& architecture) {
  return compiler_identity(architecture) + source.text();
}

template <class Work>
void side_by_side(std::span<const KernelSource> sources, Work work) {
  std::atomic<std::size_t> next{0};
  const auto take_turns = [&] {
    for (std::size_t i = next++; i < sources.size(); i = next++) work(sources[i]);
  };
  const std::size_t threads =
      std::min<std::size_t>(sources.size(), std::max(1U, std::thread::hardware_concurrency()));
  std::vector<std::future<void>> workers(threads);
  for (auto& worker : workers) worker = std::async(std::launch::async, take_turns);
  for (auto& worker : workers) worker.get();
}

std::string image_for(const KernelSource& source, const std::string& architecture) {
  const DiskCache cache = DiskCache::from_environment();
  const std::string key = key_of(source, architecture);
  if (auto cached = cache.find(key)) return *std::move(cached);
  std::string image = compile(source, architecture).image;
  ++compilations;
  cache.store(key, image);
  return image;
}

void* load(const Gpu& gpu, const KernelSource& source) {
  const std::string image = image_for(source, gpu.facts().architecture());
  const Gpu::Scope scope(gpu);
  void* module = nullptr;
  void* function = nullptr;
  driver().load_module(&module, image.data());
  driver().get_function(&function, module, source.symbol().c_str());

  int static_bytes = 0;
  driver().function_attribute(&static_bytes, Driver::kStaticSharedBytes, function);
  driver().set_function_attribute(function, Driver::kMaxDynamicSharedBytes,
                                  gpu.facts().shared_bytes_per_block - static_bytes);
  log_load(function, source);
  return function;
}

/// Each kernel is loaded once, while others load beside it. A failure is tried again next time.
void* function_for(const Gpu& gpu, const KernelSource& source) {
  struct Entry {
    std::mutex loading;
    void* function = nullptr;
  };
  static std::mutex mutex;
  static std::map<std::tuple<int, std::string, std::string>, Entry, std::less<>> entries;

  std::unique_lock lock(mutex);
  Entry& entry = entries[{gpu.index(), std::string(source.name), source.definitions + source.type}];
  lock.unlock();
  const std::scoped_lock loading(entry.loading);
  if (entry.function == nullptr) entry.function = load(gpu, source);
  return entry.function;
}

}  // namespace

Kernel::Kernel(const Gpu& gpu, const KernelSource& source)
    : gpu_(&gpu), function_(function_for(gpu, source)) {}

void Kernel::launch_with(const Launch& launch, std::span<const std::byte> params,
                         Stream stream) const {
  require(launch.blocks <= std::numeric_limits<int>::max(),
          "a kernel needs {} blocks, more than a GPU can launch", launch.blocks);
  if (launch.blocks == 0) return;
  log_launch(function_);
  submit(*gpu_, function_, launch, params, stream);
}

void preload(const Gpu& gpu, std::span<const KernelSource> sources) {
  side_by_side(sources, [&](const KernelSource& source) { function_for(gpu, source); });
}

int precompile(const GpuFacts& gpu, std::span<const KernelSource> sources) {
  const DiskCache cache = DiskCache::from_environment();
  const std::string architecture = gpu.architecture();
  std::atomic<int> compiled{0};
  side_by_side(sources, [&](const KernelSource& source) {
    const std::string key = key_of(source, architecture);
    if (cache.find(key)) return;
    image_for(source, architecture);
    ++compiled;
    require<DeviceError>(cache.find(key).has_value(),
                         "the kernel cache {:?} cannot be written; set EXPERTILE_CACHE_DIR",
                         cache.folder().string());
  });
  return compiled;
}

int compilation_count() { return compilations; }

}  // namespace expertile::jit
