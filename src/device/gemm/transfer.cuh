// Brings contiguous stretches of global memory into one stage: on Hopper by one thread's bulk
// copies, and elsewhere 16 bytes to a thread. Addresses and sizes are multiples of 16.
#pragma once

#include "device/gemm/config.hpp"
#include "device/ptx/copy.cuh"

namespace expertile::device {

template <MainLoop kMainLoop, int kWarps>
class Transfer {
 public:
  static constexpr bool kBulk = kMainLoop == MainLoop::kHopper;
  static constexpr int kThreads = kBulk ? 1 : 32 * kWarps;

  /// `bytes` is the sum of the copies that follow.
  __device__ Transfer(Barrier& filled, int bytes, int thread) : filled_(filled), thread_(thread) {
    if constexpr (kBulk) filled.arrive_expecting(bytes);
  }

  __device__ ~Transfer() {
    if constexpr (!kBulk) filled_.arrive_after_copies();
  }

  /// Only bulk copies follow `policy`: with one, cp.async was an illegal instruction on an H100.
  template <int kMostBytes>
  __device__ void copy(uint8_t* to, const uint8_t* from, int bytes, CachePolicy policy) const {
    if constexpr (kBulk) {
      bulk_copy(to, from, bytes, filled_, policy);
    } else {
      const int first = 16 * thread_;
      // The addresses of more copies at once outgrow a thread's registers.
#pragma unroll 18
      for (int passed = 0; passed < kMostBytes; passed += 16 * kThreads) {
        const bool wanted = passed + 16 * kThreads <= bytes || passed < bytes - first;
        copy_16_bytes(wanted, shared_address(to) + first + passed, from + first + passed, true);
      }
    }
  }

 private:
  Barrier& filled_;
  int thread_;
};

}  // namespace expertile::device
