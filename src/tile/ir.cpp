// Types and programs as text. A program is words between white space:
//
//     kernel "scale" { ( %0:*fp32 %1:fp32 )
//       %2:fp32 = map "mul" ( %1 %1 ) [ ] at "scale.py:3"
//       ...
//       yield ( ) }
#include "tile/ir.hpp"

#include <algorithm>
#include <charconv>
#include <iomanip>
#include <sstream>

#include "expertile/error.hpp"
#include "tile/text.hpp"
#include "tile/verifier.hpp"

namespace expertile::tile {
namespace {

constexpr auto kCodeNames = std::to_array<std::string_view>(
    {"constant", "range",     "program_id", "num_programs", "map",   "bitcast", "view",
     "hint",     "load",      "store",      "atomic",       "dot",   "reduce",  "scan",
     "gather",   "histogram", "if",         "loop",         "print", "assert",  "barrier"});

constexpr auto kKindPrefixes = std::to_array<std::string_view>({"", "*", "*k"});

std::int64_t parse_integer(std::string_view word) {
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc() || end != word.data() + word.size()) {
    throw ValueError(text("found \"{}\", expected an integer", word));
  }
  return value;
}

Shape parse_shape(std::string_view list) {
  Shape shape;
  std::istringstream items{std::string(list)};
  for (std::string item; std::getline(items, item, ',');) {
    const std::int64_t extent = parse_integer(item);
    if (!is_power_of_two(extent) || extent > kMaxElements / shape.product()) {
      throw ValueError(text("[{}] is not the shape of a tile", list));
    }
    shape = inserted(shape, shape.rank(), extent);
  }
  return shape;
}

class Printer {
 public:
  explicit Printer(const Program& program) : program_(program) {}

  std::string run() {
    out_ << "kernel " << std::quoted(program_.name);
    print(program_.body, "  ");
    out_ << '\n';
    return out_.str();
  }

 private:
  void definitions(const Ids& ids) {
    for (const Id id : ids) out_ << text("%{}:{} ", id, program_.types[id]);
  }

  void uses(const Ids& ids) {
    out_ << " ( ";
    for (const Id id : ids) out_ << text("%{} ", id);
    out_ << ')';
  }

  void print(const Block& block, const std::string& indent) {
    out_ << " { ( ";
    definitions(block.arguments);
    out_ << ")\n";
    for (const Op& op : block.ops) {
      out_ << indent;
      definitions(op.results);
      out_ << "= " << name_of(op.code) << ' ' << std::quoted(op.name);
      uses(op.operands);
      out_ << " [ ";
      for (const std::int64_t number : op.numbers) out_ << text("{} ", number);
      out_ << "] at " << std::quoted(op.line);
      for (const Block& inner : op.blocks) print(inner, indent + "  ");
      out_ << '\n';
    }
    out_ << indent << "yield";
    uses(block.results);
    out_ << " }";
  }

  const Program& program_;
  std::ostringstream out_;
};

class Parser {
 public:
  explicit Parser(std::string_view source) : in_(std::string(source)) { next(); }

  Program run() {
    expect("kernel");
    program_.name = next();
    expect("{");
    program_.body = block(0);
    if (in_) throw ValueError(text("found \"{}\" after the kernel's end", word_));
    return std::move(program_);
  }

 private:
  /// Returns the current word, and reads the one after it.
  std::string next() {
    if (!in_) throw ValueError("the kernel's text ends early");
    std::string current = std::move(word_);
    word_.clear();
    in_ >> std::quoted(word_);
    return current;
  }

  bool accept(std::string_view word) {
    if (word_ != word) return false;
    next();
    return true;
  }

  void expect(std::string_view word) {
    const std::string found = next();
    if (found != word) throw ValueError(text("found \"{}\", expected \"{}\"", found, word));
  }

  static Id id_of(std::string_view word) {
    const std::int64_t id = word.starts_with('%') ? parse_integer(word.substr(1)) : -1;
    if (id < 0 || id >= kMaxValues) throw ValueError(text("found \"{}\", expected a value", word));
    return static_cast<Id>(id);
  }

  Ids definitions(std::string_view until) {
    Ids ids;
    while (!accept(until)) {
      const std::string word = next();
      const std::size_t colon = word.find(':');
      const Id id = ids.emplace_back(id_of(word.substr(0, colon)));
      if (id >= std::ssize(program_.types)) program_.types.resize(id + 1);
      program_.types[id] = Type::parse(word.substr(colon + 1));
    }
    return ids;
  }

  Ids uses() {
    Ids ids;
    for (expect("("); !accept(")");) ids.push_back(id_of(next()));
    return ids;
  }

  Op op(int depth) {
    Ids results = definitions("=");
    const std::string code = next();
    const auto* const found = std::ranges::find(kCodeNames, code);
    if (found == kCodeNames.end()) throw ValueError(text("\"{}\" is not an operation", code));
    Op op{.code = static_cast<Code>(found - kCodeNames.begin()),
          .name = next(),
          .operands = uses(),
          .results = std::move(results)};
    for (expect("["); !accept("]");) op.numbers.push_back(parse_integer(next()));
    expect("at");
    op.line = next();
    while (accept("{")) op.blocks.push_back(block(depth + 1));
    return op;
  }

  Block block(int depth) {
    if (depth > kMaxNesting) throw ValueError("branches and loops are nested too deeply");
    Block block;
    expect("(");
    block.arguments = definitions(")");
    while (!accept("yield")) block.ops.push_back(op(depth));
    block.results = uses();
    expect("}");
    return block;
  }

  std::istringstream in_;
  std::string word_;
  Program program_;
};

}  // namespace

std::string Type::str() const {
  std::string result = text("{}{}", kKindPrefixes[static_cast<int>(kind)], scalar);
  for (int axis = 0; axis < shape.rank(); ++axis) {
    result += text(axis == 0 ? "[{}" : ",{}", shape[axis]);
  }
  return shape.rank() == 0 ? result : result + ']';
}

Type Type::parse(std::string_view text) {
  const int kind = text.starts_with("*k") ? 2 : (text.starts_with('*') ? 1 : 0);
  const std::size_t open = text.ends_with(']') ? text.find('[') : std::string_view::npos;
  const std::string_view name = text.substr(0, open).substr(kKindPrefixes[kind].size());
  const auto* const found = std::ranges::find(kScalars, name, &ScalarTraits::name);
  if (found == kScalars.end()) throw TypeError(tile::text("\"{}\" is not a type", text));
  Type type(static_cast<Scalar>(found - kScalars.begin()), static_cast<Kind>(kind));
  if (open != std::string_view::npos) {
    type.shape = parse_shape(text.substr(open + 1, text.size() - open - 2));
  }
  return type;
}

void verify(Program& program) { Verifier(program).run(); }

std::string_view name_of(Code code) { return kCodeNames[static_cast<int>(code)]; }

std::string print_format(const Op& print, const Type& operand) {
  if (print.numbers[0] != 0) return text("0x%0{}llx", print.numbers[0]);
  const Scalar scalar = storage_of(operand);
  return is_float(scalar) ? "%f" : (is_signed(scalar) ? "%lld" : "%llu");
}

std::string to_text(const Program& program) { return Printer(program).run(); }

Program from_text(std::string_view source) {
  Program program = Parser(source).run();
  verify(program);
  return program;
}

}  // namespace expertile::tile
