// The grouped GEMM's side of the back-end contract.
#pragma once

#include <cstddef>
#include <span>

#include "expertile/grouped_gemm.hpp"
#include "ops/experts.hpp"

namespace expertile::ops {

struct PackedSpec {
  Shape shape;  ///< [N, K] or [G, N, K]. It may have no elements.
  Packing packing = Encoding::kNvfp4;
  Device device;
};

/// What `pack` returns, in a back end's own layout.
class PackedMatrices {
 public:
  explicit PackedMatrices(const PackedSpec& spec) : spec_(spec) {}
  virtual ~PackedMatrices() = default;

  const PackedSpec& spec() const { return spec_; }
  virtual std::size_t bytes() const = 0;

 private:
  PackedSpec spec_;
};

/// Groups whose shapes fit and whose elements are aligned, with any strides. Some group has an
/// output, but any M, N, K or batch axis may be zero. M, and the batch axes together, are below
/// 2^31; N and K are at most `kMaxGemmWidth`. On a GPU, dense operands have one type, of 16 bits.
struct GroupedGemmCall {
  std::span<const GemmGroup> groups{};
  /// Null, or int32 [G] with any stride and any values, and then there is one group, a stack. Group
  /// g takes the rows below offsets[g] that no earlier group has taken.
  const Tensor* offsets = nullptr;
  // These hold for every group.
  Encoding a = Encoding::kNvfp4;
  Packing b = Encoding::kNvfp4;  ///< As stored, it is read in the least groups.
  bool b_packed = false;
  DType out = DType::kFloat16;
};

inline constexpr std::int64_t kMaxGemmWidth = std::int64_t{1} << 22;

/// Throws unless `weight` can be packed.
PackedSpec describe_packed(const Weight& weight);

/// Throws unless one or more groups, and their offsets, are as GroupedGemmCall promises. Whether
/// any has an output is left to the caller.
GroupedGemmCall describe_grouped_gemm(std::span<const GemmGroup> groups, const Tensor* offsets);

}  // namespace expertile::ops
