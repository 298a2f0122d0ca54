#include "cpu/assignment.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "cpu/elements.hpp"
#include "cpu/kernels.hpp"
#include "expertile/routing.hpp"

namespace expertile::cpu {

Assignment::Assignment(Arena& arena, int experts, std::int64_t max_rows)
    : experts_(experts),
      tokens_(arena.take<std::int32_t>(max_rows)),
      weights_(arena.take<float>(max_rows)),
      groups_(arena.take<Group>(experts + max_rows / kMaxGroupRows)) {}

void Assignment::sort(const ops::ExpertsCall& call) {
  const auto for_each_choice = [&](auto visit) {
    for (std::int64_t slot = 0; slot < call.tokens * call.top_k; ++slot) {
      const std::int64_t id = call.ids_dtype == DType::kInt64
                                  ? static_cast<const std::int64_t*>(call.ids)[slot]
                                  : static_cast<const std::int32_t*>(call.ids)[slot];
      if (id >= 0 && id < experts_) visit(slot, id);
    }
  };

  std::array<int, kMaxExperts> next_row{};  // First, each expert's number of rows.
  for_each_choice([&](std::int64_t /*slot*/, std::int64_t expert) { ++next_row[expert]; });
  for (int expert = 0, first_row = 0; expert < experts_; ++expert) {
    add_groups(expert, first_row, next_row[expert]);
    first_row += std::exchange(next_row[expert], first_row);
  }
  for_each_choice([&](std::int64_t slot, std::int64_t expert) {
    const int row = next_row[expert]++;
    tokens_[row] = static_cast<std::int32_t>(slot / call.top_k);
    weights_[row] = float_at(call.weights, call.weights_dtype, slot);
  });
}

void Assignment::assign_all(int tokens, const float* weights) {
  std::iota(tokens_, tokens_ + tokens, 0);
  for (int i = 0; i < tokens; ++i) weights_[i] = weights == nullptr ? 1 : weights[i];
  add_groups(0, 0, tokens);
}

void Assignment::add_groups(int expert, int first_row, int rows) {
  for (int left = ceil_div(rows, kMaxGroupRows); left > 0; --left) {
    const int count = ceil_div(rows, left);
    groups_[group_count_++] = {expert, first_row, count};
    first_row += count;
    rows -= count;
  }
}

}  // namespace expertile::cpu
