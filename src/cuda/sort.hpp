// Grouping a batch's slots by expert, on the GPU.
#pragma once

#include <cstdint>

#include "base/arena.hpp"
#include "device/gemm/config.hpp"
#include "device/layer/params.hpp"
#include "jit/kernel.hpp"

namespace expertile::cuda {

jit::KernelSource sort_source();

/// The sorting kernel's part of a workspace.
class SortedSlots {
 public:
  /// Each GEMM of a batch has a counter from which its blocks claim tiles.
  static constexpr int kMostGemms = 8;

  /// `common` is what the GEMMs do beside the slots.
  SortedSlots(Arena& arena, std::int64_t slots, int experts, device::Schedule::Common common);

  /// Returns the schedule of the first GEMM; each later one has the next `claimed_tiles`.
  device::Schedule::Routed sort(const jit::Kernel& kernel, const device::ExpertIds& ids,
                                const device::TileConfig& config, Stream stream) const;

  const int* slot_rows() const { return slot_rows_; }
  int* finished_tiles() const { return counters_ + kMostGemms; }

 private:
  int counter_count(device::SpanRule rule) const;

  int slots_;
  int experts_;
  device::Schedule::Common common_;
  int* slot_rows_;
  int* row_tokens_;
  device::Span* spans_;
  int* listed_spans_;
  int* counters_;
};

}  // namespace expertile::cuda
