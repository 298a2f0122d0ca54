// Top-k of a row of which a large part wins, with every step shared among threads. A sample gives a
// threshold. The elements that reach it go into buckets by their keys, and each bucket is sorted
// while it lies in the nearest cache. No step changes the order of equal keys.
#if defined(EXPERTILE_CPU_BUCKETS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTILE_CPU_BUCKETS_INL
#undef EXPERTILE_CPU_BUCKETS_INL
#else
#define EXPERTILE_CPU_BUCKETS_INL
#endif

#include <hwy/highway.h>

#include <omp.h>

#include <array>
#include <cmath>
#include <numeric>
#include <span>

#include "cpu/elements.hpp"
#include "cpu/simd/keys-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace expertile::cpu::HWY_NAMESPACE {

template <class Key>
class BucketSelector {
 public:
  /// A thread's share of the row, and of the lists.
  struct alignas(64) Part;
  static constexpr int kMostParts = 64;

  static bool suits(std::int64_t length, std::int64_t k) {
    return k >= 2 * kSamples && 64 * k >= length && length <= std::numeric_limits<int>::max();
  }

  /// Each of the lists has room for `room` candidates.
  BucketSelector(const KeyedRow<Key>& row, std::int64_t k, std::array<Candidates<Key>, 2> lists,
                 std::int64_t room, std::span<Part> parts)
      : row_(row), k_(k), lists_(lists), room_(room), parts_(parts) {}

  /// The indices of the best k; or null, if the sample misled it.
  const std::int64_t* select(bool sorted) {
    const Key threshold = sample();
    const auto count = static_cast<int>(parts_.size());
    bool fits = false;
#pragma omp parallel if (count > 1)
    {
#pragma omp for
      for (int part = 0; part < count; ++part) measure(part, threshold);
#pragma omp single
      fits = share_out(threshold);
      if (fits) {
#pragma omp for
        for (int part = 0; part < count; ++part) fill_buckets(part, threshold);
#pragma omp for schedule(static, kRun)
        for (int bucket = 0; bucket < kBuckets; ++bucket) gather(bucket);
#pragma omp for schedule(static, kRun) nowait
        for (int bucket = 0; bucket < kBuckets; ++bucket) sort(bucket, sorted);
      }
    }
    return fits ? lists_[0].indices : nullptr;
  }

 private:
  using Row = KeyedRow<Key>;
  using Keys = typename Row::Keys;
  using Unsigned = std::make_unsigned_t<Key>;
  static constexpr auto kKeys = Row::kKeys;
  static constexpr int kSamples = 4096;
  static constexpr int kBuckets = 4096;
  static constexpr int kRun = 32;  ///< Neighbouring buckets that one thread takes.

  /// A key that somewhat more than k elements should reach: by four standard deviations.
  Key sample() const {
    HWY_ALIGN Key keys[kSamples];
    for (std::int64_t i = 0; i < kSamples; ++i) {
      // The jitter keeps a row with a period from showing one phase only.
      const std::int64_t first = i * row_.length() / kSamples;
      keys[i] = row_.elements()[first + i * i % 61 % (row_.length() / kSamples)];
    }
    for (int i = 0; i < kSamples; i += Row::kLanes)
      hn::Store(row_.keys_at(keys + i), kKeys, keys + i);
    const double expected = static_cast<double>(k_ * kSamples) / static_cast<double>(row_.length());
    const auto rank = static_cast<std::int64_t>(expected + 4 * std::sqrt(expected));
    return rank >= kSamples ? Row::kLeast : Row::find_cut(keys, kSamples, rank, rank).key;
  }

  Runs lines() const { return {row_.lines(), std::ssize(parts_)}; }

  void measure(int index, Key threshold) const {
    const Keys bar = hn::Set(kKeys, threshold);
    Keys best = bar;
    std::int64_t above = 0;
    std::int64_t ties = 0;
    for (std::int64_t line = lines().begin(index), end = lines().end(index); line < end; ++line) {
      const Key* const elements = row_.line_at(line);
      for (int i = 0; i < Row::kLine; i += Row::kLanes) {
        const Keys keys = row_.keys_at(elements + i);
        best = hn::Max(best, keys);
        above += hn::CountTrue(kKeys, hn::Gt(keys, bar));
        ties += hn::CountTrue(kKeys, hn::Eq(keys, bar));
      }
    }
    // These count the last line's padding only if the whole row reaches the threshold.
    parts_[index].above = above;
    parts_[index].ties = ties;
    parts_[index].best = hn::GetLane(hn::MaxOfLanes(kKeys, best));
  }

  /// Gives each part its place in the lists, and spreads the buckets over the candidates' keys.
  bool share_out(Key threshold) {
    std::int64_t missing = k_;
    for (const Part& part : parts_) missing -= part.above;
    std::int64_t total = 0;
    best_ = threshold;
    for (Part& part : parts_) {
      // Of the elements that tie with the threshold, only the first can win.
      const std::int64_t wanted = std::clamp<std::int64_t>(missing, 0, part.ties);
      missing -= wanted;
      part.enough = wanted == 0 ? 0 : part.above + wanted;
      part.first = total;
      total += part.above + std::min(part.ties, part.enough + Row::kLine);
      best_ = std::max(best_, part.best);
    }
    shift_ = std::bit_width(static_cast<Unsigned>(behind_best(threshold) / kBuckets));
    return missing <= 0 && total <= room_;
  }

  Unsigned behind_best(Key key) const {
    return static_cast<Unsigned>(static_cast<Unsigned>(best_) - static_cast<Unsigned>(key));
  }

  /// Leaves the part's candidates in its stretch of the second list, by bucket.
  void fill_buckets(int index, Key threshold) const {
    Part& part = parts_[index];
    const Candidates<Key> found = lists_[0].from(part.first);
    const Candidates<Key> to = lists_[1].from(part.first);
    std::int64_t count = 0;
    for (std::int64_t line = lines().begin(index), end = lines().end(index); line < end; ++line) {
      const bool takes_ties = count < part.enough;
      if (!takes_ties && threshold == Row::kMost) break;
      count = row_.collect_line(line, takes_ties ? threshold : threshold + 1, found, count);
    }
    const auto bucket_of = [best = static_cast<Unsigned>(best_), shift = shift_](Key key) {
      return static_cast<Unsigned>(best - static_cast<Unsigned>(key)) >> shift;
    };
    std::array<int, kBuckets> places{};
    for (std::int64_t i = 0; i < count; ++i) ++places[bucket_of(found.keys[i])];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), 0);
    *std::ranges::copy(places, part.starts.begin()).out = static_cast<int>(count);
    for (std::int64_t i = 0; i < count; ++i) {
      const Key key = found.keys[i];
      const int place = places[bucket_of(key)]++;
      to.keys[place] = key;
      to.indices[place] = found.indices[i];
    }
  }

  /// Where a bucket starts among all the candidates.
  std::int64_t start_of(int bucket) const {
    std::int64_t start = 0;
    for (const Part& part : parts_) start += part.starts[bucket];
    return start;
  }

  /// Joins the parts' pieces of a bucket, in the first list.
  void gather(int bucket) const {
    std::int64_t place = start_of(bucket);
    if (place >= k_) return;
    for (const Part& part : parts_) {
      const Candidates<Key> from = lists_[1].from(part.first);
      for (int i = part.starts[bucket], end = part.starts[bucket + 1]; i < end; ++i, ++place) {
        lists_[0].keys[place] = from.keys[i];
        lists_[0].indices[place] = from.indices[i];
      }
    }
  }

  /// Unless the result is to be `sorted`, only the bucket in which the winners end needs it.
  void sort(int bucket, bool sorted) const {
    const std::int64_t start = start_of(bucket);
    const std::int64_t count = start_of(bucket + 1) - start;
    if (start >= k_ || count < 2 || shift_ == 0 || (!sorted && start + count < k_)) return;
    const Candidates<Key> list = lists_[0].from(start);
    if (count > Row::kMostCounted) {
      const std::int64_t* const order = sort_by_radix(list, lists_[1].from(start), count).indices;
      if (order != list.indices) std::copy_n(order, count, list.indices);
      return;
    }
    HWY_ALIGN Key keys[Row::kMostCounted];
    HWY_ALIGN Key places[Row::kMostCounted];
    std::int64_t indices[Row::kMostCounted];
    hn::Store(hn::Zero(kKeys), kKeys, keys + (count - 1) / Row::kLanes * Row::kLanes);
    std::copy_n(list.keys, count, keys);
    std::copy_n(list.indices, count, indices);
    Row::sort_by_counting({keys, indices}, {places, list.indices}, count);
  }

  const Row& row_;
  std::int64_t k_;
  std::array<Candidates<Key>, 2> lists_;
  std::int64_t room_;
  std::span<Part> parts_;
  Key best_ = 0;
  int shift_ = 0;
};

template <class Key>
struct alignas(64) BucketSelector<Key>::Part {
  std::int64_t above;   ///< Its elements above the threshold...
  std::int64_t ties;    ///< ...and at it.
  std::int64_t enough;  ///< Once it has this many candidates, it has all the ties that can win.
  std::int64_t first;   ///< Its place in the lists.
  Key best;
  std::array<int, kBuckets + 1> starts;  ///< Of each bucket, from `first`.
};

}  // namespace expertile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
