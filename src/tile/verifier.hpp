// The checks that let the back ends trust a program, even one that was loaded from text.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "expertile/error.hpp"
#include "tile/functions.hpp"
#include "tile/ir.hpp"
#include "tile/text.hpp"

namespace expertile::tile {

class Verifier {
 public:
  explicit Verifier(Program& program) : program_(program), states_(program.types.size()) {}

  void run() {
    const Ids& parameters = program_.body.arguments;
    check(parameters.size() <= kMaxParameters,
          text("a kernel takes at most {} parameters", kMaxParameters));
    visit(program_.body, 0);
  }

 private:
  enum class State : std::uint8_t { kUndefined, kVisible, kEnded };

  const Type& type(Id id) const { return program_.types[id]; }
  const Shape& shape(Id id) const { return type(id).shape; }

  void check(bool condition, std::string_view fault) const {
    if (condition) return;
    throw ValueError(text("{}: {}", line_.empty() ? program_.name : line_, fault));
  }

  void move(const Ids& ids, State from, State to, std::string_view fault) {
    for (const Id id : ids) {
      check(id >= 0 && id < std::ssize(states_) && states_[id] == from, fault);
      states_[id] = to;
    }
  }
  void define(const Ids& ids) {
    move(ids, State::kUndefined, State::kVisible, "a value is defined twice");
  }
  void use(const Ids& ids) {
    move(ids, State::kVisible, State::kVisible,
         "a value is used outside the branch, loop or combiner that made it");
  }
  void end(const Ids& ids) { move(ids, State::kVisible, State::kEnded, ""); }

  /// Leaves the block's arguments visible, which the body of a loop needs.
  void visit(Block& block, int depth) {
    check(depth <= kMaxNesting, "branches and loops are nested too deeply");
    define(block.arguments);
    for (Op& op : block.ops) {
      line_ = op.line;
      use(op.operands);
      const bool combines = op.code == Code::kReduce || op.code == Code::kScan;
      combiners_ += combines ? 1 : 0;
      for (Block& inner : op.blocks) visit(inner, depth + 1);
      for (const Block& inner : op.blocks) end(inner.arguments);
      combiners_ -= combines ? 1 : 0;
      line_ = op.line;
      define(op.results);
      check(is_well_formed(op), "an operation has the wrong operands, results or options");
      check(combiners_ == 0 || suits_combiner(op),
            "a combiner works on scalars, and can neither touch memory nor wait");
    }
    use(block.results);
    for (const Op& op : block.ops) end(op.results);
  }

  bool suits_combiner(const Op& op) const {
    const auto is_scalar = [&](Id id) { return shape(id).rank() == 0; };
    return op.code != Code::kLoad && op.code != Code::kStore && op.code != Code::kAtomic &&
           op.code != Code::kBarrier && std::ranges::all_of(op.operands, is_scalar) &&
           std::ranges::all_of(op.results, is_scalar);
  }

  static bool has(const Op& op, int operands, int results, int numbers, int blocks = 0) {
    return std::ssize(op.operands) == operands && std::ssize(op.results) == results &&
           std::ssize(op.numbers) == numbers && std::ssize(op.blocks) == blocks;
  }
  static bool is_named(const Op& op, std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, op.name) != names.end();
  }
  bool is(Id id, Scalar scalar, const Shape& extents) const {
    return type(id) == Type(scalar).with_shape(extents);
  }
  bool same_types(const Ids& a, const Ids& b) const {
    return std::ranges::equal(a, b, [&](Id x, Id y) { return type(x) == type(y); });
  }

  bool is_well_formed(Op& op) const {
    const Ids& in = op.operands;
    const Ids& out = op.results;
    const int count = static_cast<int>(in.size());
    switch (op.code) {
      case Code::kConstant:
        return has(op, 0, 1, 1) && shape(out[0]).rank() == 0 &&
               static_cast<Bits>(op.numbers[0]) <= all_ones(storage_of(type(out[0])));
      case Code::kRange:
        return has(op, 0, 1, 1) && is(out[0], kInt32, shape(out[0])) && op.numbers[0] >= 0 &&
               op.numbers[0] <= (1LL << 31) - shape(out[0]).product();
      case Code::kProgramId:
      case Code::kNumPrograms:
        return has(op, 0, 1, 1) && is(out[0], kInt32, {}) && op.numbers[0] >= 0 &&
               op.numbers[0] < 3;
      case Code::kMap:
        return has(op, count, 1, 0) && is_map(op);
      case Code::kBitcast:
        return has(op, 1, 1, 0) && shape(in[0]) == shape(out[0]) &&
               bits_of(storage_of(type(in[0]))) == bits_of(storage_of(type(out[0])));
      case Code::kView:
        return count == 1 && has(op, 1, 1, index_bits(shape(in[0])) + 1) && is_view(op);
      case Code::kHint:
        return count == 1 && has(op, 1, 1, std::max(1, shape(in[0]).rank())) &&
               same_types(in, out) && std::ranges::min(op.numbers) > 0 &&
               is_named(op, {"multiple_of", "max_contiguous", "max_constancy"});
      case Code::kLoad:
        return has(op, 3, 1, 0) && is_access(op) &&
               is_named(op, {"", ".ca", ".cg", ".cv", "volatile", "evict_first", "evict_last"});
      case Code::kStore:
        return has(op, 3, 0, 0) && is_access(op) &&
               is_named(op, {"", ".wb", ".cg", ".cs", ".wt", "evict_first", "evict_last"});
      case Code::kAtomic:
        return has(op, op.name == "cas" ? 4 : 3, 1, 3) && is_access(op) && is_atomic(op);
      case Code::kDot:
        return has(op, 3, 1, 0) && is_dot(op);
      case Code::kReduce:
      case Code::kScan:
        return count > 0 && has(op, count, count, 0, 1) && is_collective(op);
      case Code::kGather:
        return has(op, 2, 1, 0) && shape(in[0]).rank() == 3 && shape(in[1]).rank() == 3 &&
               is(in[1], kInt64, {shape(in[0])[0], shape(in[1])[1], shape(in[0])[2]}) &&
               type(out[0]) == type(in[0]).with_shape(shape(in[1]));
      case Code::kHistogram:
        return has(op, 2, 1, 0) && is(in[0], kInt64, shape(in[0])) &&
               is(in[1], kBool, shape(in[0])) && is(out[0], kInt32, shape(out[0]));
      case Code::kIf:
        return has(op, 1, static_cast<int>(out.size()), 0, 2) && is(in[0], kBool, {}) &&
               std::ranges::all_of(op.blocks, [&](const Block& side) {
                 return side.arguments.empty() && same_types(side.results, out);
               });
      case Code::kLoop:
        return has(op, count, count, 0, 2) && same_types(in, out) &&
               same_types(in, op.blocks[0].arguments) && op.blocks[0].results.size() == 1 &&
               is(op.blocks[0].results[0], kBool, {}) && op.blocks[1].arguments.empty() &&
               same_types(in, op.blocks[1].results);
      case Code::kPrint:
        return has(op, std::min(count, 1), 0, 1) && op.numbers[0] >= 0 && op.numbers[0] <= 16 &&
               (count == 0 || bits_of(storage_of(type(in[0]))) == 64);
      case Code::kAssert:
        return has(op, 1, 0, 0) && is(in[0], kBool, shape(in[0]));
      case Code::kBarrier:
        return has(op, 0, 0, 0);
    }
    return false;
  }

  bool is_map(Op& op) const {
    std::vector<Scalar> parameters;
    for (const Id id : op.operands) {
      if (shape(id) != shape(op.results[0])) return false;
      parameters.push_back(storage_of(type(id)));
    }
    op.function = find_function(op.name, parameters);
    return op.function != nullptr && op.function->result == storage_of(type(op.results[0]));
  }

  bool is_view(const Op& op) const {
    const Type& source = type(op.operands[0]);
    const Type& result = type(op.results[0]);
    Bits taken = 0;
    for (auto bit = op.numbers.begin() + 1; bit != op.numbers.end(); ++bit) {
      if (*bit == BitMap::kZero) continue;
      if (*bit < 0 || *bit >= index_bits(result.shape) || (taken >> *bit & 1) != 0) return false;
      taken |= Bits{1} << *bit;
    }
    return source.element() == result.element() && op.numbers[0] >= 0 &&
           op.numbers[0] < source.shape.product();
  }

  bool is_access(const Op& op) const {
    const Type& pointer = type(op.operands[0]);
    const auto is_pointee = [&](Id id) { return is(id, pointer.scalar, pointer.shape); };
    return (op.code == Code::kLoad ? pointer.is_pointer() : pointer.kind == Type::Kind::kPointer) &&
           pointer.scalar != kBool && is(op.operands[1], kBool, pointer.shape) &&
           std::all_of(op.operands.begin() + 2, op.operands.end(), is_pointee) &&
           std::ranges::all_of(op.results, is_pointee);
  }

  bool is_atomic(Op& op) const {
    const Scalar scalar = type(op.operands[0]).scalar;
    if (op.name == "cas") return is_integer(scalar) && bits_of(scalar) >= 16;
    if (op.name == "xchg") return is_integer(scalar) && bits_of(scalar) >= 32;
    op.function = find_function(op.name, {scalar, scalar});
    return op.function != nullptr &&
           (op.name == "add" ||
            (is_integer(scalar) && is_named(op, {"max", "min", "and", "or", "xor"})));
  }

  bool is_dot(const Op& op) const {
    const Type& a = type(op.operands[0]);
    const Shape& c = shape(op.results[0]);
    const Scalar in = a.scalar;
    const Scalar sum = in == kInt8 ? kInt32 : (in == kFloat64 ? kFloat64 : kFloat32);
    return (in == kInt8 || in >= kFloat16) && is_named(op, {"ieee", "tf32"}) &&
           a.shape.rank() == 3 && c.rank() == 3 &&
           is(op.operands[0], in, {c[0], c[1], a.shape[2]}) &&
           is(op.operands[1], in, {c[0], a.shape[2], c[2]}) && is(op.operands[2], sum, c) &&
           is(op.results[0], sum, c);
  }

  bool is_collective(const Op& op) const {
    const Block& combiner = op.blocks[0];
    const Shape& extents = shape(op.operands[0]);
    const std::size_t count = op.operands.size();
    if (extents.rank() != 3 || combiner.arguments.size() != 2 * count ||
        combiner.results.size() != count) {
      return false;
    }
    const Shape result{extents[0], op.code == Code::kScan ? extents[1] : 1, extents[2]};
    for (std::size_t i = 0; i < count; ++i) {
      const Type element = type(op.operands[i]).element();
      if (shape(op.operands[i]) != extents || type(op.results[i]) != element.with_shape(result) ||
          type(combiner.arguments[i]) != element || type(combiner.results[i]) != element ||
          type(combiner.arguments[count + i]) != element) {
        return false;
      }
    }
    return true;
  }

  Program& program_;
  std::vector<State> states_;
  std::string line_;
  int combiners_ = 0;
};

}  // namespace expertile::tile
