// Powers of two, packed so that one byte serves both 16-bit types.
//
// The byte is the exponent of a bfloat16, with the matrix's largest power at 2^127. Its low five
// bits are then the exponent of a float16, with the largest at 2^15.
#pragma once

#include "device/ptx/math.cuh"

namespace expertile::device::powers {

/// A word has a byte for each of a thread's two rows, under each of two indices.
__device__ __forceinline__ uint32_t place(int octaves_below_largest, int index, int half) {
  const uint32_t byte = (254 - octaves_below_largest) & 255;
  return rotate_right(byte << (7 + 16 * half), index * (32 - 8));
}

/// Those of both rows.
template <class T>
__device__ __forceinline__ uint32_t extract(uint32_t word, int index) {
  if constexpr (kIsSame<T, BFloat16>) {
    return (index == 1 ? rotate_right(word, 8) : word) & 0x7F807F80;
  } else {
    return (index == 1 ? rotate_right(word, 8 - 3) : word << 3) & 0x7C007C00;
  }
}

}  // namespace expertile::device::powers
