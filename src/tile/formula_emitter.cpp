// From a formula to CUDA C++, over device/tile/scalar.cuh. A value that differs along a row is an
// array of the lane's items, and `i` is the item in the loop around a statement.
#include <algorithm>
#include <map>

#include "tile/formula.hpp"
#include "tile/functions.hpp"
#include "tile/text.hpp"

namespace expertile::tile {
namespace {

using Step = Formula::Step;
using Strings = std::vector<std::string>;

class FormulaEmitter {
 public:
  FormulaEmitter(const Formula& formula, bool on_rows)
      : formula_(formula), on_rows_(on_rows), varies_(formula.types.size()) {}

  std::string run() {
    const Formula::Block& body = formula_.body;
    Strings parameters;
    for (const Id id : body.arguments) {
      varies_[id] = on_rows_;
      parameters.push_back(
          text("[[maybe_unused]] const {}{} v{}", type(id), on_rows_ ? "*" : "", id));
    }
    emit(body.steps);
    const Id result = body.results[0];
    if (!on_rows_) {
      return text(
          "{}  static constexpr int kInputs = {};\n"
          "  static __device__ __forceinline__ {} of({}) {\n{}    return {};\n  }\n",
          functions_, parameters.size(), type(result), parameters, code_, at(result));
    }
    each(text("out[i] = {};", at(result)));
    return text(
        "{}  template <class Row>\n  static __device__ __forceinline__ void of({}, {}* out) {\n{}  "
        "}\n",
        functions_, parameters, type(result), code_);
  }

 private:
  std::string_view type(Id id) const { return traits(formula_.types[id]).cuda_name; }
  std::string at(Id id) const { return text(varies_[id] ? "v{}[i]" : "v{}", id); }

  Strings at(const Ids& ids) const {
    Strings elements;
    for (const Id id : ids) elements.push_back(at(id));
    return elements;
  }

  void line(std::string_view statement) { code_ += text("    {}\n", statement); }

  void each(std::string_view statement) {
    line("#pragma unroll");
    line(text("for (int i = 0; i < Row::kItems; ++i) {}", statement));
  }

  void define(Id id, std::string_view value) {
    if (varies_[id]) {
      line(text("[[maybe_unused]] {} v{}[Row::kItems];", type(id), id));
      each(text("{} = {};", at(id), value));
    } else {
      line(text("[[maybe_unused]] const {} v{} = {};", type(id), id, value));
    }
  }

  /// Sums are never fused with products, so every kernel that holds a formula rounds alike.
  std::string_view expression_of(const Function& function) const {
    if (function.result != kFloat32) return function.cuda;
    if (function.name == "add") return "__fadd_rn(a, b)";
    if (function.name == "sub") return "__fsub_rn(a, b)";
    if (function.name == "exp" && !on_rows_) return "quick_exp(a)";
    if (function.name == "div" && !on_rows_) return "a * quick_reciprocal(b)";
    return function.cuda;
  }

  std::string called(const Function& function) {
    const auto [entry, is_new] = names_.try_emplace(&function, text("f{}", names_.size()));
    if (is_new) functions_ += function.cuda_member(entry->second, expression_of(function));
    return entry->second;
  }

  void emit(const std::vector<Step>& steps) {
    for (const Step& step : steps) {
      if (step.kind == Step::Kind::kReduce) {
        reduce(step);
        continue;
      }
      const Id result = step.results[0];
      varies_[result] =
          step.kind == Step::Kind::kIndex ||
          std::ranges::any_of(step.operands, [&](Id id) { return bool{varies_[id]}; });
      define(result, value_of(step));
    }
  }

  std::string value_of(const Step& step) {
    const std::string_view result = type(step.results[0]);
    switch (step.kind) {
      case Step::Kind::kConstant:
        return text("from_bits<{}>({}ULL)", result, std::to_string(step.bits));
      case Step::Kind::kIndex:
        return text("{} + Row::index(i)", step.bits);
      case Step::Kind::kLength:
        return "Row::kLength";
      case Step::Kind::kBitcast:
        return text("bit_cast<{}>({})", result, at(step.operands));
      default:
        return text("{}({})", called(*step.function), at(step.operands));
    }
  }

  /// Whether swapping its two sides changes no bit.
  static bool is_symmetric(const Formula::Block& combiner) {
    if (combiner.steps.size() != 1 || combiner.arguments.size() != 2) return false;
    const Step& step = combiner.steps[0];
    constexpr std::array kSymmetric{"add", "mul", "min", "max"};
    return step.kind == Step::Kind::kCall && step.operands == combiner.arguments &&
           step.results == combiner.results &&
           std::ranges::count(kSymmetric, step.function->name) != 0;
  }

  /// The operands travel together, as the members of a struct.
  void reduce(const Step& step) {
    const Id tag = step.results[0];
    const std::size_t count = step.operands.size();
    std::string members;
    for (std::size_t j = 0; j < count; ++j) members += text(" {} m{};", type(step.results[j]), j);
    line(text("struct alignas({}) T{} {{} };", widest(step.results), tag, members));
    line(text("T{} items{}[Row::kItems];", tag, tag));
    each(text("items{}[i] = {{}};", tag, at(step.operands)));
    line(text("const auto combine{} = [&]([[maybe_unused]] T{} a, [[maybe_unused]] T{} b) {", tag,
              tag, tag));
    for (std::size_t j = 0; j < 2 * count; ++j) {
      define(step.combiner.arguments[j], text("{}.m{}", j < count ? "a" : "b", j % count));
    }
    emit(step.combiner.steps);
    line(text("return T{}{{}};", tag, at(step.combiner.results)));
    line("};");
    line(text("const T{} total{} = Row::template reduce<{}>(items{}, combine{});", tag, tag,
              is_symmetric(step.combiner) ? "true" : "false", tag, tag));
    for (std::size_t j = 0; j < count; ++j) define(step.results[j], text("total{}.m{}", tag, j));
  }

  /// Shuffles move whole words.
  int widest(const Ids& ids) const {
    int bytes = 4;
    for (const Id id : ids) bytes = std::max(bytes, bytes_of(formula_.types[id]));
    return bytes;
  }

  const Formula& formula_;
  bool on_rows_;
  std::vector<bool> varies_;
  std::map<const Function*, std::string> names_;
  std::string functions_;
  std::string code_;
};

}  // namespace

std::string emit_formula(const Formula& formula, bool on_rows) {
  return FormulaEmitter(formula, on_rows).run();
}

std::string Formula::cuda_struct(std::string_view name, std::string_view members) const {
  return text(
      "#include \"device/tile/scalar.cuh\"\nnamespace expertile::device {\nstruct {} "
      "{\n{}{}};\n}\n",
      name, members, cuda);
}

}  // namespace expertile::tile
