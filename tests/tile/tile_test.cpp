// The C++ front, the text form and the emitter. tests/python covers each operation.
#include "expertile/tile.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <numeric>

#include "support/devices.hpp"
#include "support/kernel_quality.hpp"
#include "tile/builder.hpp"
#include "tile/emitter.hpp"
#include "tile/formula.hpp"

namespace expertile::tile {
namespace {

using testing::HasSubstr;

/// The sum of the positive elements of each row, or -1 if it has none.
Kernel row_sums() {
  return {
      "row sums", {const_pointer_to(kFloat32), pointer_to(kFloat32), kInt32}, [](const Values& in) {
        const Value row = in[0] + program_id(0) * in[2];
        const Values sums = for_range(
            0, in[2], 16, {full({16}, 0, kFloat32)},
            [&](const Value& start, const Values& carried) {
              const Value i = start + arange(0, 16);
              return Values{carried[0] + maximum(load(row + i, {.mask = i < in[2]}), 0.0)};
            });
        const Value total = sum(sums[0]);
        store(in[1] + program_id(0),
              if_else(total > 0, [&] { return Values{total}; }, [] { return Values{-1.0}; })[0]);
      }};
}

/// Of the rows -50 to -11, -10 to 29, and 30 to 69.
std::array<float, 3> sums_by(const Kernel& kernel, Device device) {
  std::array<float, 120> x{};
  std::iota(x.begin(), x.end(), -50.0F);
  const Tensor out = Tensor::empty(DType::kFloat32, {3}, device);
  kernel({.grid = {3, 1, 1}, .device = device},
         {Tensor(x.data(), DType::kFloat32, {3, 40}).to(device), out, 40});
  const Tensor sums = out.to(Device::cpu());
  return *sums.data_as<std::array<float, 3>>();
}

template <class Exception>
std::string message_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

class TileKernel : public test::DeviceTest {};
EXPERTILE_ON_EVERY_DEVICE(TileKernel);

TEST_P(TileKernel, RunsAsTracedAndAsLoadedFromText) {
  const Kernel traced = row_sums();
  const Kernel loaded = Kernel::parse(traced.str());
  EXPECT_EQ(loaded.str(), traced.str());
  for (const Kernel& kernel : {traced, loaded})
    EXPECT_EQ(sums_by(kernel, device()), (std::array<float, 3>{-1, 435, 1980}));
}

TEST(TileRules, AnErrorNamesTheCallersLineAndTheTypes) {
  const int line = __LINE__ + 1;
  const auto body = [](const Values& in) { in[0] & arange(0, 4); };
  const std::string expected =
      text("tile_test.cpp:{}: & takes integers, not fp16 and int32[4]", line);
  EXPECT_THAT(message_of<TypeError>([&] { Kernel("k", {kFloat16}, body); }), HasSubstr(expected));
}

TEST(TileRules, AValueStaysInItsBranchAndItsKernel) {
  Value escaped;
  const auto escapes = [&](const Values& in) {
    if_else(load(in[0]), [&] { return Values{escaped = load(in[0])}; }, [] { return Values{0}; });
    store(in[0], escaped);
  };
  EXPECT_THAT(message_of<ValueError>([&] { Kernel("k", {pointer_to(kInt32)}, escapes); }),
              HasSubstr("outside the branch"));
  EXPECT_THAT(message_of<ValueError>([&] { Kernel("k", {}, [&](const Values&) { escaped + 1; }); }),
              HasSubstr("another kernel"));
}

TEST(TileLaunch, ChecksItsArguments) {
  const Kernel kernel = row_sums();
  const Tensor x = Tensor::empty(DType::kFloat32, {1});
  const Tensor wrong = Tensor::empty(DType::kInt32, {1});
  EXPECT_THAT(message_of<TypeError>([&] { kernel({}, {x, x}); }),
              HasSubstr("2 arguments, expected 3"));
  EXPECT_THAT(message_of<TypeError>([&] { kernel({}, {x, wrong, 1}); }),
              HasSubstr("array of int32, expected fp32"));
  EXPECT_THAT(message_of<TypeError>([&] { kernel({}, {x, x, 0.5}); }),
              HasSubstr("a float, expected int32"));
  EXPECT_THAT(message_of<ValueError>([&] { kernel({}, {x, x, 1LL << 31}); }),
              HasSubstr("out of range for int32"));
  EXPECT_THAT(message_of<ValueError>([&] { kernel({.device = Device::cuda()}, {x, x, 1}); }),
              HasSubstr("is on cpu"));
  EXPECT_THAT(message_of<KernelError>([&] { kernel({}, {x, x, 2}); }),
              HasSubstr("reads element 1 of array argument 0"));
}

TEST(TileText, DamageIsRefusedOrLeavesAProgramThatCanBeEmitted) {
  const std::string whole = row_sums().str();
  int refused = 0;
  for (std::size_t at = 0; at + 1 < whole.size(); at += 5) {
    EXPECT_THROW(from_text(whole.substr(0, at)), Error);
    std::string damaged = whole;
    damaged[at] = "0179 -%"[at % 7];
    try {
      const Program program = from_text(damaged);
      emit_kernel(program, std::vector(program.body.arguments.size(), Pattern::kAny), 4);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 100);
}

class TileEmitter : public test::CompileTest {
 protected:
  static jit::KernelSource source_of(const std::function<void(const Value&)>& body) {
    const Program program = trace(
        "k", {pointer_to(kFloat16)}, [&](const Values& in) { return body(in[0]), Values(); },
        false);
    return {"k", kCudaHeader, std::string(kCudaKernelType),
            emit_kernel(program, {Pattern::kMultipleOf16}, 4).definitions};
  }
};

TEST_F(TileEmitter, KeepsProductsAndCollectivesInRegisters) {
  const std::array sources{source_of([](const Value& base) {
    const Value pointers = reshape(base + arange(0, 1024), {32, 32});
    const Value x = load(pointers, {.eviction_policy = "evict_last"});
    const Value product = softmax(dot(x, permute(x, {1, 0})), 1);
    store(pointers, gather(cumsum(product), cast(x, kInt32), 1), {.cache_modifier = ".cs"});
    atomic("add", base + arange(0, 32),
           histogram(max_with_indices(cast(x, kFloat8E4M3), 0)[1], 32));
  })};
  expect_clean(sources);
  expect_clean(sources, test::a100());
}

TEST_F(TileEmitter, NamesOnlyFunctionsThatCudaHas) {
  // NVRTC checks the members that nothing calls, but does not spend the time to compile them.
  jit::KernelSource source = source_of([](const Value& base) { store(base, 0); });
  for (const Overload& overload : libdevice_overloads()) {
    const auto call = [&](const Values& in) { return Values{libdevice(overload.name, in)}; };
    source.definitions += elementwise_formula(trace("f", overload.parameters, call, false))
                              .cuda_struct(text("F{}", source.definitions.size()));
  }
  expect_clean({&source, 1});
}

}  // namespace
}  // namespace expertile::tile
