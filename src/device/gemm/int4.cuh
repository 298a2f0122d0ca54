// The INT4 format trait. Code times scale has 11 significant bits or more, which bfloat16 lacks, so
// the tensor cores get the whole numbers, and the scales meet the sums in float32.
//
// A unit is 128 x 16 bytes of codes (a word for each thread and step), then for each quad the
// scales of its groups by two rows. A group of 128 spans two K blocks, which share its scales out:
// the even one has those of the first 16 quads.
#pragma once

#include "device/gemm/layout.hpp"
#include "device/vector.cuh"
#include "numeric/encoding.hpp"

namespace expertile::device {

/// A scale holds for `kGroup` weights of a row: 32, 64 or 128.
template <class T, class Scale, int kGroup>
class Int4Unit {
 public:
  using Element = T;
  static constexpr Encoding kEncoding = kIsSame<Scale, BFloat16>  ? Encoding::kInt4
                                        : kIsSame<Scale, Float16> ? Encoding::kInt4Float16
                                                                  : Encoding::kInt4Float32;
  static constexpr int kBytes = unit_bytes(kEncoding, kGroup);
  static constexpr int kDepth = kBlockK;
  /// The matrix's largest power is packed as 2^15, which shifts no bit out of a float16.
  static constexpr float kGain = 0x1p-15F;
  static constexpr int kScaledSteps = kGroup / kStepK;
  static constexpr int kJoinedBlocks = ceil_div(kGroup, kBlockK);

  Int4Unit() = default;
  __device__ Int4Unit(const uint8_t* unit, int thread, int block)
      : codes_(reinterpret_cast<const Codes*>(unit)[thread]),
        scales_(reinterpret_cast<const Scales*>(unit + tail_of(thread, block))[place_of(thread)]) {}

  /// The last place of kAnchor is 1, so a nibble in its mantissa adds to it.
  __device__ void decode(int step, uint32_t (&fragment)[4]) const {
    const uint32_t powers =
        kPowersInWeights ? scales_.values[step / kScaledSteps] & 0x7F807F80 : kOne;
    const uint32_t offsets = kPowersInWeights ? multiply_pairs<T>(powers, kOffset) : kOffset;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t raised = and_or(codes_.values[step] >> (4 * i), 0x000F000F, kAnchor);
      fragment[i] =
          multiply_add_pairs<T>(raised, repeat_half(powers, i % 2), repeat_half(offsets, i % 2));
    }
  }

  __device__ float2 scales(int step) const {
    const int group = step / kScaledSteps;
    if constexpr (kIsSame<Scale, float>) {
      return {bit_cast<float>(scales_.values[2 * group]),
              bit_cast<float>(scales_.values[2 * group + 1])};
    } else if constexpr (kPowersInWeights) {
      const uint32_t pair = scales_.values[group];
      return {bit_cast<float>(and_or(pair << 16, 0x807F0000, 0x3F800000)),
              bit_cast<float>(and_or(pair, 0x807F0000, 0x3F800000))};
    } else {
      const auto pair = bit_cast<Vector<Scale, 2>>(scales_.values[group]);
      return {to_float(pair.values[0]), to_float(pair.values[1])};
    }
  }

  /// Writes one thread's share. `Pair` gives its two rows: see pack.cuh.
  template <class Pair>
  __device__ static void pack(uint8_t* unit, int thread, int first_k, const Pair& pair) {
    constexpr uint32_t kZeros = kInt4Zero * 0x11;
    Codes codes{};
    Vector<Scale, 2 * kGroups> scales;
#pragma unroll
    for (int step = 0; step < kStepsPerBlock; ++step) {
      const int k = first_k + step * kStepK;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto scale = pair.split_scale(half, k);
        scales.values[step / kScaledSteps * 2 + half] =
            from_float<Scale>(ldexpf(scale.significand / kGain, -scale.octaves_below_largest));
#pragma unroll
        for (int i = half; i < 4; i += 2) {
          const uint32_t byte =
              scale.is_zero ? kZeros : pair.code_byte(half, k + fragment_k(thread, i));
          if (byte != kZeros) scale.count();
          codes.values[step] |= ((byte & 15) | byte >> 4 << 16) << (4 * i);
        }
      }
    }
    reinterpret_cast<Codes*>(unit)[thread] = codes;
    if (thread % 4 == 0 && first_k % kGroup == 0) {
      reinterpret_cast<decltype(scales)*>(unit + tail_of(thread, 0))[place_of(thread)] = scales;
    }
  }

 private:
  using Codes = Vector<uint32_t, kStepsPerBlock>;
  static constexpr int kGroups = ceil_div(kBlockK, kGroup);  ///< That a K block meets.
  using Scales = Vector<uint32_t, kGroups * sizeof(Scale) / 2>;
  static constexpr int kCodeBytes = kWarpgroup * sizeof(Codes);

  static constexpr bool kIsBFloat16 = kIsSame<T, BFloat16>;
  /// Dead channels of trained models have scales 30 decades under their neighbours', in whose units
  /// a sum would overflow. So where the weights have the range, the sums get only significands.
  static constexpr bool kPowersInWeights = kIsBFloat16 && kIsSame<Scale, BFloat16>;
  static constexpr uint32_t kOne = kIsBFloat16 ? 0x3F803F80 : 0x3C003C00;
  static constexpr uint32_t kAnchor = kIsBFloat16 ? 0x43004300 : 0x64006400;  ///< 128, or 1024
  static constexpr uint32_t kOffset = kAnchor | 0x80008000 | kInt4Zero * 0x00010001;

  static constexpr int kTailThreads = kWarpgroup / kJoinedBlocks;

  /// Where the scales start among which a thread's are, from the start of `block`.
  __device__ static int tail_of(int thread, int block) {
    return kCodeBytes + (kJoinedBlocks == 1 ? 0 : (thread / kTailThreads - block % 2) * kBytes);
  }
  __device__ static int place_of(int thread) {
    return (kJoinedBlocks == 1 ? thread : thread % kTailThreads) / 4;
  }

  Codes codes_;
  Scales scales_;
};

}  // namespace expertile::device
