// Asynchronous copies from global to shared memory.
#pragma once

#include "device/ptx/barrier.cuh"

namespace expertile::device {

/// How long L2 should keep what a copy reads.
struct CachePolicy {
  uint64_t bits;

  __device__ static CachePolicy normal() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy.bits));
    return policy;
  }

  __device__ static CachePolicy evict_first() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy.bits));
    return policy;
  }
};

/// Addresses and size are multiples of 16. The bytes count towards `landed`.
__device__ __forceinline__ void bulk_copy(void* to, const void* from, uint32_t bytes,
                                          Barrier& landed, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(landed.address()), "l"(policy.bits)
      : "memory");
}

/// The same into both blocks of a cluster, each of which counts the bytes at its own `landed`.
__device__ __forceinline__ void bulk_copy_to_both(void* to, const void* from, uint32_t bytes,
                                                  Barrier& landed, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1], %2, [%3], 3, %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(landed.address()), "l"(policy.bits)
      : "memory");
}

/// Address and size are multiples of 16. Before sm_90 it does nothing.
__device__ __forceinline__ void prefetch_to_l2(const void* from, uint32_t bytes,
                                               CachePolicy policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from),
               "r"(bytes), "l"(policy.bits));
#endif
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/// Reads the first `valid` of 4 or 16 bytes, and writes zeros for the rest.
template <int kBytes>
__device__ __forceinline__ void copy_bytes(uint32_t to, const void* from, int valid) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(valid)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
                 "r"(valid)
                 : "memory");
  }
}

/// Does nothing unless `wanted`. Unless `in_bounds`, writes zeros and reads nothing.
__device__ __forceinline__ void copy_16_bytes(bool wanted, uint32_t to, const void* from,
                                              bool in_bounds) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %3, 0;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, %2;\n"
      "}" ::"r"(to),
      "l"(from), "r"(in_bounds ? 16 : 0), "r"(int{wanted})
      : "memory");
}

}  // namespace expertile::device
