// The arguments of the kernels around the GEMMs. The host includes this too.
#pragma once

#include "device/layer/schedule.hpp"
#include "numeric/half.hpp"
#include "numeric/strided.hpp"

namespace expertile::device {

struct SortParams {
  static constexpr int kThreads = 1024;

  ExpertIds ids;
  int slots;
  SpanRule rule;
  int* slot_rows;   ///< [slots]; not written for a slot that is skipped.
  int* row_tokens;  ///< [slots]
  Span* spans;
  int* listed_spans;
  int* counters;  ///< Zeroed, for the GEMMs.
  int counter_count;
};

/// The weights that a caller gave, one for each slot.
struct SlotWeights {
  enum class Type : uint8_t { kFloat32, kBFloat16, kFloat16, kOnes };

  const void* data = nullptr;
  Type type = Type::kOnes;

  EXPERTILE_SHARED float operator[](int slot) const {
    if (type == Type::kFloat32) return static_cast<const float*>(data)[slot];
    if (type == Type::kOnes) return 1.0F;
    const uint16_t bits = static_cast<const uint16_t*>(data)[slot];
    return type == Type::kBFloat16 ? to_float(BFloat16{bits}) : to_float(Float16{bits});
  }
};

struct WeighRowsParams {
  static constexpr int kThreads = 256;

  ExpertIds ids;
  SlotWeights weights;
  const int* slot_rows;  ///< Null if slot i is in row i.
  int slots;
  int rows;  ///< Those past the slots are a shared expert's, and weigh one.
  float* row_scales;
  bool multiplies;  ///< They hold the scales of fp8 tokens already.
};

/// Rows as `StoreRows` leaves them.
struct ExpertResults {
  Columns columns;
  const void* routed = nullptr;
  const int* slot_rows = nullptr;  ///< Null if slot i is in row i.
  const void* shared = nullptr;    ///< [shared_parts][tokens]
  int shared_parts = 0;
  const float* shared_weights = nullptr;  ///< [tokens]. Null stands for ones.
};

struct CombineParams {
  static constexpr int kThreads = 128;
  static constexpr int kChannelsPerWarp = 256;

  ExpertIds ids;
  SlotWeights weights;
  ExpertResults results;
  void* y;
  int tokens;
};

struct QuantizeRowsParams {
  static constexpr int kThreads = 128;

  /// The threads that share a row.
  EXPERTILE_SHARED static constexpr int team(int width) { return width <= 2048 ? 32 : kThreads; }

  const void* from;
  void* to;
  int rows;
  /// For each row of the next GEMM's output, which the rest assigns to our rows as `Schedule` does.
  float* row_scales;
  Schedule::Routed routed;
  const int* slot_rows;  ///< Null if slot i is in row i.
  int common_experts;
};

struct CopyParams {
  static constexpr int kThreads = 256;

  Strided to;
  Strided from;
  int element_bytes;
  int64_t first;
  int64_t count;
};

}  // namespace expertile::device
