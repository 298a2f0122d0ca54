#include <algorithm>
#include <bit>
#include <cctype>
#include <limits>
#include <map>
#include <mutex>
#include <tuple>

#include "api/backend.hpp"
#include "expertile/tile/kernel.hpp"
#include "jit/kernel.hpp"
#include "tile/builder.hpp"
#include "tile/emitter.hpp"
#include "tile/functions.hpp"
#include "tile/interpreter.hpp"

namespace expertile::tile {
namespace {

constexpr std::array<std::int64_t, 3> kMaxGrid{std::numeric_limits<int>::max(), 65535, 65535};

/// In the order of DType.
constexpr std::array kTensorScalars{kFloat16, kBFloat16, kFloat32, kFloat64,
                                    kInt32,   kInt64,    kUInt8,   kFloat8E4M3};

/// Never destroyed, like the kernels that are loaded on it.
const jit::Gpu& gpu_of(Device device) {
  static std::mutex mutex;
  static auto& opened = *new std::map<int, jit::Gpu>;
  api::backend_of(device);  // It says why, if the GPU cannot be used.
  const std::scoped_lock lock(mutex);
  return opened.try_emplace(device.index, device.index).first->second;
}

std::string identifier(std::string name) {
  std::ranges::replace_if(
      name, [](unsigned char c) { return c > 127 || std::isalnum(c) == 0; }, '_');
  return "tile_" + name;
}

}  // namespace

struct Kernel::State {
  struct Loaded {
    jit::Kernel kernel;
    int shared_bytes;
  };

  explicit State(Program traced) : program(std::move(traced)) {
    for (const Id id : program.body.arguments) parameters.push_back(program.types[id]);
    for (const Type& type : parameters)
      check(type.shape.rank() == 0, "a parameter cannot be a tile");
    check(program.body.results.empty(), "a kernel has no results");
    facts = infer_facts(program, std::vector(parameters.size(), Pattern::kAny));
  }

  template <class Exception = ValueError, class... Pieces>
  void check(bool condition, std::string_view pattern, const Pieces&... pieces) const {
    if (!condition) throw Exception(text("{}: {}", program.name, text(pattern, pieces...)));
  }

  Bits word_of(const Argument& argument, std::size_t i) const {
    const Type& type = parameters[i];
    const bool is_array = argument.kind == Argument::Kind::kArray;
    const bool is_real = argument.kind == Argument::Kind::kReal;
    check<TypeError>(is_array == type.is_pointer() && (!is_real || is_float(type.scalar)),
                     "argument {} is {}, expected {}", i,
                     is_array ? "an array" : (is_real ? "a float" : "an integer"), type);
    if (is_array) {
      const auto address = std::bit_cast<Bits>(argument.array.data);
      check<TypeError>(argument.array.scalar == type.scalar,
                       "argument {} is an array of {}, expected {}", i, argument.array.scalar,
                       type.scalar);
      check((address & (bytes_of(type.scalar) - 1)) == 0,
            "argument {} is not aligned to its elements", i);
      return address;
    }
    if (is_real) return float_bits(argument.real, type.scalar);
    const bool negative = argument.kind == Argument::Kind::kSigned && argument.integer < 0;
    const Bits bits = argument.integer;
    if (is_float(type.scalar)) return float_bits(to_double(bits, negative), type.scalar);
    check(fits(bits, negative, type.scalar), "argument {} is out of range for {}", i, type);
    return bits & all_ones(type.scalar);
  }

  /// Never empty, as the kernel's parameters are not.
  std::vector<Bits> words_of(std::span<const Argument> arguments, int warps) const {
    check<TypeError>(arguments.size() == parameters.size(), "there are {} arguments, expected {}",
                     arguments.size(), parameters.size());
    check(is_power_of_two(warps) && warps <= 32, "warps is {}, expected a power of two up to 32",
          warps);
    std::vector<Bits> words(std::max<std::size_t>(1, arguments.size()));
    for (std::size_t i = 0; i < arguments.size(); ++i) words[i] = word_of(arguments[i], i);
    return words;
  }

  std::vector<Pattern> patterns_of(const std::vector<Bits>& words) const {
    std::vector<Pattern> patterns(parameters.size(), Pattern::kAny);
    for (std::size_t i = 0; i < patterns.size(); ++i) {
      const Scalar type = storage_of(parameters[i]);
      if (is_float(type) || type == kBool) continue;
      if (words[i] == 1) patterns[i] = Pattern::kOne;
      if (words[i] % 16 == 0) patterns[i] = Pattern::kMultipleOf16;
    }
    return patterns;
  }

  jit::KernelSource source_of(CudaKernel emitted) const {
    return {symbol, kCudaHeader, std::string(kCudaKernelType), std::move(emitted.definitions)};
  }

  Loaded load(const Launch& launch, std::vector<Pattern> patterns) {
    auto key = std::tuple(launch.device.index, launch.warps, std::move(patterns));
    const std::scoped_lock lock(mutex);
    if (const auto found = loaded.find(key); found != loaded.end()) return found->second;
    const jit::Gpu& gpu = gpu_of(launch.device);
    const CudaKernel emitted = emit_kernel(program, std::get<2>(key), launch.warps);
    check(emitted.shared_bytes <= gpu.facts().shared_bytes_per_block,
          "its tiles need {} bytes of shared memory, but the GPU has {}", emitted.shared_bytes,
          gpu.facts().shared_bytes_per_block);
    return loaded[key] = {jit::Kernel(gpu, source_of(emitted)),
                          static_cast<int>(emitted.shared_bytes)};
  }

  const Program program;
  const std::string symbol = identifier(program.name);
  std::vector<Type> parameters;
  std::vector<Facts> facts;
  std::mutex mutex;
  std::map<std::tuple<int, int, std::vector<Pattern>>, Loaded> loaded;
};

Argument::Argument(const Tensor& tensor)
    : Argument(Array{tensor.data(), kTensorScalars.at(static_cast<int>(tensor.dtype())),
                     tensor.device()}) {
  if (tensor.size() == 0) return;
  const int bytes = bytes_of(array.scalar);
  array.end = bytes;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const std::int64_t reach = (tensor.shape()[axis] - 1) * tensor.strides()[axis] * bytes;
    (reach < 0 ? array.begin : array.end) += reach;
  }
}

Kernel::Kernel(std::string_view name, const std::vector<Type>& parameters,
               const std::function<void(const Values&)>& body, const TraceOptions& options)
    : Kernel(std::make_shared<State>(trace(
          name, parameters, [&](const Values& arguments) { return body(arguments), Values(); },
          options.debug))) {}

Kernel Kernel::parse(std::string_view text) {
  return Kernel(std::make_shared<State>(from_text(text)));
}

std::string Kernel::str() const { return to_text(state_->program); }

const std::vector<Type>& Kernel::parameters() const { return state_->parameters; }

std::string Kernel::cuda_source(std::span<const Argument> arguments, int warps) const {
  const std::vector<Pattern> patterns = state_->patterns_of(state_->words_of(arguments, warps));
  return state_->source_of(emit_kernel(state_->program, patterns, warps)).text();
}

void Kernel::operator()(const Launch& launch, std::span<const Argument> arguments) const {
  const std::vector<Bits> words = state_->words_of(arguments, launch.warps);
  for (int axis = 0; axis < 3; ++axis) {
    state_->check(launch.grid[axis] >= 0 && launch.grid[axis] <= kMaxGrid[axis],
                  "axis {} of the grid is {}, expected 0 to {}", axis, launch.grid[axis],
                  kMaxGrid[axis]);
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Device device = arguments[i].array.device;
    if (arguments[i].kind != Argument::Kind::kArray || device == launch.device) continue;
    state_->check(false, "argument {} is on {}, expected {}", i, device.str(), launch.device.str());
  }
  const auto [x, y, z] = launch.grid;
  if (x * y * z == 0) return;

  if (launch.device.is_cpu()) {
    std::vector<Binding> bindings;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      bindings.push_back(
          {words[i], words[i] + arguments[i].array.begin, words[i] + arguments[i].array.end});
    }
    interpret(state_->program, state_->facts, bindings, launch.grid);
    return;
  }
  const auto [kernel, shared_bytes] = state_->load(launch, state_->patterns_of(words));
  kernel.launch_with({.blocks = x,
                      .threads = 32 * launch.warps,
                      .shared_bytes = shared_bytes,
                      .blocks_y = static_cast<unsigned>(y),
                      .blocks_z = static_cast<unsigned>(z)},
                     std::as_bytes(std::span(words)), launch.stream);
}

}  // namespace expertile::tile
