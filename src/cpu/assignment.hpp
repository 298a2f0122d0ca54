#pragma once

#include <cstdint>
#include <span>

#include "base/arena.hpp"
#include "ops/experts.hpp"

namespace expertile::cpu {

/// A batch's choices, sorted by expert. Each choice that names an expert is a row.
class Assignment {
 public:
  /// Up to kMaxGroupRows consecutive rows of one expert.
  struct Group {
    int expert;
    int first_row;
    int rows;
  };

  Assignment(Arena& arena, int experts, std::int64_t max_rows);

  /// Within an expert, rows keep the order of `call.ids`.
  void sort(const ops::ExpertsCall& call);
  /// Sends every token to expert 0, with its weight, or with 1 if those are null.
  void assign_all(int tokens, const float* weights);

  std::span<const Group> groups() const { return {groups_, group_count_}; }
  std::span<const std::int32_t> tokens(const Group& group) const {
    return {tokens_ + group.first_row, static_cast<std::size_t>(group.rows)};
  }
  const float* weights(const Group& group) const { return weights_ + group.first_row; }

 private:
  void add_groups(int expert, int first_row, int rows);

  int experts_;
  std::int32_t* tokens_;
  float* weights_;
  Group* groups_;
  std::size_t group_count_ = 0;
};

}  // namespace expertile::cpu
