// Arithmetic on pairs of 16-bit floats, and the special function unit.
#pragma once

#include "numeric/half.hpp"

namespace expertile::device {

template <class T>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  if constexpr (kIsSame<T, BFloat16>) {
#if __CUDA_ARCH__ >= 900
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
    constexpr uint32_t kNegativeZeros = 0x80008000;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(kNegativeZeros));
#endif
  } else {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  }
  return product;
}

template <class T>
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (kIsSame<T, BFloat16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

/// One half of `pair`, twice. It costs nothing as an operand of `multiply_pairs`.
__device__ __forceinline__ uint32_t repeat_half(uint32_t pair, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

template <class T>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
  uint32_t pair;
  if constexpr (kIsSame<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

inline constexpr bool kConvertsE4m3 = __CUDA_ARCH__ >= 890;

/// The two low bytes as float16. Only where `kConvertsE4m3`.
__device__ __forceinline__ uint32_t halves_from_e4m3(uint32_t bytes) {
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bytes) : "h"(static_cast<uint16_t>(bytes)));
  return bytes;
}

/// Two bytes, rounded to nearest and saturated. Only where `kConvertsE4m3`.
__device__ __forceinline__ uint32_t narrow_to_e4m3(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

/// Four of the eight `bytes`, by the low four nibbles of `indices`, whose top bits are clear.
__device__ __forceinline__ uint32_t pick_bytes(uint2 bytes, uint32_t indices) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(indices) : "r"(bytes.x), "r"(bytes.y));
  return indices;
}

/// (a & mask) | b, as one instruction even when both `mask` and `b` are constants.
__device__ __forceinline__ uint32_t and_or(uint32_t a, uint32_t mask, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

/// The bits of `a` where `mask` is set, and of `b` elsewhere.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(result) : "r"(mask), "r"(a), "r"(b));
  return result;
}

__device__ __forceinline__ uint32_t rotate_right(uint32_t bits, int count) {
  return __funnelshift_r(bits, bits, count);
}

/// Within 2 ulp; subnormal results become zero.
__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Within 1 ulp; subnormal results become zero.
__device__ __forceinline__ float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace expertile::device
