// How traced kernels reach global memory. Its addresses are integers.
#pragma once

#include "device/vector.cuh"

namespace expertile::device {

template <int kCount>
using Words = Vector<uint32_t, kCount>;

// A policy is a struct whose call operator makes one access of 1 to 16 bytes if `active`. A single
// byte is in a 16-bit register. A predicate, unlike a branch, lets a thread's loads overlap.
#define EXPERTILE_IF_ACTIVE(operand, instruction) \
  "{ .reg .pred p; setp.ne.b32 p, " operand ", 0; @p " instruction "; }"

#define EXPERTILE_LOAD(policy, opcode)                                                  \
  struct policy {                                                                       \
    template <int kBytes, class T>                                                      \
    __device__ __forceinline__ static void access(uint64_t address, int active, T* x) { \
      if constexpr (kBytes == 1) {                                                      \
        asm volatile(EXPERTILE_IF_ACTIVE("%2", opcode ".b8 %0, [%1]")                   \
                     : "+h"(x[0])                                                       \
                     : "l"(address), "r"(active)                                        \
                     : "memory");                                                       \
      } else if constexpr (kBytes == 2) {                                               \
        asm volatile(EXPERTILE_IF_ACTIVE("%2", opcode ".b16 %0, [%1]")                  \
                     : "+h"(x[0])                                                       \
                     : "l"(address), "r"(active)                                        \
                     : "memory");                                                       \
      } else if constexpr (kBytes == 4) {                                               \
        asm volatile(EXPERTILE_IF_ACTIVE("%2", opcode ".b32 %0, [%1]")                  \
                     : "+r"(x[0])                                                       \
                     : "l"(address), "r"(active)                                        \
                     : "memory");                                                       \
      } else if constexpr (kBytes == 8) {                                               \
        asm volatile(EXPERTILE_IF_ACTIVE("%3", opcode ".v2.b32 {%0, %1}, [%2]")         \
                     : "+r"(x[0]), "+r"(x[1])                                           \
                     : "l"(address), "r"(active)                                        \
                     : "memory");                                                       \
      } else {                                                                          \
        asm volatile(EXPERTILE_IF_ACTIVE("%5", opcode ".v4.b32 {%0, %1, %2, %3}, [%4]") \
                     : "+r"(x[0]), "+r"(x[1]), "+r"(x[2]), "+r"(x[3])                   \
                     : "l"(address), "r"(active)                                        \
                     : "memory");                                                       \
      }                                                                                 \
    }                                                                                   \
  }

#define EXPERTILE_STORE(policy, opcode)                                                            \
  struct policy {                                                                                  \
    template <int kBytes, class T>                                                                 \
    __device__ __forceinline__ static void access(uint64_t address, int active, T* x) {            \
      if constexpr (kBytes == 1) {                                                                 \
        asm volatile(EXPERTILE_IF_ACTIVE("%1", opcode ".b8 [%0], %2")::"l"(address), "r"(active),  \
                     "h"(x[0])                                                                     \
                     : "memory");                                                                  \
      } else if constexpr (kBytes == 2) {                                                          \
        asm volatile(EXPERTILE_IF_ACTIVE("%1", opcode ".b16 [%0], %2")::"l"(address), "r"(active), \
                     "h"(x[0])                                                                     \
                     : "memory");                                                                  \
      } else if constexpr (kBytes == 4) {                                                          \
        asm volatile(EXPERTILE_IF_ACTIVE("%1", opcode ".b32 [%0], %2")::"l"(address), "r"(active), \
                     "r"(x[0])                                                                     \
                     : "memory");                                                                  \
      } else if constexpr (kBytes == 8) {                                                          \
        asm volatile(EXPERTILE_IF_ACTIVE("%1", opcode ".v2.b32 [%0], {%2, %3}")::"l"(address),     \
                     "r"(active), "r"(x[0]), "r"(x[1])                                             \
                     : "memory");                                                                  \
      } else {                                                                                     \
        asm volatile(                                                                              \
            EXPERTILE_IF_ACTIVE("%1", opcode ".v4.b32 [%0], {%2, %3, %4, %5}")::"l"(address),      \
            "r"(active), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])                                \
            : "memory");                                                                           \
      }                                                                                            \
    }                                                                                              \
  }

// NOLINTBEGIN(readability-identifier-naming): the emitter derives these names from the options.
EXPERTILE_LOAD(load_plain, "ld.global");
EXPERTILE_LOAD(load_ca, "ld.global.ca");
EXPERTILE_LOAD(load_cg, "ld.global.cg");
EXPERTILE_LOAD(load_cv, "ld.global.cv");
EXPERTILE_LOAD(load_volatile, "ld.volatile.global");
EXPERTILE_LOAD(load_evict_first, "ld.global.L1::evict_first");
EXPERTILE_LOAD(load_evict_last, "ld.global.L1::evict_last");
EXPERTILE_STORE(store_plain, "st.global");
EXPERTILE_STORE(store_wb, "st.global.wb");
EXPERTILE_STORE(store_cg, "st.global.cg");
EXPERTILE_STORE(store_cs, "st.global.cs");
EXPERTILE_STORE(store_wt, "st.global.wt");
EXPERTILE_STORE(store_evict_first, "st.global.L1::evict_first");
EXPERTILE_STORE(store_evict_last, "st.global.L1::evict_last");
// NOLINTEND(readability-identifier-naming)

// Atomics are relaxed, and fences around them give the order. Their scope is always the system.
#define EXPERTILE_ATOMIC(name, T, operation, constraint, field)        \
  __device__ __forceinline__ T atomic_##name(uint64_t address, T x) {  \
    asm volatile("atom.relaxed.sys.global." operation " %0, [%1], %0;" \
                 : "+" constraint(x field)                             \
                 : "l"(address)                                        \
                 : "memory");                                          \
    return x;                                                          \
  }

#define EXPERTILE_INTEGER_ATOMICS(T, sign, bits, constraint) \
  EXPERTILE_ATOMIC(add, T, "add.u" bits, constraint, )       \
  EXPERTILE_ATOMIC(min, T, "min." sign bits, constraint, )   \
  EXPERTILE_ATOMIC(max, T, "max." sign bits, constraint, )   \
  EXPERTILE_ATOMIC(xchg, T, "exch.b" bits, constraint, )     \
  EXPERTILE_ATOMIC(and, T, "and.b" bits, constraint, )       \
  EXPERTILE_ATOMIC(or, T, "or.b" bits, constraint, )         \
  EXPERTILE_ATOMIC(xor, T, "xor.b" bits, constraint, )

EXPERTILE_INTEGER_ATOMICS(int32_t, "s", "32", "r")
EXPERTILE_INTEGER_ATOMICS(uint32_t, "u", "32", "r")
EXPERTILE_INTEGER_ATOMICS(int64_t, "s", "64", "l")
EXPERTILE_INTEGER_ATOMICS(uint64_t, "u", "64", "l")
EXPERTILE_ATOMIC(add, float, "add.f32", "f", )
EXPERTILE_ATOMIC(add, double, "add.f64", "d", )
EXPERTILE_ATOMIC(add, Float16, "add.noftz.f16", "h", .bits)
EXPERTILE_ATOMIC(add, BFloat16, "add.noftz.bf16", "h", .bits)

template <class T>
__device__ __forceinline__ T atomic_cas(uint64_t address, T x, T expected) {
  if constexpr (sizeof(T) == 2) {
    asm volatile("atom.relaxed.sys.global.cas.b16 %0, [%1], %2, %0;"
                 : "+h"(x)
                 : "l"(address), "h"(expected)
                 : "memory");
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("atom.relaxed.sys.global.cas.b32 %0, [%1], %2, %0;"
                 : "+r"(x)
                 : "l"(address), "r"(expected)
                 : "memory");
  } else {
    asm volatile("atom.relaxed.sys.global.cas.b64 %0, [%1], %2, %0;"
                 : "+l"(x)
                 : "l"(address), "l"(expected)
                 : "memory");
  }
  return x;
}

__device__ __forceinline__ void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
__device__ __forceinline__ void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

}  // namespace expertile::device
