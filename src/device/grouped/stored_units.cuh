// Format traits for weights as their owner stores them, in the layout of stored_layout.hpp.
#pragma once

#include "device/grouped/stored_layout.hpp"
#include "device/ptx/math.cuh"
#include "device/ptx/mma.cuh"

namespace expertile::device {

template <class T>
class StoredDenseUnit {
 public:
  using Element = T;
  static constexpr int kBytes = kDenseUnitBytes;
  static constexpr int kBlockBytes = kBlockK * sizeof(T);
  static constexpr bool kHasScales = false;
  static constexpr float kGain = 1.0F;

  template <StoredLayout kLayout>
  __device__ static int quad_of(int thread) {
    return thread / 4;
  }

  /// The fragment is four 8 x 8 matrices, and each lane names one of their rows.
  template <StoredLayout kLayout>
  __device__ static StoredDenseUnit read(const uint8_t* unit, int block, unsigned thread) {
    const unsigned slot = thread / 8 % 2 * StoredLayout::kQuads + thread / 32 * 8 + thread % 8;
    StoredDenseUnit result;
    result.block_ = unit + kLayout.offset_of(0, block * kBlockBytes);
    result.offset_ = kLayout.offset_of(slot, thread & 16);
    return result;
  }

  __device__ void decode(int step, uint32_t (&fragment)[4]) const {
    load_matrices(fragment, block_ + (offset_ ^ (step * kStepK * sizeof(T))));
  }

 private:
  const uint8_t* block_;
  uint32_t offset_;
};

/// Decodes NVFP4 words as they are stored, to the same exact products as `Nvfp4Unit`.
template <class T>
struct StoredNvfp4 {
  static constexpr float kGain = kNvfp4Gain;

  /// Codes `i` and `i + 4` of the word's eight.
  __device__ static uint32_t codes(uint32_t word, int i) {
    // A sign lies further from its code's other bits in T than in a nibble. Two codes of each half
    // can be spread so at once without meeting, and the compiler shares that between them.
    constexpr int kGap = kIsBFloat16 ? 6 : 3;
    const uint32_t signs =
        kIsBFloat16 ? (i < 2 ? 0x00880088 : 0x88008800) : (i % 2 == 0 ? 0x08080808 : 0x80808080);
    const uint32_t spread = select_bits(signs, word, rotate_right(word, kGap));
    return rotate_right(spread, 20 + 4 * i) & (0x80008000 | 0x70007000 >> kGap);
  }

  /// From the e4m3 scales in the two low bytes.
  __device__ static uint32_t scales(uint32_t bytes) {
    if constexpr (!kIsBFloat16 && kConvertsE4m3) {
      return multiply_pairs<T>(halves_from_e4m3(bytes), 0x58005800);  // 2^7
    }
    const uint32_t top_bytes = __byte_perm(bytes, 0, 0x1404);
    const uint32_t magnitudes = top_bytes & 0x7F007F00;
    const uint32_t nans = (((magnitudes + 0x01000100) & 0x80008000) >> 15) * 0x7FFF;
    const uint32_t tiny = (top_bytes & 0x80008000) | magnitudes >> (kIsBFloat16 ? 4 : 1) | nans;
    if constexpr (kIsBFloat16) {
      return multiply_pairs<T>(multiply_pairs<T>(tiny, 0x7F007F00), 0x77807780);  // 2^127, 2^112
    } else {
      return multiply_pairs<T>(tiny, 0x78007800);  // 2^15
    }
  }

 private:
  static constexpr bool kIsBFloat16 = kIsSame<T, BFloat16>;
};

/// A thread takes one whole scale block of each of its rows. That is not the order of K in which
/// the tensor cores count, so prepare.cuh puts the tokens in the same one: of a K block, element e
/// of chunk c is k = 16 (e / 2) + 8 (c / 4) + 4 (e % 2) + c % 4.
template <class T>
class StoredNvfp4Unit {
 public:
  using Element = T;
  static constexpr int kBytes = kNvfp4UnitBytes;
  static constexpr int kBlockBytes = kBlockK / 2;
  static constexpr bool kHasScales = true;
  static constexpr float kGain = StoredNvfp4<T>::kGain;

  /// Whose rows the thread takes. The four quads of half a warp read at once, and get rows that lie
  /// in different banks.
  template <StoredLayout kLayout>
  __device__ static int quad_of(unsigned thread) {
    const unsigned quad = thread / 4;
    if (kLayout.run_bytes() == 64) return (quad & ~6) | (quad & 2) << 1 | (quad & 4) >> 1;
    if (kLayout.run_bytes() == 128) return (quad & ~7) | (quad & 3) << 1 | (quad & 4) >> 2;
    return quad;
  }

  template <StoredLayout kLayout>
  __device__ static StoredNvfp4Unit read(const uint8_t* unit, int block, unsigned thread) {
    constexpr int kRunBlocks = kLayout.run_bytes() / kBlockBytes;
    const int quad = quad_of<kLayout>(thread);
    const uint8_t* const codes =
        unit + kLayout.offset_of(0, block / kRunBlocks * kLayout.run_bytes()) +
        (kLayout.offset_of(quad, thread % 4 * 8) ^ (block % kRunBlocks * kBlockBytes));
    StoredNvfp4Unit result;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      result.codes_[half] = *reinterpret_cast<const uint2*>(
          codes + half * kLayout.offset_of(StoredLayout::kQuads, 0));
    }
    const uint2 scales =
        *reinterpret_cast<const uint2*>(unit + kLayout.scale_offset_of(quad, 4 * block));
    result.scale_bytes_ = __byte_perm(scales.x, scales.y, 0x40 + 0x11 * (thread % 4));
    return result;
  }

  __device__ void decode(int step, uint32_t (&fragment)[4]) const {
    const uint32_t scales = StoredNvfp4<T>::scales(scale_bytes_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = step < 2 ? codes_[i % 2].x : codes_[i % 2].y;
      fragment[i] = multiply_pairs<T>(StoredNvfp4<T>::codes(word, step % 2 * 2 + i / 2),
                                      repeat_half(scales, i % 2));
    }
  }

 private:
  uint2 codes_[2];
  uint32_t scale_bytes_;
};

}  // namespace expertile::device
