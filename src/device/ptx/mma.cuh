// A warp's matrix product, and the load that feeds it.
#pragma once

#include "device/ptx/barrier.cuh"
#include "numeric/half.hpp"

namespace expertile::device {

/// Four 8 x 8 matrices of 16-bit elements, from shared memory. Lane l names row l % 8 of matrix
/// l / 8, and gets from each matrix, or from its transpose, the pair l % 4 of row l / 4.
template <bool kTranspose = false>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], const void* row) {
#define EXPERTILE_LOAD_MATRICES(variant)                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" variant ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                          \
               : "r"(shared_address(row))                                                    \
               : "memory")
  if constexpr (kTranspose) {
    EXPERTILE_LOAD_MATRICES(".trans");
  } else {
    EXPERTILE_LOAD_MATRICES("");
  }
#undef EXPERTILE_LOAD_MATRICES
}

/// sums[16, 8] += a[16, K] b[8, K]^T, with four sums and two registers of b in each lane. K is 32
/// bytes of T, where float stands for tf32.
template <class T, class Sum>
__device__ __forceinline__ void mma(Sum* sums, const uint32_t (&a)[4], const uint32_t* b) {
#define EXPERTILE_MMA(variant, sum)                                      \
  asm("mma.sync.aligned." variant                                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kIsSame<T, Float16>) {
    EXPERTILE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (kIsSame<T, BFloat16>) {
    EXPERTILE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (kIsSame<T, float>) {
    EXPERTILE_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  } else {
    static_assert(kIsSame<T, int8_t>);
    EXPERTILE_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  }
#undef EXPERTILE_MMA
}

}  // namespace expertile::device
