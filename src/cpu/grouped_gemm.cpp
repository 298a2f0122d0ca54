// A task is a patch of one output, and a thread works through it in buffers of its own:
//
//   for each slab of K, as deep as lets the patch's rows of a stay in L2
//     read those rows into the kernels' type
//     for each panel of b, which is packed now unless it is so already
//       multiply, and add to the patch's totals
//
// So neither operand is ever copied whole. The slabs, and with them the order of every sum, follow
// from a product's shape alone: the number of threads changes no bit.
#include "cpu/grouped_gemm.hpp"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <limits>
#include <optional>

#include "cpu/operand.hpp"
#include "cpu/stored_matrix.hpp"
#include "cpu/strided.hpp"

namespace expertile::cpu {
namespace {

using ops::Encoding;

constexpr std::int64_t kMaxPatchRows = 256;
constexpr std::int64_t kMaxPatchColumns = 512;
/// A slab's rows of a hold at most this many blocks, 256 KiB as float32.
constexpr std::int64_t kSlabArea = 4096;
constexpr std::int64_t kMaxSlabBlocks = 256;
/// Rows that meet a panel at once: whole tiles, on every instruction set.
constexpr int kStepRows = 60;
/// From this many rows on, decoding a panel once costs less than decoding it for each tile.
constexpr int kMinWidenedRows = 8;

class PackedPanels final : public ops::PackedMatrices {
 public:
  PackedPanels(const ops::PackedSpec& spec, std::span<const ops::Matrix> matrices)
      : PackedMatrices(spec) {
    if (spec.shape.product() == 0) return;
    const PanelSource source{ops::kPackedProjection, matrices};
    panels_ = Panels(spec.packing, best_kernels().lanes(), {source});
  }

  std::size_t bytes() const override { return panels_ ? panels_->bytes() : 0; }
  /// Null if there are no elements.
  const Panels* panels() const { return panels_ ? &*panels_ : nullptr; }

 private:
  std::optional<Panels> panels_;
};

/// One matrix product of a call: rows of a times a matrix of b, into the same rows of out.
struct Product {
  const GemmGroup& group;
  std::int64_t batch;  ///< Which matrix of a and of out.
  std::int64_t b_index;
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t blocks;  ///< Along K. With none, the rows become zero.

  std::int64_t columns() const { return group.out.shape()[-1]; }
  std::int64_t row_patches() const { return ceil_div(rows, kMaxPatchRows); }
};

std::int64_t blocks_of(const GemmGroup& group) {
  const std::int64_t k = std::visit([](const auto& a) { return a.shape()[-1]; }, group.a);
  return ceil_div(k, kBlockColumns);
}

template <class Visit>
void for_each_product(const ops::GroupedGemmCall& call, Visit visit) {
  for (const GemmGroup& group : call.groups) {
    if (group.out.size() == 0) continue;
    const Shape& shape = group.out.shape();
    const std::int64_t blocks = blocks_of(group);
    if (call.offsets == nullptr) {
      for (std::int64_t batch = 0; batch < (shape.rank() == 3 ? shape[0] : 1); ++batch) {
        visit(Product{group, batch, batch, 0, shape[-2], blocks});
      }
      continue;
    }
    std::int64_t taken = 0;
    for (std::int64_t index = 0; index < call.offsets->size(); ++index) {
      const std::int64_t end = std::clamp<std::int64_t>(
          call.offsets->data_as<std::int32_t>()[index * call.offsets->strides()[0]], taken,
          shape[0]);
      visit(Product{group, 0, index, taken, end - taken, blocks});
      taken = end;
    }
    visit(Product{group, 0, 0, taken, shape[0] - taken, 0});
  }
}

template <class Variant>
StoredMatrix stored_matrix(const Variant& operand, std::int64_t index) {
  if (const auto* dense = std::get_if<Tensor>(&operand)) return {*dense, index};
  return {std::get<QuantizedTensor>(operand), index};
}

/// The blocks in each of a patch's slabs but the last, which are of nearly equal depth.
std::int64_t slab_depth(int rows, std::int64_t blocks, ops::Packing b) {
  const int step = std::max(kRegionAlignment, b.group / kBlockColumns);
  const std::int64_t most = std::min(kMaxSlabBlocks, kSlabArea / rows);
  const std::int64_t slabs = ceil_div(blocks, most - most % step);
  return std::min(blocks, round_up(ceil_div(blocks, slabs), step));
}

struct Patch {
  std::int64_t first_row;
  int rows;
  std::int64_t first_panel;
  std::int64_t panels;
};

/// The narrowest that holds such values, but for their global scale.
DType exact_type(Encoding encoding) {
  if (!is_quantized(encoding)) return ops::dense_type(encoding);
  return is_fp4(encoding) ? DType::kBFloat16 : DType::kFloat32;
}

/// What every thread of a call works with, whatever the offsets hold.
struct Plan {
  explicit Plan(const ops::GroupedGemmCall& call)
      : kernels(best_kernels()),
        b(call.b),
        operand(kernels.operand_type(b.encoding, exact_type(call.a), /*many_rows=*/false)),
        panel_rows(kPanelStrips * kernels.lanes()) {
    double block_products = 0;
    for (const GemmGroup& group : call.groups) {
      const Shape& shape = group.out.shape();
      rows = std::max(rows, std::min(shape[-2], kMaxPatchRows));
      panels = std::max(panels, ceil_div(std::min(shape[-1], kMaxPatchColumns), panel_rows));
      blocks = std::max(blocks, std::min(blocks_of(group), kMaxSlabBlocks));
      block_products +=
          static_cast<double>(group.out.size()) * static_cast<double>(1 + blocks_of(group));
    }
    threads = block_products < kMinParallelElements ? 1 : omp_get_max_threads();
  }

  const Kernels& kernels;
  ops::Packing b;
  DType operand;
  int panel_rows;
  int threads;
  // The most that a patch and its slabs can have.
  std::int64_t rows = 0;
  std::int64_t panels = 0;
  std::int64_t blocks = 0;
};

/// One thread's buffers, and its way through a patch.
class Worker {
 public:
  Worker(Arena& arena, const Plan& plan)
      : plan_(plan),
        rows_(arena.take(std::min(plan.rows * plan.blocks, kSlabArea) * kBlockColumns * 4 +
                         plan.rows * kMaxRowPadding)),
        panel_(arena.take(PanelLayout{plan.b, plan.panel_rows}.bytes(plan.blocks))),
        widened_(arena.take<float>(
            is_quantized(plan.b.encoding) ? plan.blocks * kBlockColumns * plan.panel_rows : 0)),
        totals_(arena.take<float>(plan.panels * plan.rows * plan.panel_rows)) {}

  void run(const Product& product, const Patch& patch) const {
    std::fill_n(totals_, patch.panels * patch.rows * plan_.panel_rows, 0.0F);
    store(product, patch, product.blocks == 0 ? 1 : multiply(product, patch));
  }

 private:
  float* totals_of(const Patch& patch, std::int64_t panel, int row) const {
    return totals_ + (panel * patch.rows + row) * plan_.panel_rows;
  }

  /// Returns the scale that the totals lack.
  float multiply(const Product& product, const Patch& patch) const {
    const StoredMatrix a = stored_matrix(product.group.a, product.batch);
    const auto index = static_cast<int>(product.b_index);
    if (const auto* packed = std::get_if<PackedTensor>(&product.group.b)) {
      const Panels& b = *static_cast<const PackedPanels&>(packed->matrices()).panels();
      const PanelLayout layout{plan_.b, plan_.panel_rows};
      multiply(a, product.blocks, patch, [&](std::int64_t panel, const Region& slab) {
        return b.panel(index, patch.first_panel + panel) + layout.bytes(slab.first_block);
      });
      return a.global_scale() * b.global_scale(index, 0);
    }

    const StoredMatrix b = stored_matrix(product.group.b, index);
    multiply(a, product.blocks, patch, [&](std::int64_t panel, Region slab) {
      slab.first_row = (patch.first_panel + panel) * plan_.panel_rows;
      slab.rows = plan_.panel_rows;
      std::uint32_t nan_columns = b.pack(slab, {panel_, plan_.panel_rows, 0});
      for (; nan_columns != 0; nan_columns &= nan_columns - 1) {
        for (int row = 0; row < patch.rows; ++row) {
          totals_of(patch, panel, row)[std::countr_zero(nan_columns)] =
              std::numeric_limits<float>::quiet_NaN();
        }
      }
      return panel_;
    });
    return a.global_scale() * b.global_scale();
  }

  /// `panel_of(panel, slab)` gives the blocks of b that meet a slab of a.
  template <class PanelOf>
  void multiply(const StoredMatrix& a, std::int64_t blocks, const Patch& patch,
                PanelOf panel_of) const {
    const std::int64_t depth = slab_depth(patch.rows, blocks, plan_.b);
    const std::int64_t stride = padded_row_bytes(depth * kBlockColumns * size_of(plan_.operand));
    const void* rows[kMaxPatchRows];
    for (int row = 0; row < patch.rows; ++row) rows[row] = rows_ + row * stride;

    for (std::int64_t first = 0; first < blocks; first += depth) {
      const Region slab{patch.first_row, patch.rows, first, std::min(depth, blocks - first)};
      a.read(slab, plan_.kernels, plan_.operand, rows_, stride);
      for (std::int64_t panel = 0; panel < patch.panels; ++panel) {
        add_products(std::span(rows, patch.rows), panel_of(panel, slab), slab.blocks,
                     totals_of(patch, panel, 0));
      }
    }
  }

  void add_products(std::span<const void* const> rows, const std::byte* panel, std::int64_t blocks,
                    float* totals) const {
    ops::Packing packing = plan_.b;
    if (is_quantized(packing.encoding) && plan_.operand == DType::kFloat32 &&
        rows.size() >= kMinWidenedRows) {
      plan_.kernels.widen(packing, panel, blocks, widened_);
      packing = Encoding::kFloat32;
      panel = reinterpret_cast<const std::byte*>(widened_);
    }
    Sums sums;
    while (!rows.empty()) {
      const std::size_t count = rows.size() <= kMaxGroupRows ? rows.size() : kStepRows;
      plan_.kernels.multiply(packing, panel, blocks, plan_.operand, rows.first(count), sums);
      const std::size_t size = count * plan_.panel_rows;
      for (std::size_t i = 0; i < size; ++i) totals[i] += sums.values[i];
      rows = rows.subspan(count);
      totals += size;
    }
  }

  void store(const Product& product, const Patch& patch, float scale) const {
    const Tensor& out = product.group.out;
    const auto size = static_cast<std::int64_t>(size_of(out.dtype()));
    const std::int64_t step = out.strides()[-1] * size;
    const std::int64_t first_column = patch.first_panel * plan_.panel_rows;
    const std::int64_t columns =
        std::min(patch.panels * plan_.panel_rows, product.columns() - first_column);
    std::byte* const corner =
        out.data_as<std::byte>() + product.batch * out.strides()[0] * size + first_column * step;

    float scaled[kMaxPatchColumns];
    alignas(float) std::byte narrowed[sizeof(scaled)];
    for (int row = 0; row < patch.rows; ++row) {
      for (std::int64_t panel = 0; panel < patch.panels; ++panel) {
        const float* const totals = totals_of(patch, panel, row);
        std::transform(totals, totals + plan_.panel_rows, scaled + panel * plan_.panel_rows,
                       [scale](float total) { return total * scale; });
      }
      std::byte* const target = corner + (patch.first_row + row) * out.strides()[-2] * size;
      plan_.kernels.convert(step == size ? target : narrowed, out.dtype(), scaled, DType::kFloat32,
                            columns);
      if (step != size) copy_spaced(target, step, narrowed, size, size, columns);
    }
  }

  const Plan& plan_;
  std::byte* rows_;
  std::byte* panel_;
  float* widened_;
  float* totals_;  ///< [panels][rows][rows of a panel]
};

/// Wide patches read a least often, but each thread needs several to even out the load.
std::int64_t panels_per_patch(const ops::GroupedGemmCall& call, const Plan& plan) {
  constexpr std::int64_t kPatchesPerThread = 4;
  if (plan.threads == 1) return plan.panels;
  std::int64_t panels = 0;
  for_each_product(call, [&](const Product& product) {
    if (product.blocks == 0) return;
    panels += product.row_patches() * ceil_div(product.columns(), plan.panel_rows);
  });
  const std::int64_t even = ceil_div(panels, kPatchesPerThread * plan.threads);
  return panels == 0 ? plan.panels : std::min(even, plan.panels);
}

}  // namespace

std::unique_ptr<ops::PackedMatrices> pack(const ops::PackedSpec& spec,
                                          std::span<const ops::Matrix> matrices) {
  return std::make_unique<PackedPanels>(spec, matrices);
}

std::size_t grouped_gemm_workspace_size(const ops::GroupedGemmCall& call) {
  const Plan plan(call);
  Arena arena;
  for (int thread = 0; thread < plan.threads; ++thread) Worker(arena, plan);
  return arena.bytes_needed();
}

void grouped_gemm(const ops::GroupedGemmCall& call, Arena arena) {
  const Plan plan(call);
  const std::int64_t width = panels_per_patch(call, plan);
  std::atomic<std::int64_t> claimed = 0;
#pragma omp parallel num_threads(plan.threads) firstprivate(arena)
  {
    for (int earlier = 0; earlier < omp_get_thread_num(); ++earlier) Worker(arena, plan);
    const Worker worker(arena, plan);

    // Patches are numbered through the call. Every thread walks all the products, and stops at the
    // numbers that it claims.
    std::int64_t next = claimed++;
    std::int64_t passed = 0;
    for_each_product(call, [&](const Product& product) {
      const Runs rows{product.rows, product.row_patches()};
      const std::int64_t panel_count = ceil_div(product.columns(), plan.panel_rows);
      const Runs panels{panel_count, ceil_div(panel_count, width)};
      for (; next < passed + rows.count * panels.count; next = claimed++) {
        const std::int64_t down = (next - passed) % rows.count;
        const std::int64_t across = (next - passed) / rows.count;
        worker.run(product, {product.first_row + rows.begin(down),
                             static_cast<int>(rows.end(down) - rows.begin(down)),
                             panels.begin(across), panels.end(across) - panels.begin(across)});
      }
      passed += rows.count * panels.count;
    });
  }
}

}  // namespace expertile::cpu
