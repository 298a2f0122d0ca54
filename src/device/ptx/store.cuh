#pragma once

#include "numeric/basics.hpp"

namespace expertile::device {

/// Stores 2 to 16 aligned bytes to global memory, if `wanted`. Written with `if`, the store would
/// draw all that leads up to it into a branch of its own, where no other work hides its latency.
template <class Bits>
__device__ __forceinline__ void store_if(bool wanted, void* to, Bits bits) {
#define EXPERTILE_STORE_IF(type, values, ...)                                               \
  asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n@wanted st.global." type \
               " [%1], " values ";\n}" ::"r"(int{wanted}),                                  \
               "l"(to), __VA_ARGS__)
  if constexpr (sizeof(Bits) == 2) {
    EXPERTILE_STORE_IF("b16", "%2", "h"(bit_cast<uint16_t>(bits)));
  } else if constexpr (sizeof(Bits) == 4) {
    EXPERTILE_STORE_IF("b32", "%2", "r"(bit_cast<uint32_t>(bits)));
  } else if constexpr (sizeof(Bits) == 8) {
    const auto words = bit_cast<uint2>(bits);
    EXPERTILE_STORE_IF("v2.b32", "{%2, %3}", "r"(words.x), "r"(words.y));
  } else {
    const auto words = bit_cast<uint4>(bits);
    EXPERTILE_STORE_IF("v4.b32", "{%2, %3, %4, %5}", "r"(words.x), "r"(words.y), "r"(words.z),
                       "r"(words.w));
  }
#undef EXPERTILE_STORE_IF
}

}  // namespace expertile::device
