#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "expertile/device.hpp"
#include "jit/compiler.hpp"
#include "jit/gpu.hpp"

namespace expertile::jit {

struct Launch {
  std::int64_t blocks = 1;
  int threads = 0;
  int shared_bytes = 0;  ///< Dynamic shared memory.
  int cluster = 1;       ///< Blocks in a cluster.
  /// Lets the kernel start before the one ahead of it in the stream has ended. It must then call
  /// `wait_for_previous_kernel` before it touches memory that earlier work may use.
  bool overlap_previous = false;
  unsigned blocks_y = 1;
  unsigned blocks_z = 1;
};

/// A loaded kernel. It stays loaded until the process ends, since a captured graph may refer to it.
class Kernel {
 public:
  Kernel() = default;

  /// From this process's memory, else from the disk cache, else compiled.
  Kernel(const Gpu& gpu, const KernelSource& source);

  template <class Params>
  void operator()(const Launch& launch, const Params& params, Stream stream) const {
    launch_with(launch, std::as_bytes(std::span(&params, 1)), stream);
  }
  /// For a kernel whose one parameter has no C++ type here.
  void launch_with(const Launch& launch, std::span<const std::byte> params, Stream stream) const;

 private:
  const Gpu* gpu_ = nullptr;
  void* function_ = nullptr;
};

/// Loads many kernels, compiling side by side those that need it. Constructing any of them
/// afterwards is a look-up.
void preload(const Gpu& gpu, std::span<const KernelSource> sources);

/// Likewise, but only into the disk cache, for a GPU that need not be there. Returns how many it
/// compiled, and throws a DeviceError unless the cache then has them all.
int precompile(const GpuFacts& gpu, std::span<const KernelSource> sources);

/// How many kernels this process has compiled.
int compilation_count();

}  // namespace expertile::jit
