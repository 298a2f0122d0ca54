// Vector forms of the float32 functions that activations and scores use most. A bool is a word that
// is 0 or 1.
#if defined(EXPERTILE_CPU_FUNCTIONS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTILE_CPU_FUNCTIONS_INL
#undef EXPERTILE_CPU_FUNCTIONS_INL
#else
#define EXPERTILE_CPU_FUNCTIONS_INL
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cmath>
#include <limits>
#include <string_view>
#include <utility>

#include "cpu/kernels.hpp"
#include "cpu/simd/instructions-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace expertile::cpu::HWY_NAMESPACE::functions {

using Mask = hn::Mask<decltype(kFloats)>;

HWY_INLINE Floats as_bool(Mask mask) {
  return hn::IfThenElseZero(mask, hn::BitCast(kFloats, hn::Set(kWords, 1)));
}

HWY_INLINE Floats add(Floats a, Floats b) { return hn::Add(a, b); }
HWY_INLINE Floats subtract(Floats a, Floats b) { return hn::Sub(a, b); }
HWY_INLINE Floats multiply(Floats a, Floats b) { return hn::Mul(a, b); }
HWY_INLINE Floats divide(Floats a, Floats b) { return hn::Div(a, b); }
HWY_INLINE Floats less(Floats a, Floats b) { return as_bool(hn::Lt(a, b)); }
HWY_INLINE Floats at_most(Floats a, Floats b) { return as_bool(hn::Le(a, b)); }
HWY_INLINE Floats differs(Floats a, Floats b) { return as_bool(hn::Not(hn::Eq(a, b))); }
HWY_INLINE Floats absolute(Floats a) { return hn::Abs(a); }
HWY_INLINE Floats root(Floats a) { return hn::Sqrt(a); }

// A number beats a NaN, and -0 is less than +0.
HWY_INLINE Floats smaller(Floats a, Floats b) {
  return hn::IfThenElse(hn::Or(hn::IsNaN(b), hn::Lt(a, b)), a,
                        hn::IfThenElse(hn::Eq(a, b), hn::Or(a, b), b));
}
HWY_INLINE Floats larger(Floats a, Floats b) { return hn::Neg(smaller(hn::Neg(a), hn::Neg(b))); }

HWY_INLINE Floats select(Floats condition, Floats a, Floats b) {
  const auto is_false = hn::Eq(hn::BitCast(kWords, condition), hn::Zero(kWords));
  return hn::IfThenElse(hn::RebindMask(kFloats, is_false), b, a);
}

/// Highway's functions have a range. Outside it, and for NaN, a lane takes the C library's value.
HWY_INLINE Floats within(float low, float high, Floats a, Floats inside, float (*outside)(float)) {
  const Mask fits = hn::And(hn::Ge(a, hn::Set(kFloats, low)), hn::Le(a, hn::Set(kFloats, high)));
  if (HWY_LIKELY(hn::AllTrue(kFloats, fits))) return inside;
  float lanes[kLanes];
  hn::StoreU(a, kFloats, lanes);
  for (float& lane : lanes) lane = outside(lane);
  return hn::IfThenElse(fits, inside, hn::LoadU(kFloats, lanes));
}

inline constexpr float kLargest = std::numeric_limits<float>::max();
inline constexpr float kSmallest = std::numeric_limits<float>::min();

HWY_INLINE Floats exp(Floats a) { return within(-kLargest, 104, a, hn::Exp(kFloats, a), ::expf); }
HWY_INLINE Floats log(Floats a) {
  return within(kSmallest, kLargest, a, hn::Log(kFloats, a), ::logf);
}
HWY_INLINE Floats log1p(Floats a) {
  return within(0, kLargest, a, hn::Log1p(kFloats, a), ::log1pf);
}
HWY_INLINE Floats tanh(Floats a) {
  return within(-kLargest, kLargest, a, hn::Tanh(kFloats, a), ::tanhf);
}

template <auto kFunction, int... kArgument>
void over(const float* const* arguments, float* HWY_RESTRICT results, int count) {
  const float* const from[]{arguments[kArgument]...};
  for (int i = 0; i < count; i += kLanes) {
    hn::Store(kFunction(hn::Load(kFloats, from[kArgument] + i)...), kFloats, results + i);
  }
}

/// By the names of the tile language's table.
inline constexpr std::pair<std::string_view, VectorFunction> kAll[]{
    {"add", over<add, 0, 1>},
    {"sub", over<subtract, 0, 1>},
    {"mul", over<multiply, 0, 1>},
    {"div", over<divide, 0, 1>},
    {"lt", over<less, 0, 1>},
    {"le", over<at_most, 0, 1>},
    {"ne", over<differs, 0, 1>},
    {"min", over<smaller, 0, 1>},
    {"max", over<larger, 0, 1>},
    {"select", over<select, 0, 1, 2>},
    {"exp", over<exp, 0>},
    {"libdevice.abs", over<absolute, 0>},
    {"libdevice.exp", over<exp, 0>},
    {"libdevice.fast_dividef", over<divide, 0, 1>},
    {"libdevice.log", over<log, 0>},
    {"libdevice.log1p", over<log1p, 0>},
    {"libdevice.sqrt", over<root, 0>},
    {"libdevice.tanh", over<tanh, 0>},
};

}  // namespace expertile::cpu::HWY_NAMESPACE::functions
HWY_AFTER_NAMESPACE();

#endif
