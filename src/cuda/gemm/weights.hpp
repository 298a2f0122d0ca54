// Weights in the GEMM's own layout, on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "cuda/gemm/tiles.hpp"
#include "device/layer/schedule.hpp"
#include "jit/kernel.hpp"
#include "ops/experts.hpp"

namespace expertile::cuda {

/// The matrix of each expert, as a GEMM sees it.
struct WeightShape {
  UnitFormat format;
  int rows;
  int k;
  int padded_blocks = 1;  ///< K is padded to a multiple of this many blocks.

  int units() const;
  int k_blocks() const;
  std::size_t bytes() const;
};

/// The format trait that decodes packed weights for tokens of type `dtype`.
std::string unit_type(UnitFormat format, DType dtype);

class PackedWeights {
 public:
  /// One of the matrices of each expert, and what errors call it.
  struct Part {
    std::string_view name;
    std::span<const ops::Matrix> matrices;
  };

  static jit::KernelSource source(const WeightShape& shape);

  /// The rows of two parts alternate. Waits for `stream`.
  PackedWeights(const jit::Gpu& gpu, const WeightShape& shape, std::span<const Part> parts,
                Stream stream);

  /// Throws a TypeError unless these weights are exact in float16, which `argument` is.
  void check_float16(std::string_view operation, std::string_view argument) const;

  device::WeightBank bank() const;
  /// The one matrix as `parts` experts, cut across its rows or along K, at whole bands or K blocks.
  device::WeightBank bank_cut_by_rows(int parts) const;
  device::WeightBank bank_cut_by_k(int parts) const;
  std::size_t bytes() const { return bytes_; }

 private:
  /// How far apart the scales of one matrix are.
  struct Span {
    int octaves = 0;
    std::string matrix;
  };

  WeightShape shape_;
  Span widest_;
  std::size_t bytes_;
  std::shared_ptr<void> data_;
  std::shared_ptr<void> global_scales_;
};

}  // namespace expertile::cuda
