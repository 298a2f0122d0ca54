#include "jit/compiler.hpp"

#include <fmt/ranges.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <vector>

#include "jit/digest.hpp"
#include "jit/driver.hpp"
#include "jit/library.hpp"

namespace expertile::jit {
namespace {

namespace fs = std::filesystem;

constexpr std::array kOptions{"-std=c++20", "--ptxas-options=-v"};

struct Nvrtc {
  using Strings = const char* const*;

  void* library;
  Symbol<int(int*, int*)> version{library, "nvrtcVersion"};
  Symbol<const char*(int)> error_string{library, "nvrtcGetErrorString"};
  Symbol<int(void**, const char*, const char*, int, Strings, Strings)> create{library,
                                                                              "nvrtcCreateProgram"};
  Symbol<int(void**)> destroy{library, "nvrtcDestroyProgram"};
  Symbol<int(void*, int, Strings)> compile{library, "nvrtcCompileProgram"};
  Symbol<int(void*, std::size_t*)> log_size{library, "nvrtcGetProgramLogSize"};
  Symbol<int(void*, char*)> log{library, "nvrtcGetProgramLog"};
  Symbol<int(void*, std::size_t*)> cubin_size{library, "nvrtcGetCUBINSize"};
  Symbol<int(void*, char*)> cubin{library, "nvrtcGetCUBIN"};
  Symbol<int(void*, std::size_t*)> ptx_size{library, "nvrtcGetPTXSize"};
  Symbol<int(void*, char*)> ptx{library, "nvrtcGetPTX"};
};

fs::path folder_of(const void* address_in_library) {
  Dl_info info{};
  dladdr(address_in_library, &info);
  return fs::path(info.dli_fname).parent_path();
}

/// The empty path stands for the loader's own search, which finds a copy that is loaded already.
std::vector<fs::path> nvrtc_folders() {
  std::vector<fs::path> folders{""};
  // Installed by pip, we are in site-packages/expertile/lib, beside NVIDIA's wheels.
  const fs::path wheels = folder_of(&kOptions) / "../../nvidia";
  folders.insert(folders.end(), {wheels / "cu13/lib", wheels / "cuda_nvrtc/lib"});
  if (const char* home = std::getenv("CUDA_HOME")) folders.push_back(fs::path(home) / "lib64");
  folders.emplace_back("/usr/local/cuda/lib64");
  return folders;
}

/// A driver cannot load code from a later major version of CUDA than its own.
int newest_usable_major() {
  constexpr int kNewestKnown = 13;
  try {
    int version = 0;
    driver().version(&version);
    return std::min(version / 1000, kNewestKnown);
  } catch (const DeviceError&) {
    return kNewestKnown;  // With no driver, compiling is still of use.
  }
}

Nvrtc load_nvrtc() {
  const int newest = newest_usable_major();
  for (int major = newest; major >= 12; --major) {
    for (const fs::path& folder : nvrtc_folders()) {
      void* const library =
          dlopen((folder / fmt::format("libnvrtc.so.{}", major)).c_str(), RTLD_NOW);
      if (library == nullptr) continue;
      const Nvrtc loaded{library};
      // NVRTC opens its built-ins by bare name, which fails outside the loader's search path.
      int minor = 0;
      loaded.version(&major, &minor);
      const std::string builtins = fmt::format("libnvrtc-builtins.so.{}.{}", major, minor);
      dlopen((folder_of(dlsym(library, "nvrtcVersion")) / builtins).c_str(), RTLD_NOW);
      return loaded;
    }
  }
  fail<DeviceError>(
      "libnvrtc.so.{0} was not found: install the CUDA {0} toolkit and set CUDA_HOME, or pip "
      "install nvidia-cuda-nvrtc{1}",
      newest, newest == 12 ? "-cu12" : "");
}

const Nvrtc& nvrtc() {
  static const Nvrtc loaded = load_nvrtc();
  return loaded;
}

template <class SizeOf, class Get>
std::string fetch(void* program, const SizeOf& size_of, const Get& get) {
  std::size_t size = 0;
  size_of(program, &size);
  std::string result(size, '\0');
  get(program, result.data());
  return result;
}

}  // namespace

std::string KernelSource::symbol() const { return fmt::format("expertile_{}", name); }

std::string KernelSource::text() const {
  return fmt::format(R"(#include "{}"
{}using namespace expertile;
using namespace expertile::device;
using Kernel = {};
extern "C" __global__ __launch_bounds__(Kernel::kThreads, Kernel::kBlocksPerSm)
void {}(const __grid_constant__ Kernel::Params params) {{ Kernel::run(params); }}
)",
                     header, definitions, type, symbol());
}

Binary compile(const KernelSource& source, std::string_view architecture) {
  std::vector<const char*> paths;
  std::vector<const char*> texts;
  for (const EmbeddedHeader& header : embedded_headers()) {
    paths.push_back(header.path);
    texts.push_back(header.text);
  }
  const std::string target = fmt::format("-arch={}", architecture);
  std::vector<const char*> options(kOptions.begin(), kOptions.end());
  options.push_back(target.c_str());

  void* program = nullptr;
  int result = nvrtc().create(&program, source.text().c_str(), "kernel.cu",
                              static_cast<int>(paths.size()), texts.data(), paths.data());
  require<DeviceError>(result == 0, "NVRTC cannot start: {}", nvrtc().error_string(result));
  const auto destroy = [](void* handle) { nvrtc().destroy(&handle); };
  const std::unique_ptr<void, decltype(destroy)> owner(program, destroy);

  result = nvrtc().compile(program, static_cast<int>(options.size()), options.data());
  std::string log = fetch(program, nvrtc().log_size, nvrtc().log);
  if (!log.empty()) log.pop_back();  // The terminating zero.
  require<DeviceError>(result == 0, "NVRTC {} cannot compile {} for {}: {}\n{}", nvrtc_version(),
                       source.type, architecture, nvrtc().error_string(result), log);
  return {.image = architecture.starts_with("compute_")
                       ? fetch(program, nvrtc().ptx_size, nvrtc().ptx)
                       : fetch(program, nvrtc().cubin_size, nvrtc().cubin),
          .log = std::move(log)};
}

std::string compiler_identity(std::string_view architecture) {
  static const std::string headers = [] {
    std::string all;
    for (const EmbeddedHeader& header : embedded_headers()) {
      all += fmt::format("{} {}\n", header.path, digest(header.text));
    }
    return digest(all);
  }();
  return fmt::format("NVRTC {} {} {} {}\n", nvrtc_version(), architecture, fmt::join(kOptions, " "),
                     headers);
}

std::string nvrtc_version() {
  int major = 0;
  int minor = 0;
  nvrtc().version(&major, &minor);
  return fmt::format("{}.{}", major, minor);
}

}  // namespace expertile::jit
