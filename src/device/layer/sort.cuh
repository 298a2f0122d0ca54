// Groups the slots by expert, and cuts each expert's rows into spans: a counting sort.
//
// Every block counts all the slots, and places its own share. The repeated counting is cheaper than
// a second launch, and needs no counters that start at zero. The order of an expert's rows may vary
// from run to run, but no result depends on a token's row.
#pragma once

#include "device/layer/params.hpp"
#include "device/ptx/launch.cuh"

namespace expertile::device {

struct Sort {
  using Params = SortParams;
  /// Thread e looks after expert e.
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerSm = 1;

  __device__ static void run(const Params& params) {
    __shared__ int before[kThreads];  // Each expert's slots ahead of this block's share...
    __shared__ int rest[kThreads];    // ...and from there on.
    const int expert = threadIdx.x;
    before[expert] = 0;
    rest[expert] = 0;
    __syncthreads();
    release_next_kernel();
    wait_for_previous_kernel();

    const int share = ceil_div(params.slots, gridDim.x);
    const int first = blockIdx.x * share;
    for_each_slot(params.ids, 0, params.slots,
                  [&](int slot, int id) { atomicAdd((slot < first ? before : rest) + id, 1); });
    __syncthreads();

    const int rows = before[expert] + rest[expert];
    const int spans = params.rule.count(rows);
    const uint64_t starts = sum_of_earlier_threads(static_cast<uint64_t>(spans) << 32 | rows);
    const auto first_row = static_cast<int>(starts);
    const auto first_span = static_cast<int>(starts >> 32);
    int* const next_row = before;
    next_row[expert] += first_row;
    __syncthreads();

    if (blockIdx.x == 0) list_spans(params, expert, first_row, rows, first_span, spans);
    for_each_slot(params.ids, first, min(first + share, params.slots), [&](int slot, int id) {
      const int row = atomicAdd(next_row + id, 1);
      params.slot_rows[slot] = row;
      params.row_tokens[row] = slot / params.ids.top_k;
    });
  }

 private:
  /// Visits the slots that are not skipped, with several loads in flight.
  template <class Visit>
  __device__ static void for_each_slot(const ExpertIds& ids, int begin, int end, Visit visit) {
    constexpr int kInFlight = 8;
    for (int base = begin + threadIdx.x; base < end; base += kInFlight * kThreads) {
      int experts[kInFlight];
      ids.read<kInFlight>(base, kThreads, end, experts);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (experts[i] >= 0) visit(base + i * kThreads, experts[i]);
      }
    }
  }

  __device__ static uint64_t sum_to_this_lane(uint64_t value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint64_t earlier = __shfl_up_sync(~0U, value, distance);
      if (threadIdx.x % 32 >= distance) value += earlier;
    }
    return value;
  }

  __device__ static uint64_t sum_of_earlier_threads(uint64_t value) {
    __shared__ uint64_t warp_sums[32];
    const int lane = threadIdx.x % 32;
    const int warp = threadIdx.x / 32;
    const uint64_t in_warp = sum_to_this_lane(value);
    if (lane == 31) warp_sums[warp] = in_warp;
    __syncthreads();
    const uint64_t earlier_warps = sum_to_this_lane(warp_sums[lane]) - warp_sums[lane];
    return __shfl_sync(~0U, earlier_warps, warp) + in_warp - value;
  }

  __device__ static void list_spans(const Params& params, int expert, int first_row, int rows,
                                    int first_span, int spans) {
    for (int i = 0; i < spans; ++i) {
      const auto [first, count] = params.rule.span(rows, spans, i);
      params.spans[first_span + i] = {expert, first_row + first, count};
    }
    if (expert == kThreads - 1) *params.listed_spans = first_span + spans;
    for (int i = expert; i < params.counter_count; i += kThreads) params.counters[i] = 0;
  }
};

}  // namespace expertile::device
