#pragma once

#include "device/ptx/barrier.cuh"

namespace expertile::device {

/// The barriers of a ring of buffers that producers fill and consumers drain, in order.
template <int kSlots>
struct Ring {
  Barrier filled[kSlots];
  Barrier drained[kSlots];

  __device__ void init(int producers, int consumers) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(producers);
      drained[slot].init(consumers);
    }
  }

  /// Where one party is in the ring. Each keeps its own, in registers: one, if the ring's length is
  /// a power of two.
  class Cursor {
   public:
    __device__ int slot() const { return kBinary ? count_ % kSlots : count_; }
    __device__ uint32_t lap_parity() const { return kBinary ? count_ / kSlots % 2 : lap_parity_; }

    __device__ void advance() {
      if (++count_ == kSlots && !kBinary) {
        count_ = 0;
        lap_parity_ ^= 1;
      }
    }

    bool operator==(const Cursor&) const = default;

   private:
    static constexpr bool kBinary = (kSlots & (kSlots - 1)) == 0;

    uint32_t count_ = 0;
    uint32_t lap_parity_ = 0;
  };

  __device__ void wait_until_filled(Cursor at) { filled[at.slot()].wait(at.lap_parity()); }
  /// Of the previous lap's content, and so passes at once on the first.
  __device__ void wait_until_drained(Cursor at) { drained[at.slot()].wait(at.lap_parity() ^ 1); }
  /// Of this lap's.
  __device__ void wait_until_used(Cursor at) { drained[at.slot()].wait(at.lap_parity()); }
};

}  // namespace expertile::device
