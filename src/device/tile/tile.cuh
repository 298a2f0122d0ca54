// What the emitted text of a traced kernel calls. A run is a thread's neighbouring elements, which
// one instruction moves.
#pragma once

#include "device/ptx/mma.cuh"
#include "device/tile/ptx.cuh"
#include "device/tile/scalar.cuh"

#ifdef __CUDACC_RTC__
// The emitter declares variables for values that a kernel may not read.
#pragma nv_diag_suppress 177, 550
#endif

namespace expertile::device {

/// An unsigned type of that size.
template <int kBytes>
__device__ __forceinline__ auto raw_bits() {
  if constexpr (kBytes == 1) {
    return uint8_t{};
  } else if constexpr (kBytes == 2) {
    return uint16_t{};
  } else {
    return Words<kBytes / 4>{};
  }
}

template <int kBytes>
using RawBits = decltype(raw_bits<kBytes>());

template <int kCount, class T>
__device__ __forceinline__ auto pack(const T* run) {
  Vector<T, kCount> vector;
#pragma unroll
  for (int i = 0; i < kCount; ++i) vector.values[i] = run[i];
  return bit_cast<RawBits<sizeof vector>>(vector);
}

template <int kCount, class T>
__device__ __forceinline__ void unpack(RawBits<kCount * sizeof(T)> bits, T* run) {
  const auto vector = bit_cast<Vector<T, kCount>>(bits);
#pragma unroll
  for (int i = 0; i < kCount; ++i) run[i] = vector.values[i];
}

/// Loads or stores, as the policy says. Where it is not `active`, a load leaves the run as it is.
template <class Policy, int kCount, class T>
__device__ __forceinline__ void access_run(uint64_t address, bool active, T* run) {
  auto bits = pack<kCount>(run);
  if constexpr (sizeof bits >= 4) {
    Policy::template access<sizeof bits>(address, active, bits.values);
  } else {
    uint16_t half = bits;
    Policy::template access<sizeof bits>(address, active, &half);
    bits = half;
  }
  unpack<kCount>(bits, run);
}

/// The element at a place in a tile whose rows are followed by 16 spare bytes. A place comes as two
/// parts with no bit in common, so that the second, a constant, joins the instruction.
template <class T, int kRowBits>
__device__ __forceinline__ T* shared_at(int offset, int place, int constant = 0) {
  extern __shared__ Words<4> tile_memory[];
  const auto bytes = [](int i) { return i * static_cast<int>(sizeof(T)) + (i >> kRowBits) * 16; };
  return reinterpret_cast<T*>(reinterpret_cast<char*>(tile_memory) + bytes(place) +
                              (offset + bytes(constant)));
}

template <int kCount, class T>
__device__ __forceinline__ void write_run(T* shared, const T* run) {
  *reinterpret_cast<RawBits<kCount * sizeof(T)>*>(shared) = pack<kCount>(run);
}

template <int kCount, class T>
__device__ __forceinline__ void read_run(const T* shared, T* run) {
  unpack<kCount>(*reinterpret_cast<const RawBits<kCount * sizeof(T)>*>(shared), run);
}

template <class T>
__device__ __forceinline__ T from_lane(T value, int lane) {
  auto bits = pack<1>(&value);
  if constexpr (sizeof(T) < 4) {
    bits = __shfl_sync(~0U, uint32_t{bits}, lane);
  } else {
#pragma unroll
    for (uint32_t& word : bits.values) word = __shfl_sync(~0U, word, lane);
  }
  unpack<1>(bits, &value);
  return value;
}

__device__ __forceinline__ void fail_assertion(const char* message, const char* line) {
  __assertfail(message, line, 0, "a tile kernel", 1);
}

/// The elements from the start of one row in shared memory to that of the next.
template <class T>
__device__ constexpr int row_pitch(int columns) {
  return columns + 16 / sizeof(T);
}

/// Adds step k of a product to the sum at `index` in [batch, kRows, kColumns].
template <int kRows, int kColumns, int kDepth, class T, class Sum>
__device__ __forceinline__ void multiply_add(const T* a, const T* b, int index, int k, Sum& sum) {
  const T left = a[index / kColumns * row_pitch<T>(kDepth) + k];
  const T right =
      b[(index / (kRows * kColumns) * kDepth + k) * row_pitch<T>(kColumns) + index % kColumns];
  if constexpr (sizeof(T) == 2) {
    sum += to_float(left) * to_float(right);
  } else {
    sum = wrapping(sum) + left * right;
  }
}

/// The sizes of a batch of products, the grid of warps that shares each, and whether an operand's
/// rows in shared memory run along the depth.
template <int kBatchSize, int kAllRows, int kAllColumns, int kAllDepth, int kWarpsDown,
          int kWarpsAcross, bool kAAlongDepth, bool kBAlongDepth>
struct Product {
  /// A warp's fragment of 16 rows or columns from `outer`, and 32 bytes of depth from `k`. Each
  /// lane says which half of both its matrix covers.
  template <int kExtent, bool kAlongDepth, class T>
  __device__ __forceinline__ static Words<4> fragment(const T* tile, int batch, int outer,
                                                      int outer_half, int k, int k_half) {
    const int row = threadIdx.x % 8;
    outer += 8 * outer_half;
    k += 16 / sizeof(T) * k_half;
    Words<4> matrices;
    load_matrices<!kAlongDepth>(
        matrices.values,
        kAlongDepth ? tile + (batch * kExtent + outer + row) * row_pitch<T>(kAllDepth) + k
                    : tile + (batch * kAllDepth + k + row) * row_pitch<T>(kExtent) + outer);
    return matrices;
  }

  /// A lane's sums are ordered by batch, 16 rows, 8 columns, and then as mma.sync has them.
  template <class T, class Sum>
  __device__ __forceinline__ static void multiply(const T* a, const T* b, Sum* sums) {
    constexpr int kRows = kAllRows / kWarpsDown;
    constexpr int kColumns = kAllColumns / kWarpsAcross;
    const int warp = threadIdx.x / 32;
    const int top = warp / kWarpsAcross % kWarpsDown * kRows;
    const int left = warp % kWarpsAcross * kColumns;
    const int minor = threadIdx.x / 8 % 2;
    const int major = threadIdx.x / 16 % 2;
#pragma unroll
    for (int batch = 0; batch < kBatchSize; ++batch) {
#pragma unroll
      for (int k = 0; k < kAllDepth; k += 32 / sizeof(T)) {
        Words<4> columns[kColumns / 16];
#pragma unroll
        for (int j = 0; j < kColumns / 16; ++j) {
          columns[j] =
              fragment<kAllColumns, kBAlongDepth>(b, batch, left + 16 * j, major, k, minor);
        }
#pragma unroll
        for (int i = 0; i < kRows / 16; ++i) {
          const Words<4> rows =
              fragment<kAllRows, kAAlongDepth>(a, batch, top + 16 * i, minor, k, major);
#pragma unroll
          for (int j = 0; j < kColumns / 8; ++j) {
            mma<T>(sums + 4 * ((batch * kRows / 16 + i) * kColumns / 8 + j), rows.values,
                   columns[j / 2].values + j % 2 * 2);
          }
        }
      }
    }
  }
};

}  // namespace expertile::device
