#include "tile/emitter.hpp"

#include <algorithm>
#include <span>

#include "tile/reader.hpp"

namespace expertile::tile {
namespace {

/// A string literal in which no byte of a user's text can be taken for code.
std::string literal(std::string_view bytes) {
  std::string result = "\"";
  for (const unsigned char byte : bytes)
    result += text("\\{}{}{}", byte >> 6, byte >> 3 & 7, byte & 7);
  return result + '"';
}

std::string policy_name(const Op& access) {
  const std::string_view name = access.name.empty() ? "plain" : std::string_view(access.name);
  return text("{}_{}", access.code == Code::kLoad ? "load" : "store",
              name.substr(name[0] == '.' ? 1 : 0));
}

class Emitter : public Reader {
 public:
  using Reader::Reader;

  /// `parameters` are expressions.
  void run(const Strings& parameters) {
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const Id id = program_.body.arguments[i];
      held_[id] = out_.define(type(id), {}, facts_[id].constant ? "1" : parameters[i]);
    }
    for (const Op& op : program_.body.ops) emit(op);
  }

 private:
  void emit(const Op& op) {
    const auto axis = [&] { return std::string(1, 'x' + op.numbers[0]); };
    switch (op.code) {
      case Code::kConstant:
        return scalar(op, text("from_bits<{}>({}ULL)", cuda_name(type(op.results[0])),
                               std::to_string(static_cast<Bits>(op.numbers[0]))));
      case Code::kProgramId:
        return scalar(op, "blockIdx." + axis());
      case Code::kNumPrograms:
        return scalar(op, "gridDim." + axis());
      case Code::kRange:
      case Code::kView:
      case Code::kMap:
      case Code::kBitcast:
      case Code::kHint:
        return pure(op);
      case Code::kLoad:
        return load(op);
      case Code::kStore:
        return store(op);
      case Code::kAtomic:
        return atomic(op);
      case Code::kDot:
        return dot(op);
      case Code::kReduce:
      case Code::kScan:
        return collect(op);
      case Code::kGather:
        return gather(op);
      case Code::kHistogram:
        return histogram(op);
      case Code::kIf:
        return branch(op);
      case Code::kLoop:
        return loop(op);
      case Code::kPrint:
        return print(op);
      case Code::kAssert:
        return check(op);
      case Code::kBarrier:
        return out_.barrier();
    }
  }

  void scalar(const Op& op, std::string_view value) {
    held_[op.results[0]] = out_.define(type(op.results[0]), {}, value);
  }

  void pure(const Op& op) {
    const std::optional<Layout>& home = layouts_.home(op.results[0]);
    if (home && op.code != Code::kView) {
      held_[op.results[0]] = compute(op, *home);
    } else {
      defer(op);
    }
  }

  /// Puts a barrier between two accesses to one array if either writes, since other threads may
  /// have made the first.
  void order(const Op& access) {
    if (out_.accesses.conflict_with(access, origin_of(access))) out_.barrier();
    out_.accesses.add(access, origin_of(access));
  }

  int origin_of(const Op& access) const { return facts_[access.operands[0]].origin; }

  void load(const Op& op) {
    const Layout layout = layouts_.of(op.results[0]);
    const Strings in = read({op.operands[0], op.operands[1]}, layout);
    Held& result = held_[op.results[0]] = copy_of(op.operands[2], layout);
    // Copies must agree, even of memory that is changing.
    result.in_owners_only =
        (op.name == "volatile" || op.name == ".cv") && out_.copy_mask(layout) != 0;
    const int run = 1 << layouts_.vector_bits(op, layout);
    order(op);
    out_.each(
        layout,
        text("access_run<{}, {}>({}, {}, &{});", policy_name(op), run, in[0], in[1], result.at()),
        run);
  }

  void store(const Op& op) {
    const Layout layout = layouts_.of_access(op);
    const Strings in = read({op.operands[0], op.operands[1]}, layout);
    const Held values = copy_of(op.operands[2], layout);
    const int run = 1 << layouts_.vector_bits(op, layout);
    order(op);
    out_.each(layout,
              text("access_run<{}, {}>({}, {} && {}, &{});", policy_name(op), run, in[0], in[1],
                   out_.is_owner(layout), values.at()),
              run);
  }

  /// A barrier and a fence extend the order of the owners' atomics to the whole program.
  void atomic(const Op& op) {
    const Layout layout = layouts_.of(op.results[0]);
    Strings in = read(op.operands, layout);
    const std::string owner = out_.is_owner(layout);
    const std::string active = text("{} && {}", in[1], owner);
    const std::string fence =
        text("if ({}) fence_{}();", owner, op.numbers[2] != 0 ? "system" : "gpu");
    const Scalar result = type(op.results[0]);
    in.erase(in.begin() + 1);
    if (op.numbers[1] != 0) {
      out_.barrier();
      out_.line(fence);
    }
    order(op);
    held_[op.results[0]] = out_.define(
        result, layout, text("{} ? atomic_{}({}) : {}()", active, op.name, in, cuda_name(result)));
    held_[op.results[0]].in_owners_only = out_.copy_mask(layout) != 0;
    if (op.numbers[0] != 0) {
      out_.line(fence);
      out_.barrier();
    }
  }

  /// An operand in shared memory, with its rows along K or else across it.
  Staged staging_for(const Held& operand, const Shape& extents, bool transposed,
                     std::int64_t offset) const {
    const int columns = log2_of(extents[2]);
    const int rows = log2_of(extents[1]);
    Staged staged{operand.type, BitMap::identity(operand.layout.size()),
                  transposed ? rows : columns, offset};
    const auto first = staged.order.from.begin();
    if (transposed) std::rotate(first, first + columns, first + columns + rows);
    return staged;
  }

  void dot(const Op& op) {
    const Id a = op.operands[0];
    const Id b = op.operands[1];
    const Layout layout = layouts_.of(op.results[0]);
    const Held left = copy_of(a, layouts_.of(a));
    const Held right = copy_of(b, layouts_.of(b));
    const Held& sums = held_[op.results[0]] = copy_of(op.operands[2], layout);
    const std::optional<WarpGrid> grid = layouts_.warp_grid(op);
    // ldmatrix transposes 16-bit elements alone. Those stay the way round that the lanes hold them.
    const bool is_free = grid && bytes_of(left.type) == 2;
    const bool a_transposed = is_free && left.layout.find(0) >= log2_of(shape(a)[2]);
    const bool b_transposed =
        is_free ? right.layout.find(0) >= log2_of(shape(b)[2]) : grid.has_value();
    const Staged first = staging_for(left, shape(a), a_transposed, 0);
    const Staged second = staging_for(right, shape(b), b_transposed, first.end());
    out_.stage({{left, first}, {right, second}});
    const Shape& c = shape(op.results[0]);
    const std::string sizes = text("{}, {}, {}", c[1], c[2], shape(a)[2]);
    if (grid) {
      out_.line(text("Product<{}, {}, {}, {}, {}, {}>::multiply({}, {}, {});", c[0], sizes,
                     1 << grid->row_bits, 1 << grid->column_bits, !a_transposed, b_transposed,
                     first.at("0"), second.at("0"), sums.name));
      return;
    }
    out_.line("#pragma unroll 2");
    out_.line(text("for (int k = 0; k < {}; ++k) {", shape(a)[2]));
    out_.each(layout, text("multiply_add<{}>({}, {}, {}, k, {});", sizes, first.at("0"),
                           second.at("0"), index_of(layout), sums.at()));
    out_.line("}");
  }

  /// Reads what a block uses from outside now, while all threads are here to pass it around.
  void read_captures(const Block& block) {
    Ids used = block.results;
    for (const Op& op : block.ops) {
      used.insert(used.end(), op.operands.begin(), op.operands.end());
      for (const Block& inner : op.blocks) read_captures(inner);
    }
    for (const Id id : used) {
      if (definers_[id] != nullptr || held_[id].in_owners_only) read(id, {});
    }
  }

  /// A lambda that takes the scalars of both sides, and then references for its results.
  std::string combiner(const Block& block) {
    read_captures(block);
    Strings parameters;
    std::vector<Held> results;
    for (const Id id : block.arguments) {
      held_[id] = {out_.fresh_name("v"), type(id), {}};
      parameters.push_back(text("{} {}", cuda_name(type(id)), held_[id].name));
    }
    for (const Id id : block.results) {
      results.push_back({out_.fresh_name("v"), type(id), {}});
      parameters.push_back(text("{}& {}", cuda_name(type(id)), results.back().name));
    }
    std::string name = out_.fresh_name("combine");
    out_.line(text("const auto {} = [&]({}) {", name, parameters));
    in_combiner_ = true;
    emit(block, results);
    in_combiner_ = false;
    out_.line("};");
    return name;
  }

  /// Each step drops one bit of the axis from the totals. A scan first adds the lower half's total
  /// to the prefixes of the upper half, so it must take the bits in order.
  void collect(const Op& op) {
    const bool scans = op.code == Code::kScan;
    const Layout layout = layouts_.of_inputs(op);
    const std::string combine = combiner(op.blocks[0]);
    std::vector<Held> totals;
    std::vector<Held> prefixes;
    for (const Id id : op.operands) totals.push_back(copy_of(id, layout));
    for (std::size_t j = 0; scans && j < totals.size(); ++j)
      prefixes.push_back(out_.move(totals[j], layout));

    const int first = log2_of(shape(op.operands[0])[2]);
    std::vector<int> axis = BitMap::identity(first + log2_of(shape(op.operands[0])[1])).from;
    axis.erase(axis.begin(), axis.begin() + first);
    const auto cost = [&](int k) { return layout.from[k] >= kRegisterBit ? -1 : layout.from[k]; };
    if (!scans) std::ranges::sort(axis, {}, [&](int k) { return std::pair(cost(k), k); });
    for (auto k = axis.begin(); k != axis.end(); ++k) {
      if (const int position = totals[0].layout.from[*k];
          position >= kWarpBit && position < kRegisterBit) {
        // The lanes are done with, so one trip through shared memory serves all warps.
        Layout gathered = totals[0].layout;
        for (const int bit : std::span(k, scans ? k + 1 : axis.end())) {
          gathered.from[bit] = kRegisterBit + register_bits(gathered);
        }
        for (Held& total : totals) total = out_.move(total, gathered);
      }
      const Layout halved = compacted(totals[0].layout.fixing(*k, false));
      Strings sides;
      Strings update;
      for (const bool upper : {false, true}) {
        for (const Held& total : totals) {
          const Held half = out_.move(total, halved.fixing(*k, upper));
          sides.push_back(half.at());
          if (scans && !upper) update.push_back(Writer::element(half, layout));
        }
      }
      for (Held& total : totals) sides.push_back((total = out_.declare(total.type, halved)).at());
      out_.each(halved, text("{}({});", combine, sides));
      for (std::size_t j = 0; j < 2 * prefixes.size(); ++j)
        update.push_back(prefixes[j % prefixes.size()].at());
      if (scans)
        out_.each(layout, text("if ({} & {}) {}({});", index_of(layout), 1 << *k, combine, update));
    }
    for (std::size_t j = 0; j < totals.size(); ++j) {
      held_[op.results[j]] = {(scans ? prefixes : totals)[j].name, totals[j].type,
                              layouts_.of(op.results[j])};
    }
  }

  /// An index outside the axis wraps around, so that it stays in shared memory.
  void gather(const Op& op) {
    const Layout layout = layouts_.of(op.results[0]);
    const std::string index = read(op.operands[1], layout);
    const Held source = copy_of(op.operands[0], layouts_.of(op.operands[0]));
    const Staged staged = Writer::staging_for(source);
    const Shape& from = shape(op.operands[0]);
    out_.stage({{source, staged}});
    const std::string place = text("({} / {} * {} + int({} & {})) * {} + {} % {}", index_of(layout),
                                   shape(op.results[0])[1] * from[2], from[1], index, from[1] - 1,
                                   from[2], index_of(layout), from[2]);
    held_[op.results[0]] = out_.define(source.type, layout, '*' + staged.at(place));
  }

  void histogram(const Op& op) {
    const Layout layout = layouts_.of(op.operands[0]);
    const Strings in = read(op.operands, layout);
    const Held zeros = out_.define(kInt32, layouts_.of(op.results[0]), "0");
    const Staged counts = Writer::staging_for(zeros);
    out_.stage({{zeros, counts}});
    out_.each(layout,
              text("if ({} && {} && uint64_t({}) < {}) atomicAdd({}, 1);", in[1],
                   out_.is_owner(layout), in[0], shape(op.results[0]).product(), counts.at(in[0])));
    out_.barrier();
    held_[op.results[0]] = out_.unstage(counts, zeros.layout);
  }

  /// Leaves the block's results in `targets`, which it may read until then.
  void emit(const Block& block, const std::vector<Held>& targets) {
    const std::size_t outer_copies = copy_count();
    for (const Op& op : block.ops) emit(op);
    std::vector<Held> results;
    for (std::size_t i = 0; i < targets.size(); ++i)
      results.push_back(copy_of(block.results[i], targets[i].layout));
    for (std::size_t i = 0; i < targets.size(); ++i) out_.assign(targets[i], results[i].at());
    keep_copies(outer_copies);
  }

  /// For a place that control reaches from several others: anything in `op` may be under way.
  void assume_busy(const Op& op, const Accesses& before) {
    out_.shared_is_read = true;
    out_.accesses = before;
    add_accesses(op);
  }

  void add_accesses(const Op& op) {
    if (op.code == Code::kLoad || op.code == Code::kStore || op.code == Code::kAtomic)
      out_.accesses.add(op, origin_of(op));
    for (const Block& block : op.blocks) {
      for (const Op& inner : block.ops) add_accesses(inner);
    }
  }

  void branch(const Op& op) {
    const std::string condition = read(op.operands[0], {});
    std::vector<Held> results;
    for (const Id id : op.results)
      results.push_back(held_[id] = out_.declare(type(id), layouts_.of(id)));
    const Accesses before = out_.accesses;
    const bool shared_was_read = out_.shared_is_read;
    out_.line(text("if ({}) {", condition));
    emit(op.blocks[0], results);
    out_.line("} else {");
    out_.accesses = before;
    out_.shared_is_read = shared_was_read;
    emit(op.blocks[1], results);
    out_.line("}");
    assume_busy(op, before);
  }

  void loop(const Op& op) {
    std::vector<Held> carried;
    for (std::size_t i = 0; i < op.results.size(); ++i) {
      carried.push_back(copy_of(op.operands[i], layouts_.of(op.results[i])));
      held_[op.results[i]] = held_[op.blocks[0].arguments[i]] = carried.back();
    }
    const Held goes_on = out_.declare(kBool, {});
    const Accesses before = out_.accesses;
    assume_busy(op, before);
    out_.line("while (true) {");
    emit(op.blocks[0], {goes_on});
    out_.line(text("if (!{}) break;", goes_on.name));
    emit(op.blocks[1], carried);
    out_.line("}");
    assume_busy(op, before);
  }

  void print(const Op& op) {
    const Layout layout = op.operands.empty() ? Layout() : layouts_.of(op.operands[0]);
    std::string format = "pid (%d, %d, %d) %s";
    Strings arguments{"blockIdx.x, blockIdx.y, blockIdx.z", literal(op.name)};
    for (const Id id : op.operands) {
      for (int axis = 0; axis < shape(id).rank(); ++axis) {
        arguments.insert(arguments.end() - 1,
                         text("{} / {} % {}", index_of(layout), shape(id).dense_strides()[axis],
                              shape(id)[axis]));
      }
      format = text("pid (%d, %d, %d) idx ({}) %s{}", Strings(shape(id).rank(), "%d"),
                    print_format(op, program_.types[id]));
      arguments.push_back(read(id, layout));
    }
    out_.each(layout, text("if ({}) printf(\"{}\\n\", {});",
                           in_combiner_ ? "true" : out_.is_owner(layout), format, arguments));
  }

  void check(const Op& op) {
    const Layout layout = layouts_.of(op.operands[0]);
    out_.each(layout, text("if (!{}) fail_assertion({}, {});", read(op.operands[0], layout),
                           literal(op.name), literal(op.line)));
  }

  bool in_combiner_ = false;
};

}  // namespace

CudaKernel emit_kernel(const Program& program, const std::vector<Pattern>& parameters, int warps) {
  Strings words;
  for (const Id id : program.body.arguments) {
    words.push_back(text("from_bits<{}>(params.words[{}])",
                         cuda_name(storage_of(program.types[id])), words.size()));
  }
  Emitter emitter(program, parameters, kWarpBit + log2_of(warps));
  emitter.run(words);
  return {text(R"(namespace expertile::device {
struct {} {
  struct Params { uint64_t words[{}]; };
  static constexpr int kThreads = {};
  static constexpr int kBlocksPerSm = 0;
{}  static __device__ __forceinline__ void run(const Params& params) {
    [[maybe_unused]] const int thread = threadIdx.x;
{}  }
};
}
)",
               kCudaKernelType, std::max<std::size_t>(1, words.size()), 32 * warps,
               emitter.functions(), emitter.writer().code()),
          emitter.writer().shared_bytes()};
}

}  // namespace expertile::tile
