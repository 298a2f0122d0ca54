// Records the operations that a thread calls. The files that implement
// expertile/tile/operations.hpp hold the typing rules, and leave here only what the IR knows.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "expertile/error.hpp"
#include "expertile/tile/operations.hpp"
#include "tile/ir.hpp"
#include "tile/text.hpp"

namespace expertile::tile {

using Types = std::vector<Type>;

/// What `body` returns become the program's results.
Program trace(std::string_view name, const Types& parameters,
              const std::function<Values(const Values&)>& body, bool debug);

class Builder {
 public:
  /// Throws unless this thread is tracing.
  static Builder& current();
  /// A literal's value, as a 64-bit integer or a double.
  static Bits literal_bits(const Value& literal) { return literal.bits_; }
  static bool is_negative(const Value& literal);

  explicit Builder(bool debug);
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  ~Builder();

  bool debug() const { return debug_; }
  const std::string& line() const { return line_; }
  /// Once a front has named a line, the lines of C++ callers no longer count.
  void set_line(std::string_view line, bool from_front);

  /// Constants live at the top of the program, where every block sees them.
  Value constant(Bits bits, const Type& element);
  Values emit(Op op, const Values& operands, const Types& results);
  Values define(const Types& types);
  /// Records `body` apart from the current block.
  Block record(const Values& arguments, const std::function<Values()>& body);
  Ids ids(const Values& values);
  Program finish(std::string_view name, Block body);

  /// Offers a better way to add something to the value that was defined last.
  void offer_sum(std::function<Value(const Value&)> sum);
  /// Empty unless that offer was made for `value`, and nothing was defined since.
  std::function<Value(const Value&)> offered_sum(const Value& value) const;

 private:
  Builder* const outer_;
  const std::uint64_t serial_;
  const bool debug_;
  bool has_front_ = false;
  std::string line_;
  Types types_;
  std::vector<Op> ops_;  ///< Of the block that is being recorded.
  std::vector<Op> constant_ops_;
  int op_count_ = 0;  ///< In all blocks. Some operations define no value.
  std::map<std::pair<std::string, Bits>, Value> constants_;
  std::function<Value(const Value&)> sum_;
};

[[noreturn]] void fail_rule(bool about_types, std::string_view pattern,
                            std::initializer_list<Piece> pieces);

/// Throws a ValueError with the source line.
template <class... Pieces>
void require(bool rule, std::string_view pattern, const Pieces&... pieces) {
  if (!rule) fail_rule(false, pattern, {Piece(pieces)...});
}

/// Throws a TypeError with the source line.
template <class... Pieces>
void require_types(bool rule, std::string_view pattern, const Pieces&... pieces) {
  if (!rule) fail_rule(true, pattern, {Piece(pieces)...});
}

void require_one_of(std::string_view what, std::string_view given,
                    std::initializer_list<std::string_view> choices);
void require_tile_shape(const Shape& shape);
/// Counts a negative axis from the end.
int checked_axis(int axis, int rank);

inline bool holds_integers(const Value& x) {
  return !x.type().is_pointer() && is_integer(x.scalar());
}
inline bool holds_floats(const Value& x) { return !x.type().is_pointer() && is_float(x.scalar()); }

Types types_of(const Values& values);
Value emit(Op op, const Values& operands, const Type& result);
/// Applies a row of the table of functions to values of one shape.
Value map(std::string_view function, const Values& arguments);
/// A literal as a constant of any type, or a cast of another value.
Value coerce(const Value& x, const Type& element);
/// Element i of the result is element `source(i)` of `x`.
Value view(const Value& x, const Shape& shape, const BitMap& source);
/// The same elements, repeated along new leading axes and along those of extent 1.
Value stretch(const Value& x, const Shape& shape);
/// Whether bit `bit` of each element's row-major index is set.
Value index_bit(const Shape& shape, int bit);
/// The lowest bit of the row-major index that belongs to `axis`.
int first_bit(const Shape& shape, int axis);
/// As [the axes before, the axis, the axes after].
Value around_axis(const Value& x, int axis);
/// Some operations compute bf16 in fp32, and give fp32.
Value without_bfloat16(const Value& x);
/// The mask, which must be bool, or else true.
Value mask_of(const std::optional<Value>& mask);
/// What both become before arithmetic on them, as for `/` if `divides`.
Values promote(const Value& a, const Value& b, bool divides = false);

}  // namespace expertile::tile
