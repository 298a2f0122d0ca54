#include "cpu/panels.hpp"

#include <algorithm>

#include "cpu/memory.hpp"
#include "cpu/stored_matrix.hpp"

namespace expertile::cpu {

Panels::Panels(ops::Packing packing, int lanes, std::initializer_list<PanelSource> sources)
    : packing_(packing) {
  const Encoding encoding = packing.encoding;
  const auto source_count = static_cast<int>(sources.size());
  const auto source_of = [&](int strip) { return sources.begin()[strip % source_count]; };
  const auto experts = static_cast<int>(source_of(0).matrices.size());
  const Shape& shape = source_of(0).matrices[0].values.shape();
  const int panel_rows = kPanelStrips * lanes;
  const int rows_per_source = panel_rows / source_count;

  blocks_ = ceil_div(shape[1] * columns_per_element(encoding), kBlockColumns);
  count_ = ceil_div(round_up(shape[0], kBlockColumns), rows_per_source);
  panel_bytes_ = PanelLayout{packing, panel_rows}.bytes(blocks_);
  bytes_ = experts * count_ * panel_bytes_;
  memory_ = allocate(bytes_);
  for (int strip = 0; strip < experts * kPanelStrips; ++strip) {
    global_scales_.push_back(source_of(strip).matrices[strip / kPanelStrips].global_scale);
  }

  int first_with_nan = experts * kPanelStrips;  // Counts strips, as global_scales_ does.
#pragma omp parallel for collapse(2) reduction(min : first_with_nan)
  for (int expert = 0; expert < experts; ++expert) {
    for (std::int64_t index = 0; index < count_; ++index) {
      for (int source = 0; source < source_count; ++source) {
        const StoredMatrix matrix(encoding, source_of(source).matrices[expert]);
        const Region region{.first_row = index * rows_per_source,
                            .rows = rows_per_source,
                            .first_block = 0,
                            .blocks = blocks_};
        if (matrix.pack(region, {start_of(expert, index), panel_rows, source * lanes,
                                 packing.group}) != 0) {
          first_with_nan = std::min(first_with_nan, expert * kPanelStrips + source);
        }
      }
    }
  }
  if (first_with_nan < experts * kPanelStrips) {
    ops::fail_not_finite(source_of(first_with_nan).name, first_with_nan / kPanelStrips, encoding);
  }
}

}  // namespace expertile::cpu
