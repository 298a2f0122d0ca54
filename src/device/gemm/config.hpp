// The shape of a GEMM kernel's tile and pipeline. The host chooses one, and the kernel is a
// template over it.
#pragma once

#include "device/gemm/layout.hpp"
#include "device/gemm/spans.hpp"

namespace expertile::device {

enum class MainLoop : uint8_t {
  kHopper,    ///< wgmma and bulk copies
  kPortable,  ///< mma.sync and cp.async, which every GPU from sm_80 up has
};

struct TileConfig {
  int tokens;        ///< The most tokens in a tile.
  int token_step;    ///< A tile computes its tokens rounded up to a multiple of this.
  int warpgroups;    ///< That multiply.
  int units_each;    ///< 64-row units of weights for each of them: 1 or 2.
  int stage_blocks;  ///< K blocks in a stage.
  int blocks_per_sm;
  int weight_warps;  ///< That load weights. The first of them also picks the tiles.
  int token_warps;   ///< That load tokens.
  MainLoop main_loop = MainLoop::kHopper;
  int sm_kib = 228;  ///< The shared memory of a multiprocessor.
  /// Whether blocks come in twos, which multiply the same weights by neighbouring spans. Each reads
  /// half of those weights for both, which spares L2. Only with Hopper's main loop.
  bool twinned = false;

  EXPERTILE_SHARED constexpr bool on_hopper() const { return main_loop == MainLoop::kHopper; }
  EXPERTILE_SHARED constexpr int cluster() const { return twinned ? 2 : 1; }
  EXPERTILE_SHARED constexpr SpanRule span_rule() const { return {tokens, token_step, cluster()}; }
  /// Whether the sums of `width` tokens leave a multiplier hardly any registers.
  EXPERTILE_SHARED constexpr bool crowded_by(int width) const { return units_each * width > 320; }
  EXPERTILE_SHARED constexpr int units() const { return warpgroups * units_each; }
  EXPERTILE_SHARED constexpr int rows() const { return units() * kUnitRows; }
  EXPERTILE_SHARED constexpr int multiplier_threads() const { return warpgroups * kWarpgroup; }
  EXPERTILE_SHARED constexpr int threads() const {
    return multiplier_threads() + 32 * (weight_warps + token_warps);
  }
  EXPERTILE_SHARED constexpr int stage_bytes(int unit_bytes) const {
    return stage_blocks * (tokens * kTokenBlockBytes + units() * unit_bytes);
  }

  static constexpr int kMaxStages = 12;
  /// Barriers and the queue of tiles.
  static constexpr int kControlBytes = 1024;

  /// As many as fit, given that the driver takes 1 KiB for each block.
  EXPERTILE_SHARED constexpr int stages(int unit_bytes) const {
    const int room = sm_kib * 1024 / blocks_per_sm / 128 * 128 - 1024 - kControlBytes;
    const int fitting = room / stage_bytes(unit_bytes);
    return fitting < kMaxStages ? fitting : kMaxStages;
  }
  EXPERTILE_SHARED constexpr int shared_bytes(int unit_bytes) const {
    return stages(unit_bytes) * stage_bytes(unit_bytes) + kControlBytes;
  }

  bool operator==(const TileConfig&) const = default;
};

}  // namespace expertile::device
