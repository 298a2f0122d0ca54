// Eight e2m1 codes in a word, placed so that they become a fragment's four registers cheaply.
//
// A code needs no conversion. With its sign in bit 15 and its other bits in 8 to 6, it is the bf16
// number code * 2^-126, subnormal 0.5 included. Three bits higher, it is the fp16 code * 2^-14.
#pragma once

#include "device/ptx/math.cuh"

namespace expertile::device::e2m1 {

inline constexpr uint32_t kCodeBits = 0x81C081C0;
inline constexpr uint32_t kMantissaBit = 0x00400040;

/// Register `i`. Four copies of kCodeBits cannot tile a word, but these nearly do: three registers
/// are one shift and one mask, and the fourth has only one bit out of place.
template <class T>
__device__ __forceinline__ uint32_t extract(uint32_t word, int i) {
  const uint32_t codes = i == 0   ? (word << 6) & kCodeBits
                         : i == 1 ? (word << 2) & kCodeBits
                         : i == 2
                             ? rotate_right(word, 4) & kCodeBits
                             : and_or(word >> 8, kMantissaBit, word & (kCodeBits ^ kMantissaBit));
  // Times 9 adds a copy shifted by three, with no carries.
  return kIsSame<T, BFloat16> ? codes : (codes * 9) & 0x8E008E00;
}

/// The bits of a word that make the two codes of a stored byte its register `i`.
__device__ __forceinline__ uint32_t insert(uint32_t byte, int i) {
  const auto place = [](uint32_t code) { return (code & 8) << 12 | (code & 7) << 6; };
  const uint32_t codes = place(byte) | place(byte >> 4) << 16;
  if (i == 0) return codes >> 6;
  if (i == 1) return codes >> 2;
  if (i == 2) return rotate_right(codes, 32 - 4);
  return (codes & ~kMantissaBit) | (codes & kMantissaBit) << 8;
}

}  // namespace expertile::device::e2m1
