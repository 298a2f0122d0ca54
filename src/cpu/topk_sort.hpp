#pragma once

#include <array>
#include <cstdint>
#include <utility>

namespace expertile::cpu {

/// Elements of a row that may be among its best. Their keys are signed, and the larger wins.
template <class Key>
struct Candidates {
  Key* keys;
  std::int64_t* indices;

  Candidates from(std::int64_t first) const { return {keys + first, indices + first}; }
};

/// A stable radix sort, best first. Returns whichever of the two lists holds the result.
template <class Key>
Candidates<Key> sort_by_radix(Candidates<Key> from, Candidates<Key> to, std::int64_t count) {
  constexpr int kDigitBits = 8;
  constexpr int kKeyBits = 8 * sizeof(Key);
  for (int shift = 0; shift < kKeyBits; shift += kDigitBits) {
    const unsigned falling = shift + kDigitBits == kKeyBits ? 0x7F : 0xFF;
    const auto digit = [=](Key key) { return static_cast<std::uint8_t>(key >> shift) ^ falling; };
    std::array<std::int64_t, 1 << kDigitBits> places{};
    for (std::int64_t i = 0; i < count; ++i) ++places[digit(from.keys[i])];
    if (places[digit(from.keys[0])] == count) continue;

    std::int64_t before = 0;
    for (std::int64_t& place : places) place = std::exchange(before, before + place);
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t place = places[digit(from.keys[i])]++;
      to.keys[place] = from.keys[i];
      to.indices[place] = from.indices[i];
    }
    std::swap(from, to);
  }
  return from;
}

}  // namespace expertile::cpu
