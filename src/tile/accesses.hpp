#pragma once

#include <algorithm>
#include <map>
#include <utility>

#include "tile/facts.hpp"
#include "tile/ir.hpp"

namespace expertile::tile {

/// Loads, stores and atomics, by the array that each goes to: its pointer's `Facts::origin`.
class Accesses {
 public:
  void add(const Op& access, int origin) {
    const Op*& only = kinds_.try_emplace({access.code, origin}, &access).first->second;
    if (only != &access) only = nullptr;
  }

  /// Whether the order of `access` and any of these could show.
  bool conflict_with(const Op& access, int origin) const {
    return std::ranges::any_of(kinds_, [&](const auto& entry) {
      const auto [code, array] = entry.first;
      const bool commute = code == access.code && (code != Code::kStore || entry.second == &access);
      return !commute &&
             (array == origin || array == Facts::kAnywhere || origin == Facts::kAnywhere);
    });
  }

 private:
  /// The access of each kind to each array, or null if there are several.
  std::map<std::pair<Code, int>, const Op*> kinds_;
};

}  // namespace expertile::tile
