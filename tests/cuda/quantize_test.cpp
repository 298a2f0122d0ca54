#include "cuda/quantize.hpp"

#include "support/kernel_quality.hpp"

namespace expertile::test {
namespace {

TEST_F(CompileTest, QuantizeKernels) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    expect_clean(cuda::quantize_sources(dtype, Format::kNvfp4));
  }
  expect_clean(std::array{cuda::dequantize_source(), cuda::copy_scales_source()});
  for (const Format format : {Format::kNvfp4, Format::kMxfp4, Format::kInt4, Format::kFp8}) {
    expect_clean(cuda::quantize_sources(DType::kBFloat16, format), a100());
  }
}

}  // namespace
}  // namespace expertile::test
