// Barriers in shared memory (mbarrier).
#pragma once

#include "numeric/basics.hpp"

namespace expertile::device {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// True in one lane of the warp, the same each time. All lanes must call it.
__device__ __forceinline__ bool elect_one_lane() {
#if __CUDA_ARCH__ >= 900
  uint32_t elected;
  asm volatile(
      "{\n"
      ".reg .pred chosen;\n"
      "elect.sync _|chosen, 0xFFFFFFFF;\n"
      "selp.b32 %0, 1, 0, chosen;\n"
      "}"
      : "=r"(elected));
  return elected != 0;
#else
  return threadIdx.x % 32 == 0;
#endif
}

/// Brings a warp's lanes together. ptxas believes that of an election, but not of `__syncwarp`.
__device__ __forceinline__ void meet_as_warp() {
  __syncwarp();
  elect_one_lane();
}

/// A phase ends when the expected threads have arrived and the announced bytes have landed.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// Arrives at this barrier's like in another block of the cluster.
  __device__ void arrive_in_block(uint32_t rank) {
    asm volatile(
        "{\n"
        ".reg .b32 remote;\n"
        "mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote];\n"
        "}" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  /// Arrives, and announces bytes that bulk copies will bring.
  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Announces them without arriving.
  __device__ void expect(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Arrives later, when this thread's copies of a few bytes so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  /// Waits for the phase of this parity to end. On a new barrier, parity 1 passes at once.
  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
#if __CUDA_ARCH__ >= 900
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
#else
        "AGAIN: mbarrier.test_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended nanosleep.u32 20;\n"
#endif
        "@!ended bra.uni AGAIN;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

/// Orders this thread's view of shared memory before later accesses by the tensor cores and the
/// bulk copy engine, which go through another proxy than ordinary loads and stores.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// The half of that fence that a reader needs, after a barrier has shown it others' writes.
__device__ __forceinline__ void acquire_for_async_proxy() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::
                   : "memory");
#else
  fence_async_proxy();
#endif
}

/// The whole fence for global memory, which bulk copies read.
__device__ __forceinline__ void fence_async_proxy_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

/// Every thread of a cluster calls this, before any uses another block's new barriers.
__device__ __forceinline__ void share_barriers_with_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n"
      "barrier.cluster.arrive.relaxed.aligned;\n"
      "barrier.cluster.wait.aligned;" ::
          : "memory");
}

}  // namespace expertile::device
