// The tokens or the activations of a call, rounded to fp8.
#pragma once

#include <cstdint>

#include "base/arena.hpp"
#include "device/layer/schedule.hpp"
#include "expertile/tensor.hpp"
#include "jit/kernel.hpp"

namespace expertile::cuda {

jit::KernelSource quantize_rows_source(DType dtype, std::int64_t width, std::int64_t stride);

class Fp8Rows {
 public:
  /// Room for `rows` rows of `width`, and for the scales of `output_rows` rows of a GEMM's output.
  Fp8Rows(Arena& arena, std::int64_t rows, std::int64_t width, std::int64_t output_rows);

  /// Fills the rows with tokens, and gives each token's scale to its rows in `schedule`.
  void fill_with_tokens(const jit::Kernel& kernel, const void* x, const device::Schedule& schedule,
                        const int* slot_rows, Stream stream) const;
  /// Fills them with rows that are the output's, one to one.
  void fill_with_rows(const jit::Kernel& kernel, const void* from, int rows, Stream stream) const;

  const void* bytes() const { return bytes_; }
  float* scales() const { return scales_; }

 private:
  int width_;
  std::uint8_t* bytes_;
  float* scales_;
};

}  // namespace expertile::cuda
