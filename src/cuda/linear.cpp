#include "cuda/linear.hpp"

#include <algorithm>
#include <array>

#include "base/check.hpp"
#include "cuda/type_name.hpp"
#include "cuda/upload.hpp"
#include "device/layer/linear_params.hpp"

namespace expertile::cuda {
namespace {

using device::NarrowRowsParams;
using device::NormalizeRowsParams;

WeightShape shape_of(const ops::LinearSpec& spec) {
  return {spec.packing, static_cast<int>(spec.rows), static_cast<int>(spec.columns)};
}

std::vector<DType> token_types(const ops::LinearSpec& spec) {
  const Encoding encoding = spec.packing.encoding;
  if (is_quantized(encoding)) return {DType::kBFloat16, DType::kFloat16};
  require<TypeError>(encoding != Encoding::kFloat32,
                     "MoE: {} is float32, expected float16, bfloat16 or quantised weights on a GPU",
                     spec.name);
  return {ops::dense_type(encoding)};
}

jit::KernelSource rows_source(std::string_view name, std::string_view kernel, DType dtype) {
  return {name, "device/layer/linear.cuh", fmt::format("{}<{}>", kernel, type_name(dtype))};
}

jit::KernelSource normalize_source(DType dtype) {
  return rows_source("normalize_rows", "NormalizeRows", dtype);
}

jit::KernelSource narrow_source(DType dtype) {
  return rows_source("narrow_rows", "NarrowRows", dtype);
}

}  // namespace

std::vector<jit::KernelSource> Linear::sources(const ops::LinearSpec& spec,
                                               const jit::GpuFacts& gpu) {
  const WeightShape shape = shape_of(spec);
  std::vector all{PackedWeights::source(shape)};
  for (const DType dtype : token_types(spec)) {
    for (const TilePair& tiles : candidate_tiles(shape, shape, gpu)) {
      all.push_back(GemmSpec{GemmRole::kLogits, shape, dtype, tiles.gate_up}.source());
    }
    all.push_back(narrow_source(dtype));
    if (!spec.norm.empty()) all.push_back(normalize_source(dtype));
  }
  return all;
}

Linear::Linear(const jit::Gpu& gpu, const ops::LinearSpec& spec, const ops::Matrix& matrix,
               Stream stream)
    : gpu_(gpu),
      spec_(spec),
      shape_(shape_of(spec)),
      tiles_(candidate_tiles(shape_, shape_, gpu.facts())),
      kernels_(load_kernels()),
      weights_(gpu, shape_, std::array<PackedWeights::Part, 1>{{{spec.name, {&matrix, 1}}}},
               stream),
      norm_(upload(gpu, spec.norm, stream)) {}

std::vector<Linear::Kernels> Linear::load_kernels() const {
  jit::preload(gpu_, sources(spec_, gpu_.facts()));
  std::vector<Kernels> all;
  for (const DType dtype : token_types(spec_)) {
    Kernels kernels{dtype, {}, {}, jit::Kernel(gpu_, narrow_source(dtype))};
    if (!spec_.norm.empty()) kernels.normalize = {gpu_, normalize_source(dtype)};
    for (const TilePair& tiles : tiles_) {
      kernels.gemms.emplace_back(gpu_, GemmSpec{GemmRole::kLogits, shape_, dtype, tiles.gate_up});
    }
    all.push_back(std::move(kernels));
  }
  return all;
}

void Linear::check_token_type(DType dtype) const {
  if (dtype == DType::kFloat16) weights_.check_float16("MoE", "x");
  require<TypeError>(std::ranges::find(kernels_, dtype, &Kernels::dtype) != kernels_.end(),
                     "MoE: x is {}, expected {} like {} on a GPU", dtype, kernels_[0].dtype,
                     spec_.name);
}

Linear::Buffers Linear::take_buffers(Arena& arena, std::int64_t tokens) const {
  return {arena.take<std::uint16_t>(tokens * std::ssize(spec_.norm)),
          arena.take<float>(tokens * device::Columns{.count = shape_.rows}.padded())};
}

void Linear::reserve(Arena& arena, std::int64_t tokens) const { take_buffers(arena, tokens); }

void Linear::run(const ops::LinearCall& call, Arena arena, Stream stream) const {
  const Kernels& kernels = *std::ranges::find(kernels_, call.dtype, &Kernels::dtype);
  const auto [normalized, sums] = take_buffers(arena, call.tokens);
  if (norm_) {
    kernels.normalize({.blocks = call.tokens, .threads = NormalizeRowsParams::kThreads},
                      NormalizeRowsParams{call.x, normalized, static_cast<float*>(norm_.get()),
                                          shape_.k, spec_.epsilon},
                      stream);
  }
  // It is planned as a shared expert with this matrix twice would be.
  const Plan plan = choose_plan(tiles_, {shape_, shape_, call.tokens, 1, 0, 1}, gpu_.facts());
  const device::Columns columns{.count = shape_.rows};
  kernels.gemms[plan.tiles]({.schedule = {.common = {static_cast<int>(call.tokens), 1}},
                             .columns = columns,
                             .banks = {{}, weights_.bank()},
                             .tokens = norm_ ? normalized : call.x,
                             .out = sums,
                             .weights_read_once = false},
                            stream);
  kernels.narrow({.blocks = call.tokens,
                  .threads = NarrowRowsParams::kThreads,
                  .blocks_y = ceil_div<unsigned>(shape_.rows, NarrowRowsParams::kThreads)},
                 NarrowRowsParams{sums, columns.padded(), call.y, shape_.rows, call.adds}, stream);
}

}  // namespace expertile::cuda
