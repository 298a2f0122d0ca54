// Intel's matrix unit, AMX, for bfloat16 tokens. A panel is decoded a stretch of columns at a time,
// into a buffer that stays in L1, and every 32 tokens are gathered and multiplied by it:
//
//   registers 0 to 3   sums      [16 tokens][16 rows] float32, by half of the tokens and by strip
//   registers 4 and 5  tokens    [16 tokens][32 columns] bfloat16
//   registers 6 and 7  weights   [16 pairs of columns][16 rows][2] bfloat16
#if defined(EXPERTILE_CPU_AMX_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTILE_CPU_AMX_INL
#undef EXPERTILE_CPU_AMX_INL
#else
#define EXPERTILE_CPU_AMX_INL
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "cpu/amx.hpp"
#include "cpu/kernels.hpp"
#include "cpu/simd/formats-inl.hpp"
#include "numeric/half.hpp"

#if EXPERTILE_AVX512
HWY_BEFORE_NAMESPACE();
namespace expertile::cpu::HWY_NAMESPACE {

template <class Format>
class AmxProduct {
 public:
  /// Sums past the last row, up to a multiple of 32, are left holding anything.
  static void multiply(const Format& format, const std::byte* panel, std::int64_t blocks,
                       std::span<const void* const> rows, float* sums) {
    static_assert(kMaxGroupRows % kPassRows == 0 && kLanes == amx::kRows);
    const amx::Session session;
    AmxProduct product;
    std::memset(sums, 0, round_up(rows.size(), kPassRows) * kSumsStride);
    for (std::int64_t first = 0; first < blocks; first += kStretchBlocks) {
      const auto count = static_cast<int>(std::min<std::int64_t>(kStretchBlocks, blocks - first));
      product.decode(format, panel + format.layout().bytes(first), count);
      for (std::size_t row = 0; row < rows.size(); row += kPassRows) {
        const std::span pass = rows.subspan(row, std::min(kPassRows, rows.size() - row));
        product.gather(pass, first, count);
        float* const own = sums + row * kPanelStrips * kLanes;
        if (pass.size() > amx::kRows) {
          product.add_products<0, 1>(ceil_div(count, 2), own);
        } else {
          product.add_products<0>(ceil_div(count, 2), own);
        }
      }
    }
  }

 private:
  static constexpr int kBlockPairs = kBlockColumns / 2;
  static constexpr int kStretchBlocks = 16;
  static constexpr std::size_t kPassRows = 2 * amx::kRows;
  static constexpr int kSumsStride = kPanelStrips * amx::kRowBytes;

  /// A register holds two blocks, so an odd last one is followed by zeros, here and in `gather`.
  void decode(const Format& format, const std::byte* stretch, int count) {
    const std::int64_t stretch_bytes = format.layout().bytes(kStretchBlocks);
    int i = 0;
    for_each_block(format, stretch, count,
                   [&](const std::byte* block, const std::byte* group) HWY_ATTR {
                     for (int line = 0; line < Format::kBlockBytes + int{Format::kHasScales};
                          line += amx::kRowBytes) {
                       hwy::Prefetch(block + stretch_bytes + line);
                     }
                     constexpr auto kPairs = std::make_integer_sequence<int, kBlockPairs>();
                     decode_strip(format, block, group, 0, weights_[0][i], kPairs);
                     decode_strip(format, block, group, 1, weights_[1][i], kPairs);
                     ++i;
                   });
    if (count % 2 == 0) return;
    for (auto& strip : weights_) std::memset(strip[count], 0, sizeof(strip[count]));
  }

  template <int... kPair>
  static HWY_INLINE void decode_strip(const Format& format, const std::byte* block,
                                      const std::byte* group, int strip,
                                      std::uint32_t* HWY_RESTRICT to,
                                      std::integer_sequence<int, kPair...> /*pairs*/) {
    const Words pairs[] = {scaled_pair<2 * kPair>(format, block, group, strip)...};
    (hn::Store(pairs[kPair], kWords, to + kPair * kLanes), ...);
  }

  template <int kColumn>
  static HWY_INLINE Words scaled_pair(const Format& format, const std::byte* block,
                                      const std::byte* group, int strip) {
    if constexpr (Format::kHasScales) {
      // An e2m1 code times its scale is exact in bfloat16, so the low half of each float is zero.
      const Floats scales = format.scales(group, strip);
      const Floats even = hn::Mul(format.template column<kColumn>(block, strip), scales);
      const Floats odd = hn::Mul(format.template column<kColumn + 1>(block, strip), scales);
      return hn::Or(hn::ShiftRight<16>(hn::BitCast(kWords, even)), hn::BitCast(kWords, odd));
    } else {
      return format.template pair<kColumn>(block, strip);
    }
  }

  void gather(std::span<const void* const> rows, std::int64_t first_block, int count) {
    for (std::size_t row = 0; row < rows.size(); ++row) {
      const auto* const pairs =
          static_cast<const std::uint32_t*>(rows[row]) + first_block * kBlockPairs;
      for (int step = 0; 2 * step < count; ++step) {
        const auto wanted = hn::FirstN(kWords, std::min(2, count - 2 * step) * kBlockPairs);
        hn::Store(hn::MaskedLoad(wanted, kWords, pairs + step * kLanes), kWords,
                  tokens_[step][row]);
      }
    }
  }

  /// For one or both halves of the tokens.
  template <int... kHalf>
  HWY_INLINE void add_products(int steps, float* sums) const {
    constexpr int kHalfSums = amx::kRows * kPanelStrips * kLanes;
    (amx::load<2 * kHalf>(sums + kHalf * kHalfSums, kSumsStride), ...);
    (amx::load<2 * kHalf + 1>(sums + kHalf * kHalfSums + kLanes, kSumsStride), ...);
    for (int step = 0; step < steps; ++step) {
      (amx::load<4 + kHalf>(tokens_[step][kHalf * amx::kRows], amx::kRowBytes), ...);
      amx::load<6>(weights_[0][2 * step], amx::kRowBytes);
      (amx::add_product<2 * kHalf, 4 + kHalf, 6>(), ...);
      amx::load<7>(weights_[1][2 * step], amx::kRowBytes);
      (amx::add_product<2 * kHalf + 1, 4 + kHalf, 7>(), ...);
    }
    (amx::store<2 * kHalf>(sums + kHalf * kHalfSums, kSumsStride), ...);
    (amx::store<2 * kHalf + 1>(sums + kHalf * kHalfSums + kLanes, kSumsStride), ...);
  }

  alignas(64) std::uint32_t weights_[kPanelStrips][kStretchBlocks][kBlockPairs * kLanes];
  alignas(64) std::uint32_t tokens_[kStretchBlocks / 2][kPassRows][kLanes];
};

}  // namespace expertile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
