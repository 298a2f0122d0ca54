// Top-k of one contiguous row. One pass takes the maxima of small groups of elements. The k-th of
// those is a threshold that few elements reach, and only blocks with such a maximum are read again.
// Where a large part of the row wins, buckets-inl.hpp tries first.
#if defined(EXPERTILE_CPU_SELECT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTILE_CPU_SELECT_INL
#undef EXPERTILE_CPU_SELECT_INL
#else
#define EXPERTILE_CPU_SELECT_INL
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <numeric>

#include "base/arena.hpp"
#include "cpu/simd/buckets-inl.hpp"
#include "cpu/simd/keys-inl.hpp"
#include "numeric/order.hpp"
#include "ops/topk.hpp"

HWY_BEFORE_NAMESPACE();
namespace expertile::cpu::HWY_NAMESPACE {

/// `Key` is the signed integer as wide as an element. One thread uses a selector at a time.
template <class Key>
class RowSelector {
 public:
  /// `infinity` is that of `KeyedRow`. With several `threads`, they all share each row.
  RowSelector(Arena& arena, const ops::TopKCall& call, Key infinity, int threads)
      : row_(call.rows.length, infinity, call.rows.largest),
        k_(call.k()),
        sorted_(call.sorted),
        threaded_(threads > 1) {
    const std::int64_t group = block_lines_ * kLine / kLanes;
    room_ = 2 * kLine + (blocks_ == 0 ? length_ : std::min(length_, roomy() * group + k_));
    maxima_ = arena.take<Key>(blocks_ * kLanes);
    for (Candidates<Key>& list : lists_) {
      list = {arena.take<Key>(room_), arena.take<std::int64_t>(room_)};
    }
    if (Buckets::suits(length_, k_)) {
      const int parts = std::min(threads, Buckets::kMostParts);
      parts_ = std::span(arena.take<typename Buckets::Part>(parts), parts);
    }
  }

  /// The indices of the best k elements.
  const std::int64_t* select(const Key* row) {
    if (length_ <= kLongestCounted) return sort_whole_row(row);
    row_.point_at(row);
    if (!parts_.empty()) {
      const std::int64_t* const winners = Buckets(row_, k_, lists_, room_, parts_).select(sorted_);
      if (winners != nullptr) return winners;
    }
    if (threaded_) {
#pragma omp parallel for
      for (std::int64_t block = 0; block < blocks_; ++block) find_maxima(block);
    } else {
      for (std::int64_t block = 0; block < blocks_; ++block) find_maxima(block);
    }

    std::int64_t count =
        collect(blocks_ == 0 ? kLeast : Row::find_cut(maxima_, blocks_ * kLanes, k_, roomy()).key);
    if (count > k_ && (!sorted_ || count > std::min(Row::kMostCounted, 2 * k_ + kLanes))) {
      keep_best(count);
      count = k_;
    }
    if (!sorted_) return lists_[0].indices;
    if (count <= Row::kMostCounted) return Row::sort_by_counting(lists_[0], lists_[1], count);
    return sort_by_radix(lists_[0], lists_[1], count).indices;
  }

 private:
  using Row = KeyedRow<Key>;
  using Buckets = BucketSelector<Key>;
  using Keys = typename Row::Keys;
  static constexpr auto kKeys = Row::kKeys;
  static constexpr std::int64_t kLanes = Row::kLanes;
  static constexpr std::int64_t kLine = Row::kLine;
  static constexpr Key kLeast = Row::kLeast;
  /// Up to here, counting costs less than finding a threshold.
  static constexpr std::int64_t kLongestCounted = std::min<std::int64_t>(6 * kLanes, 48);

  std::int64_t roomy() const { return k_ + k_ / 4; }

  /// A group is one lane of a block of lines. There should be a few groups for each winner.
  std::int64_t choose_block_lines() const {
    constexpr std::int64_t kLargestGroup = 64;
    return std::clamp<std::int64_t>(lines_ * kLanes / (4 * k_), 1, kLargestGroup * kLanes / kLine);
  }

  static HWY_INLINE bool all_below(const Key* keys, Key threshold) {
    return hn::AllTrue(kKeys, hn::Lt(hn::Load(kKeys, keys), hn::Set(kKeys, threshold)));
  }

  HWY_INLINE void find_maxima(std::int64_t block) const {
    Keys maxima = hn::Set(kKeys, kLeast);
    const std::int64_t end = std::min(lines_, (block + 1) * block_lines_);
    for (std::int64_t line = block * block_lines_; line < end; ++line) {
      const Key* const elements = row_.line_at(line);
      for (int i = 0; i < kLine; i += kLanes) maxima = hn::Max(maxima, row_.keys_at(elements + i));
    }
    hn::Store(maxima, kKeys, maxima_ + block * kLanes);
  }

  /// Lists the elements above `threshold` and, to within a line, the first k that reach it.
  std::int64_t collect(Key threshold) {
    const std::int64_t step = blocks_ == 0 ? lines_ : block_lines_;
    std::int64_t count = 0;
    bool raised = false;
    for (std::int64_t block = 0; block * step < lines_; ++block) {
      if (blocks_ > 0 && all_below(maxima_ + block * kLanes, threshold)) continue;
      for (std::int64_t line = block * step; line < std::min(lines_, (block + 1) * step); ++line) {
        count = row_.collect_line(line, threshold, lists_[0], count);
        // With k in hand, a later element that only ties with the threshold cannot win.
        if (count < k_ || raised) continue;
        if (threshold == Row::kMost) return count;
        ++threshold;
        raised = true;
      }
    }
    return count;
  }

  const std::int64_t* sort_whole_row(const Key* row) {
    const auto [keys, indices] = lists_[0];
    std::copy_n(row, length_, keys);
    for (std::int64_t i = 0; i < length_; i += kLanes)
      hn::Store(row_.keys_at(keys + i), kKeys, keys + i);
    std::iota(indices, indices + length_, 0);
    return Row::sort_by_counting(lists_[0], lists_[1], length_);
  }

  /// Leaves exactly the best k candidates, still in the order of their indices.
  void keep_best(std::int64_t count) {
    const auto [keys, indices] = lists_[0];
    const std::int64_t padded = round_up(count, kLanes);
    std::fill(keys + count, keys + padded, kLeast);
    const auto cut = Row::find_cut(keys, padded, k_, k_);
    std::int64_t ties = k_ - cut.above;
    for (std::int64_t first = 0, kept = 0; kept < k_; first += kLanes) {
      if (all_below(keys + first, cut.key)) continue;
      for (std::int64_t i = first; i < first + kLanes; ++i) {
        const bool ties_with_cut = keys[i] == cut.key;
        const bool wins = (keys[i] > cut.key) | (ties_with_cut & (ties > 0));
        keys[kept] = keys[i];
        indices[kept] = indices[i];
        kept += wins;
        ties -= ties_with_cut;
      }
    }
  }

  Row row_;
  std::int64_t k_;
  bool sorted_;
  bool threaded_;
  std::int64_t length_ = row_.length();
  std::int64_t lines_ = row_.lines();
  std::int64_t block_lines_ = choose_block_lines();
  /// None for a short row, or when even the smallest groups are too few to give a threshold.
  std::int64_t blocks_ =
      length_ > kLongestCounted && lines_ * kLanes > k_ ? ceil_div(lines_, block_lines_) : 0;

  Key* maxima_;
  std::array<Candidates<Key>, 2> lists_;
  std::int64_t room_;  ///< Of each list.
  std::span<typename Buckets::Part> parts_;
};

}  // namespace expertile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
