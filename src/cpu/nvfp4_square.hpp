// Turning stored NVFP4 into the blocks of layout.hpp, four rows at a time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/layout.hpp"
#include "cpu/transpose.hpp"
#include "numeric/basics.hpp"

namespace expertile::cpu {

/// In each word, column 1 changes places with column 4, and 3 with 6.
template <class Word>
constexpr Word reorder_codes(Word stored) {
  const Word difference = (stored ^ stored >> 12) & 0xF0F0;
  return stored ^ difference ^ difference << 12;
}

static_assert([] {
  for (int column = 0; column < 8; ++column) {
    if (reorder_codes(15U << 4 * column) != 15U << 4 * nibble_of_column(column)) return false;
  }
  return true;
}());

/// Four blocks of each of four rows, as stored.
struct Nvfp4Square {
  static constexpr int kSide = 4;
  /// A lane for each row.
  using Words [[gnu::vector_size(16)]] = std::uint32_t;

  std::uint64_t codes[kSide][kSide];
  std::uint32_t scales[kSide];  ///< A byte for each block.

  /// Writes the first `blocks` blocks of the first `rows` rows, as those from row `slot` of a
  /// panel. Returns lanes that are not zero where a row has a NaN scale.
  [[gnu::always_inline]] Words pack(int rows, int blocks, std::byte* panel, int panel_rows,
                                    int slot) const {
    Words words[2 * kSide];
    for (int half = 0; half < 2; ++half) {
      Square<std::uint32_t>::transpose(
          reinterpret_cast<std::byte*>(words + half * kSide), sizeof(Words),
          reinterpret_cast<const std::byte*>(&codes[0][2 * half]), sizeof(codes[0]));
    }
    const Words stored{scales[0], scales[1], scales[2], scales[3]};
    const auto magnitudes = Bytes(stored & 0x7F7F7F7F);
    const auto is_not_zero = Words(magnitudes != 0);
    const auto packed = bit_cast<std::array<std::uint32_t, kSide>>(
        by_block(packed_scales(magnitudes) & Bytes(is_not_zero)));

    for (int block = 0; block < blocks; ++block) {
      std::memcpy(panel + slot, &packed[block], rows);
      panel += panel_rows;
      const Words flip = spread_sign(stored, block) & 0x88888888;
      const Words keep = spread_sign(is_not_zero, block);
      for (int word = 0; word < 2; ++word, panel += 4 * panel_rows) {
        const Words line = (reorder_codes(words[2 * block + word]) ^ flip) & keep;
        std::memcpy(panel + 4 * slot, &line, 4 * rows);
      }
    }
    return Words(magnitudes == 0x7F);
  }

 private:
  using Bytes [[gnu::vector_size(16)]] = std::uint8_t;
  using Integers [[gnu::vector_size(16)]] = std::int32_t;

  /// The top bit of that byte of each lane, all over the lane.
  static Words spread_sign(Words lanes, int byte) {
    return Words(Integers(lanes << (24 - 8 * byte)) >> 31);
  }

  /// From e4m3 with no sign: only the bias changes, except that subnormals are normalised.
  static Bytes packed_scales(Bytes stored) {
    static_assert(kScaleBias == (127U - 10) << 23);
    const Bytes below_four = stored < 2 ? Bytes{} : stored * 4;
    return stored < 4 ? below_four : stored < 8 ? stored * 2 + 8 : stored + 16;
  }

  /// Transposes four rows of four bytes, by two perfect shuffles.
  static Bytes by_block(Bytes by_row) {
    const auto shuffle = [](Bytes bytes) {
      const auto high = Bytes(__builtin_shufflevector(Words(bytes), Words(bytes), 2, 3, 2, 3));
      return __builtin_shufflevector(bytes, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22,
                                     7, 23);
    };
    return shuffle(shuffle(by_row));
  }
};

}  // namespace expertile::cpu
