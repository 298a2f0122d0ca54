// Eight e2m1 codes in a word, placed so that they become a fragment's four registers cheaply.
//
// A code needs no conversion. With its sign in bit 15 and its other bits in 8 to 6, it is the bf16
// number code * 2^-126, subnormal 0.5 included. Three bits higher, it is the fp16 code * 2^-14.
#pragma once

#include "device/ptx/math.cuh"

namespace expertile::device::e2m1 {

inline constexpr uint32_t kCodeBits = 0x81C081C0;

/// Register `i`. Four copies of kCodeBits cannot tile a word, but three fit, and leave bits 0, 1, 3
/// and 4 of each half. One multiplication, with no carries, moves those to 8, 15, 6 and 7.
template <class T>
__device__ __forceinline__ uint32_t extract(uint32_t word, int i) {
  constexpr uint32_t kLeftBits = 0x001B001B;
  constexpr uint32_t kShifts = 1 << 3 | 1 << 8 | 1 << 14;
  const uint32_t placed = i == 0  ? word
                          : i < 3 ? rotate_right(word, 3 * i)
                                  : (word & kLeftBits) * kShifts;
  const uint32_t codes = placed & kCodeBits;
  // Times 9 adds a copy shifted by three, with no carries.
  return kIsSame<T, BFloat16> ? codes : (codes * 9) & 0x8E008E00;
}

/// The bits of a word that make the two codes of a stored byte its register `i`.
__device__ __forceinline__ uint32_t insert(uint32_t byte, int i) {
  const auto place = [](uint32_t code) { return (code & 8) << 12 | (code & 7) << 6; };
  const uint32_t codes = place(byte) | place(byte >> 4) << 16;
  if (i < 3) return rotate_right(codes, (32 - 3 * i) % 32);
  return (codes >> 8 & 0x00010001) | (codes >> 14 & 0x00020002) | (codes >> 3 & 0x00180018);
}

}  // namespace expertile::device::e2m1
