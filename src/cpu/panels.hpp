#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "cpu/layout.hpp"

namespace expertile::cpu {

/// One projection of every expert, as it was given.
struct PanelSource {
  std::string_view name;
  std::span<const ops::Matrix> matrices;
};

/// Weights in the layout of layout.hpp.
class Panels {
 public:
  /// With one source, a panel is two of its strips; with two, it is the same strip of each. They
  /// cover the rows up to a multiple of kBlockColumns, so a result can be the next product's input.
  Panels(ops::Packing packing, int lanes, std::initializer_list<PanelSource> sources);

  ops::Packing packing() const { return packing_; }
  std::int64_t blocks() const { return blocks_; }
  /// Of each expert.
  std::int64_t count() const { return count_; }
  std::size_t bytes() const { return bytes_; }

  const std::byte* panel(int expert, std::int64_t index) const { return start_of(expert, index); }
  float global_scale(int expert, int strip) const {
    return global_scales_[expert * kPanelStrips + strip];
  }

 private:
  std::byte* start_of(int expert, std::int64_t index) const {
    return static_cast<std::byte*>(memory_.get()) + (expert * count_ + index) * panel_bytes_;
  }

  ops::Packing packing_;
  std::int64_t blocks_ = 0;
  std::int64_t count_ = 0;
  std::int64_t panel_bytes_ = 0;
  std::size_t bytes_ = 0;
  std::shared_ptr<void> memory_;
  std::vector<float> global_scales_;
};

}  // namespace expertile::cpu
