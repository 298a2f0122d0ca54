// Flags and counters in global memory, by which one block hands its writes to another.
#pragma once

namespace expertile::device {

/// Publishes what the whole warp has written. All its lanes call this.
__device__ __forceinline__ void raise_flag_as_warp(int* flag) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) {
    asm volatile("st.release.gpu.global.b32 [%0], 1;" ::"l"(flag) : "memory");
  }
}

/// Publishes what this thread has written, and what a barrier has shown it of others' writes.
__device__ __forceinline__ void count_up(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

/// A raised flag counts one.
__device__ __forceinline__ void wait_for_count(const int* counter, int count) {
  int value;
  do {  // NOLINT(bugprone-infinite-loop): the assembly writes `value`.
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  } while (value < count);
}

}  // namespace expertile::device
