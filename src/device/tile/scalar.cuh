// What the CUDA expressions of the tile language's scalar functions call.
#pragma once

#include "device/ptx/math.cuh"
#include "device/vector.cuh"
#include "numeric/float8.hpp"
#include "numeric/wrapping.hpp"

namespace expertile::device {

template <class T>
__device__ __forceinline__ T from_bits(uint64_t bits) {
  return bit_cast<Vector<T, 8 / sizeof(T)>>(bits).values[0];
}

/// Within 2 ulp, over the whole range.
__device__ __forceinline__ float quick_divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// From and to the upper 32 bits.
__device__ __forceinline__ double rough_reciprocal(double x) {
  asm("rcp.approx.ftz.f64 %0, %0;" : "+d"(x));
  return x;
}

template <class T>
inline constexpr bool kHasConversions =
#if __CUDA_ARCH__ >= 890
    kIsSame<T, Float8E4M3> || kIsSame<T, Float8E5M2>;
#else
    false;
#endif

template <class T>
__device__ __forceinline__ float widen(T x) {
  if constexpr (kHasConversions<T>) {
    uint32_t halves;
    if constexpr (kIsSame<T, Float8E4M3>) {
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t{x.bits}));
    } else {
      halves = x.bits << 8;
    }
    return to_float(Float16{static_cast<uint16_t>(halves)});
  } else {
    return to_float(x);
  }
}

template <class T>
__device__ __forceinline__ T narrow_to_nearest(float x) {
  if constexpr (kHasConversions<T>) {
    uint16_t pair;
    if constexpr (kIsSame<T, Float8E4M3>) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    }
    return {static_cast<uint8_t>(pair)};
  } else {
    return narrow(x, T(), false);
  }
}

/// Toward zero, with the last bit set if that lost anything, so that it can be narrowed again.
__device__ __forceinline__ float round_to_odd(double x) {
  const float narrowed = __double2float_rz(x);
  return narrowed == x ? narrowed : bit_cast<float>(bit_cast<uint32_t>(narrowed) | 1);
}

/// Subnormal results become zero.
__device__ __forceinline__ float quick_exp(float x) {
  constexpr float kLog2E = 1.44269504F;
  return quick_exp2(x * kLog2E);
}

}  // namespace expertile::device
