// MXFP4, INT4 and FP8, through every operation. NVFP4 has its tests with each operation's.
#include <gmock/gmock.h>

#include <cmath>

#include "expertile/error.hpp"
#include "reference/reference.hpp"
#include "support/cpu_targets.hpp"
#include "support/devices.hpp"
#include "support/layers.hpp"
#include "support/products.hpp"
#include "support/tensors.hpp"

namespace expertile::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Quantization kMxfp4{Format::kMxfp4};
constexpr Quantization kInt4{Format::kInt4};
constexpr Quantization kFp8{Format::kFp8};
constexpr Quantization kAll[] = {
    kMxfp4, kInt4, {Format::kInt4, DType::kFloat16, 96}, {Format::kInt4, DType::kFloat32}, kFp8};
/// Packed in groups of 64 and 128.
constexpr Quantization kWideGroups[] = {{Format::kInt4, DType::kBFloat16, 128},
                                        {Format::kInt4, DType::kFloat16, 192},
                                        {Format::kInt4, DType::kFloat32, 384}};

std::string label(const Quantization& how) {
  return std::string(name_of(how.format)) + " " + std::string(name_of(how.int4_scales)) + " " +
         std::to_string(how.int4_group);
}

/// A matrix with every code under each scale. Each row, or for FP8 each 128, has one of `scales`.
QuantizedTensor every_code_under(const Quantization& how, const std::vector<double>& scales) {
  const bool fp8 = how.format == Format::kFp8;
  const std::int64_t count = std::ssize(scales);
  const Shape shape{fp8 ? 128 * count - 120 : count, fp8 ? 32 : how.int4_group};
  const QuantizedShapes shapes = quantized_shapes(shape, how.format);
  std::vector<double> codes(shapes.codes.product());
  for (std::size_t i = 0; i < codes.size(); ++i) {
    const std::size_t first = 2 * i + i / 16;  // Each row starts one code further on.
    codes[i] = static_cast<double>(fp8 ? (i % 128 == 127 ? 0 : i % 256)
                                       : first % 16 + (first + 1) % 16 * 16);
  }
  const DType scale_type = how.format == Format::kInt4 ? how.int4_scales : shapes.scales_dtype;
  return {tensor_of(shapes.codes_dtype, shapes.codes, codes),
          tensor_of(scale_type, {count, 1}, scales), 1.0F, how.format};
}

/// One scale in each octave from 2^least to 2^most, with all the digits that its type has.
QuantizedTensor over_octaves(const Quantization& how, int least, int most) {
  std::vector<double> scales;
  for (int exponent = least; exponent <= most; ++exponent) {
    const double significand = (1.4 + 0.39 * std::sin(exponent)) * (exponent % 3 == 0 ? -1 : 1);
    scales.push_back(how.format == Format::kMxfp4 ? 127 + exponent
                                                  : std::ldexp(significand, exponent));
  }
  if (how.format != Format::kMxfp4) scales.push_back(0);
  return every_code_under(how, scales);
}

Product identity_times(const QuantizedTensor& weight, DType dtype, bool packed, Device device) {
  const std::int64_t k = weight.shape()[-1];
  std::vector<double> identity(k * k);
  for (std::int64_t i = 0; i < k; ++i) identity[i * k + i] = 1;
  return {tensor_of(dtype, {k, k}, identity).to(device),
          to(weight, device),
          {.a = dtype, .b = {}, .packed = packed, .out = DType::kFloat32}};
}

/// Each weight must come out as the float32 that is nearest to it.
void expect_decoded(const QuantizedTensor& weight, DType dtype, Device device, bool packed = true,
                    double relative_error = 0) {
  const Product product = identity_times(weight, dtype, packed, device);
  multiply({product});
  const reference::Values expected = reference::values(weight);
  const reference::Values found = reference::values(product.group.out);
  const reference::Values dequantized = reference::values(to(weight, device).dequantize());
  const std::int64_t n = weight.shape()[0];
  const std::int64_t k = weight.shape()[1];
  for (std::int64_t i = 0; i < n * k; ++i) {
    const double nearest = reference::rounded(expected[i], DType::kFloat32);
    ASSERT_EQ(dequantized[i], nearest) << i;
    ASSERT_NEAR(found[i % k * n + i / k], nearest, relative_error * std::abs(nearest))
        << name_of(dtype) << " tokens, row " << i / k << ", column " << i % k;
  }
}

void expect_right_experts(const ExpertWeights& weights, Device device, std::int64_t tokens,
                          std::initializer_list<DType> dtypes) {
  const Experts experts = build(weights, device);
  const Tensor ids = random_ids(tokens, 2, experts.count(), 2);
  const Tensor id_weights = normal(DType::kFloat32, {tokens, 2}, 3);
  for (const DType dtype : dtypes) {
    const Tensor x = normal(dtype, {tokens, experts.hidden_size()}, 4);
    EXPECT_LE(reference::max_row_error(run(experts, x, ids, id_weights),
                                       reference::experts(weights, x, ids, id_weights)),
              tolerance(dtype))
        << tokens << " tokens of " << name_of(dtype);
  }
}

TEST_P(CpuTarget, DecodesEachFormatUnderEveryOctaveOfScales) {
  for (const Quantization& how : kAll) {
    SCOPED_TRACE(label(how));
    const bool float16 = how.int4_scales == DType::kFloat16;
    const QuantizedTensor weight =
        float16 ? over_octaves(how, -24, 15)
                : over_octaves(how, -127, how.format == Format::kFp8 ? 118 : 124);
    expect_decoded(weight, DType::kFloat32, Device::cpu());
    expect_decoded(weight, DType::kBFloat16, Device::cpu(), /*packed=*/false);
  }
}

// FP8's last block of rows and of columns is short, and so is its last group on the CPU.
TEST_P(CpuTarget, ExpertsOfEachFormatMatchTheReference) {
  for (const Quantization& how : kAll) {
    SCOPED_TRACE(label(how));
    const ExpertWeights weights = random_experts(3, 288, 96, 1, how);
    for (const int tokens : {1, 7, 75}) {
      expect_right_experts(weights, Device::cpu(), tokens, {DType::kFloat32, DType::kBFloat16});
    }
  }
}

TEST_P(CpuTarget, Int4InWideGroupsMatchesTheReference) {
  for (const Quantization& how : kWideGroups) {
    SCOPED_TRACE(label(how));
    expect_decoded(over_octaves(how, -14, 15), DType::kFloat32, Device::cpu());
    expect_right_experts(random_experts(3, 384, 384, 1, how), Device::cpu(), 7,
                         {DType::kFloat32, DType::kBFloat16});
  }
}

TEST(CpuFormats, MultiplyEachOtherAsTheyAreStored) {
  for (const Quantization& left : kAll) {
    for (const Quantization& right : {kMxfp4, kInt4, kFp8}) {
      const Product product(random_quantized(left, {2, 131, 576}, 1),
                            random_quantized(right, {2, 141, 576}, 2),
                            {.a = {}, .b = {}, .out = DType::kFloat32});
      multiply({product});
      EXPECT_TRUE(is_right(product)) << label(left) << " by " << label(right);
    }
  }
}

TEST(FormatArguments, AreCheckedAgainstTheirFormat) {
  const Tensor codes = filled(DType::kUInt8, {4, 64}, 0);
  const auto expect_refused = [&](Format format, const Tensor& scales, const std::string& why,
                                  ScaleLayout layout = ScaleLayout::kRowMajor) {
    EXPECT_THAT([&] { QuantizedTensor(codes, scales, 1.0F, format, layout); },
                ThrowsMessage<std::exception>(HasSubstr(why)));
  };
  expect_refused(Format::kMxfp4, filled(DType::kUInt8, {4, 8}, 0), "expected [4, 4]");
  expect_refused(Format::kMxfp4, filled(DType::kFloat8E4M3, {4, 4}, 0), "expected uint8");
  expect_refused(Format::kInt4, filled(DType::kBFloat16, {4, 3}, 0), "[4, 4], or a divisor");
  expect_refused(Format::kInt4, filled(DType::kBFloat16, {4, 0}, 0), "[4, 4], or a divisor");
  expect_refused(Format::kInt4, filled(DType::kBFloat16, {}, 0), "\"row_major\" for int4",
                 ScaleLayout::kSwizzled);
  expect_refused(Format::kFp8, filled(DType::kFloat32, {4, 1}, 0), "expected [1, 1]");
  EXPECT_THAT([] { quantize(filled(DType::kFloat32, {4, 48}, 1), Format::kMxfp4); },
              ThrowsMessage<ValueError>(HasSubstr("a multiple of 32")));
}

using Formats = DeviceTest;
EXPERTILE_ON_EVERY_DEVICE(Formats);

TEST_P(Formats, PackedStacksMatchTheReference) {
  const std::vector<double> ends{3, 3, 40, 230};
  for (const Quantization& how : {kMxfp4, kInt4, kFp8}) {
    const Product stack(normal(DType::kBFloat16, {233, 1120}, 1).to(device()),
                        to(random_quantized(how, {4, 140, 1120}, 2), device()),
                        {.a = DType::kBFloat16, .b = {}, .packed = true, .out = DType::kFloat32});
    multiply(stack, tensor_of(DType::kInt32, {4}, ends).to(device()));
    EXPECT_TRUE(is_right(stack, ends)) << label(how);
  }
}

TEST_P(Formats, Int4KeepsItsStoredSize) {
  for (const int group : {32, 64, 128, 256}) {
    const Quantization how{Format::kInt4, DType::kBFloat16, group};
    const std::size_t matrix = 256 * (256 / 2 + 256 / std::min(group, 128) * 2);
    EXPECT_EQ(pack(to(random_quantized(how, {256, 256}, 1), device())).bytes(), matrix) << group;
    if (group != 128) continue;
    EXPECT_EQ(build(random_experts(2, 256, 256, 1, how), device()).weight_bytes(), 6 * matrix);
  }
}

// On the CPU the last group's K is cut into slabs, and not at a multiple of 128 by chance.
TEST_P(Formats, PackedInt4InWideGroupsMatchesTheReference) {
  for (const Quantization& how : kWideGroups) {
    std::vector<Product> products;
    for (const auto& [m, k] : {std::pair{2, 0}, {3, 384}, {200, 1152}}) {
      products.emplace_back(
          normal(DType::kBFloat16, {m, k}, 1).to(device()),
          to(random_quantized(how, {140, k}, 2, 1), device()),
          GemmTypes{.a = DType::kBFloat16, .b = {}, .packed = true, .out = DType::kFloat32});
    }
    multiply(products);
    for (const Product& product : products) EXPECT_TRUE(is_right(product)) << label(how);
  }
}

TEST_P(Formats, OneCallTakesOneGroupOfPackedInt4) {
  const auto product = [&](const Quantization& how) {
    return Product(normal(DType::kBFloat16, {1, 128}, 1).to(device()),
                   to(random_quantized(how, {8, 128}, 2), device()),
                   {.a = DType::kBFloat16, .b = {}, .packed = true});
  };
  const auto mixed = [&] { multiply({product(kWideGroups[0]), product(kInt4)}); };
  EXPECT_THAT(mixed, ThrowsMessage<TypeError>(HasSubstr(
                         "group 1: b is packed with a scale for every 32 weights, expected one for "
                         "every 128")));
}

TEST_P(Formats, Int4GroupsMayDifferWithinALayer) {
  const auto matrix = [](int group) {
    return random_quantized({Format::kInt4, DType::kBFloat16, group}, {128, 128}, group, 0.1);
  };
  ExpertWeights weights = random_experts(2, 128, 128, 1, kWideGroups[0]);
  weights.up = std::vector<Weight>{matrix(128), matrix(64)};
  expect_right_experts(weights, device(), 9, {DType::kBFloat16});
}

// Trained models have such groups, where a channel has died.
TEST_P(Formats, AScaleMayLieThirtyDecadesUnderItsNeighbours) {
  for (const Quantization& how : {kMxfp4, kInt4, kFp8}) {
    const QuantizedTensor weight = random_quantized(how, {8, 384}, 1);
    const Tensor& usual = weight.scales();
    std::vector<double> scales = reference::values(usual);
    for (std::size_t i = 1; i < scales.size(); i += 3) {
      scales[i] = how.format == Format::kMxfp4 ? scales[i] - 110 : scales[i] * 1e-33;
    }
    const QuantizedTensor dying(weight.codes(), tensor_of(usual.dtype(), usual.shape(), scales),
                                1.0F, how.format);
    const Product product(normal(DType::kBFloat16, {5, 384}, 2, 1e6).to(device()),
                          to(dying, device()),
                          {.a = DType::kBFloat16, .b = {}, .packed = true, .out = DType::kFloat32});
    multiply({product});
    EXPECT_TRUE(is_right(product)) << label(how);
  }
}

TEST_P(Formats, SwizzledMxfp4ScalesMeanTheSame) {
  const QuantizedTensor plain = to(random_quantized(kMxfp4, {2, 130, 160}, 1), device());
  const QuantizedTensor tiled = plain.with_scale_layout(ScaleLayout::kSwizzled);
  EXPECT_EQ(reference::values(tiled), reference::values(plain));
  EXPECT_TRUE(same_bits(tiled.dequantize(), plain.dequantize()));
  const Product product(normal(DType::kBFloat16, {2, 3, 160}, 2).to(device()), tiled,
                        {.a = DType::kBFloat16, .b = {}, .packed = true, .out = DType::kFloat32});
  multiply({product});
  EXPECT_TRUE(is_right(product));
}

TEST_P(Formats, PackingRefusesWhatIsNotFinite) {
  const auto expect_refused = [&](const QuantizedTensor& weight) {
    EXPECT_THAT([&] { pack(to(weight, device())); },
                ThrowsMessage<ValueError>(HasSubstr("block scale that is NaN")));
  };
  expect_refused(every_code_under(kMxfp4, {127, 255}));
  expect_refused(every_code_under(kInt4, {1, INFINITY}));
  expect_refused(every_code_under(kFp8, {1, NAN}));
  const QuantizedTensor nan_code = every_code_under(kFp8, {1});
  nan_code.codes().data_as<std::uint8_t>()[45] = 0xFF;
  expect_refused(nan_code);
}

TEST_P(Formats, QuantisingKeepsANanToItsBlock) {
  std::vector<double> values(256, 1);
  values[200] = NAN;
  const Tensor weight = tensor_of(DType::kBFloat16, {1, 256}, values).to(device());
  for (const Format format : {Format::kMxfp4, Format::kInt4, Format::kFp8}) {
    const reference::Values back = reference::values(quantize(weight, format).dequantize());
    EXPECT_NEAR(back[127], 1, 0.07) << name_of(format);
    EXPECT_TRUE(std::isnan(back[201])) << name_of(format);
  }
}

using GpuFormats = GpuTest;

// Scales that meet the sums are converted there a few times, each within two units of float32.
TEST_F(GpuFormats, DecodeEveryCodeOverTheirWholeSpan) {
  const Device gpu = Device::cuda();
  constexpr double kInSums = 0x1p-21;
  for (const int top : {4, 124}) {
    expect_decoded(over_octaves(kMxfp4, top - 124, top), DType::kBFloat16, gpu);
    expect_decoded(over_octaves(kInt4, top - 124, top), DType::kBFloat16, gpu, true, kInSums);
  }
  expect_decoded(over_octaves(kMxfp4, -127, -10), DType::kBFloat16, gpu);
  expect_decoded(over_octaves(kFp8, -110, 10), DType::kBFloat16, gpu, true, kInSums);
  expect_decoded(over_octaves(kMxfp4, -30, -8), DType::kFloat16, gpu);
  expect_decoded(over_octaves(kFp8, -30, -8), DType::kFloat16, gpu, true, kInSums);
  expect_decoded(over_octaves(kInt4, -90, 0), DType::kFloat16, gpu, true, kInSums);
  expect_decoded(over_octaves(kAll[2], -24, 15), DType::kFloat16, gpu, true, kInSums);
  expect_decoded(over_octaves(kAll[3], -90, 0), DType::kBFloat16, gpu, true, kInSums);
  expect_decoded(over_octaves(kWideGroups[0], -120, 4), DType::kBFloat16, gpu, true, kInSums);
}

TEST_F(GpuFormats, RefuseASpanThatWouldBeRounded) {
  const Device gpu = Device::cuda();
  EXPECT_THAT([&] { pack(to(over_octaves(kMxfp4, -100, 32), gpu)); },
              ThrowsMessage<ValueError>(HasSubstr("differ by a factor of 2^132")));
  const Product product = identity_times(over_octaves(kMxfp4, -23, 0), DType::kFloat16, true, gpu);
  EXPECT_THAT([&] { multiply({product}); },
              ThrowsMessage<TypeError>(HasSubstr("a is float16, expected bfloat16")));
}

TEST_F(GpuFormats, AskToBePacked) {
  for (const Quantization& how : {kMxfp4, kInt4, kFp8}) {
    const Product product = identity_times(random_quantized(how, {8, 32}, 1), DType::kBFloat16,
                                           /*packed=*/false, Device::cuda());
    EXPECT_THAT([&] { multiply({product}); },
                ThrowsMessage<TypeError>(HasSubstr("as it is stored, expected `pack(b)`")));
  }
}

TEST_F(GpuFormats, TheScaleOfABlockOfZerosDoesNotCount) {
  const QuantizedTensor weight = every_code_under(kMxfp4, {120, 0, 254});
  std::fill_n(weight.codes()[1].data_as<std::uint8_t>(), 32, 0x80);
  expect_decoded(weight, DType::kFloat16, Device::cuda());
}

// The second has other groups than the routed experts, and so launches of its own.
TEST_F(GpuFormats, ASharedExpertOfInt4IsCutBetweenGroups) {
  for (const Quantization& shared : {kWideGroups[0], kInt4}) {
    const LayerWeights weights{.router_weight = normal(DType::kBFloat16, {4, 256}, 1),
                               .router_bias = {},
                               .routing = {.top_k = 2},
                               .experts = random_experts(4, 256, 128, 2, kWideGroups[0]),
                               .shared = random_experts(1, 256, 384, 3, shared)};
    const Tensor x = normal(DType::kBFloat16, {40, 256}, 4);
    const auto [y, aux] = run(MoE(weights, {.device = Device::cuda()}), x);
    EXPECT_LE(reference::max_row_error(y, reference::layer(weights, x, aux.ids)),
              tolerance(DType::kBFloat16))
        << label(shared);
  }
}

TEST_F(GpuFormats, MayDifferBetweenProjections) {
  ExpertWeights weights = random_experts(5, 288, 96, 1, kMxfp4);
  weights.down = random_experts(5, 288, 96, 2, kFp8).down;
  for (const int tokens : {1, 75}) {
    expect_right_experts(weights, Device::cuda(), tokens, {DType::kBFloat16, DType::kFloat16});
  }
}

}  // namespace
}  // namespace expertile::test
