// What both methods of top-k do with a row and with lists of its keys.
#if defined(EXPERTILE_CPU_KEYS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTILE_CPU_KEYS_INL
#undef EXPERTILE_CPU_KEYS_INL
#else
#define EXPERTILE_CPU_KEYS_INL
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "cpu/topk_sort.hpp"
#include "numeric/basics.hpp"

HWY_BEFORE_NAMESPACE();
namespace expertile::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// A contiguous row, read as keys in lines. `Key` is the signed integer as wide as an element.
template <class Key>
class KeyedRow {
 public:
  static constexpr hn::ScalableTag<Key> kKeys{};
  using Keys = hn::Vec<hn::ScalableTag<Key>>;
  static constexpr std::int64_t kLanes = hn::MaxLanes(kKeys);
  static constexpr std::int64_t kLine = 64;  ///< Elements with a bit each in one word.
  /// Counting is quadratic. Up to here it costs less than a radix sort.
  static constexpr std::int64_t kMostCounted = std::min<std::int64_t>(32 * kLanes, 256);
  static constexpr Key kLeast = std::numeric_limits<Key>::min();
  static constexpr Key kMost = std::numeric_limits<Key>::max();

  /// At least k keys reach `key`.
  struct Cut {
    Key key;
    std::int64_t above;  ///< How many exceed it, if more reach it than were asked for.
  };

  /// `infinity` has the bits of that float, or is zero for integers.
  KeyedRow(std::int64_t length, Key infinity, bool largest)
      : length_(length), infinity_(infinity), inversion_(largest ? 0 : -1) {
    std::fill_n(last_line_, kLine, largest ? infinity_ | kLeast : kMost);
  }

  void point_at(const Key* row) {
    row_ = row;
    std::copy_n(row + length_ / kLine * kLine, length_ % kLine, last_line_);
  }

  std::int64_t length() const { return length_; }
  std::int64_t lines() const { return ceil_div(length_, kLine); }
  const Key* elements() const { return row_; }
  const Key* line_at(std::int64_t line) const {
    return (line + 1) * kLine <= length_ ? row_ + line * kLine : last_line_;
  }

  /// The order of `order_key`, in signed lanes.
  HWY_INLINE Keys keys_at(const Key* elements) const {
    Keys keys = hn::LoadU(kKeys, elements);
    if (infinity_ != 0) {
      const Keys most = hn::Set(kKeys, kMost);
      const Keys magnitude = hn::And(keys, most);
      keys = hn::IfThenElse(hn::Lt(keys, hn::Zero(kKeys)), hn::Neg(magnitude), magnitude);
      keys = hn::IfThenElse(hn::Gt(magnitude, hn::Set(kKeys, infinity_)), most, keys);
    }
    return hn::Xor(keys, hn::Set(kKeys, inversion_));
  }

  /// Adds the elements that reach `threshold` to the `count` in `list`, and returns their number.
  HWY_INLINE std::int64_t collect_line(std::int64_t line, Key threshold, Candidates<Key> list,
                                       std::int64_t count) const {
    const Key* const elements = line_at(line);
    HWY_ALIGN Key keys[kLine];
    std::uint64_t below = 0;
    for (int i = 0; i < kLine; i += kLanes) {
      const Keys vector = keys_at(elements + i);
      hn::Store(vector, kKeys, keys + i);
      std::uint64_t bits = 0;
      hn::StoreMaskBits(kKeys, hn::Lt(vector, hn::Set(kKeys, threshold)),
                        reinterpret_cast<std::uint8_t*>(&bits));
      below |= bits << i;
    }
    const std::int64_t padding = std::max<std::int64_t>((line + 1) * kLine - length_, 0);
    for (std::uint64_t bits = ~below << padding >> padding; bits != 0; bits &= bits - 1, ++count) {
      list.keys[count] = keys[std::countr_zero(bits)];
      list.indices[count] = line * kLine + std::countr_zero(bits);
    }
    return count;
  }

  /// Bisects until at most `limit` keys reach the cut, or it is the k-th. `count` is whole vectors.
  static Cut find_cut(const Key* keys, std::int64_t count, std::int64_t k, std::int64_t limit) {
    using Unsigned = std::make_unsigned_t<Key>;
    Keys least = hn::Load(kKeys, keys);
    Keys most = least;
    for (std::int64_t i = kLanes; i < count; i += kLanes) {
      least = hn::Min(least, hn::Load(kKeys, keys + i));
      most = hn::Max(most, hn::Load(kKeys, keys + i));
    }
    Cut cut{hn::GetLane(hn::MinOfLanes(kKeys, least)), 0};
    Key high = hn::GetLane(hn::MaxOfLanes(kKeys, most));
    for (std::int64_t reaching = count; reaching > limit && cut.key < high;) {
      const auto span =
          static_cast<Unsigned>(static_cast<Unsigned>(high) - static_cast<Unsigned>(cut.key));
      const auto middle = static_cast<Key>(cut.key + static_cast<Key>(span / 2));
      std::int64_t above = 0;
      for (std::int64_t i = 0; i < count; i += kLanes) {
        above += hn::CountTrue(kKeys, hn::Gt(hn::Load(kKeys, keys + i), hn::Set(kKeys, middle)));
      }
      const bool enough = above >= k;
      cut = enough ? Cut{static_cast<Key>(middle + 1), cut.above} : Cut{cut.key, above};
      reaching = enough ? above : reaching;
      high = enough ? high : middle;
    }
    return cut;
  }

  /// A candidate's place is the number of those that beat it. Both lists of keys are aligned, and
  /// have room for whole vectors; that of `to` is scratch.
  static const std::int64_t* sort_by_counting(Candidates<Key> from, Candidates<Key> to,
                                              std::int64_t count) {
    const Key* const keys = from.keys;
    const std::int64_t* const indices = from.indices;
    const auto [places, sorted] = to;
    for (std::int64_t first = 0; first < count; first += kLanes) {
      const Keys mine = hn::Load(kKeys, keys + first);
      const auto rival = [&](std::int64_t i) HWY_ATTR { return hn::Set(kKeys, keys[i]); };
      // Earlier candidates count as ahead unless they lose, so that they win the ties.
      Keys ahead = hn::Set(kKeys, static_cast<Key>(first));
      std::int64_t i = 0;
#pragma GCC unroll 4
      for (; i < first; ++i) ahead = hn::Add(ahead, hn::VecFromMask(kKeys, hn::Gt(mine, rival(i))));
      for (; i < std::min(first + kLanes, count); ++i) {
        const auto earlier =
            hn::Lt(hn::Set(kKeys, static_cast<Key>(i - first)), hn::Iota(kKeys, 0));
        const auto beats = hn::Or(hn::Gt(rival(i), mine), hn::And(hn::Eq(rival(i), mine), earlier));
        ahead = hn::Sub(ahead, hn::VecFromMask(kKeys, beats));
      }
#pragma GCC unroll 4
      for (; i < count; ++i) ahead = hn::Sub(ahead, hn::VecFromMask(kKeys, hn::Gt(rival(i), mine)));
      hn::Store(ahead, kKeys, places + first);
    }
    for (std::int64_t i = 0; i < count; ++i) sorted[places[i]] = indices[i];
    return sorted;
  }

 private:
  std::int64_t length_;
  Key infinity_;
  Key inversion_;
  const Key* row_ = nullptr;
  Key last_line_[kLine];  ///< Filled up with the worst value.
};

}  // namespace expertile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
