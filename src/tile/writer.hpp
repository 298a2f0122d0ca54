// Writes the statements of a CUDA kernel, and moves tiles between the threads of its block. In the
// text, `thread` is the thread's index, and `r` that of the register in the loop around a
// statement.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "expertile/error.hpp"
#include "numeric/basics.hpp"
#include "tile/accesses.hpp"
#include "tile/layouts.hpp"
#include "tile/text.hpp"

namespace expertile::tile {

/// A variable of each thread: an array, unless its layout has no register bits.
struct Held {
  std::string name;
  Scalar type = kInt32;
  Layout layout;
  bool in_owners_only = false;  ///< The threads that should hold copies do not.

  int registers() const { return 1 << register_bits(layout); }
  std::string at(std::string_view index = "r") const {
    return registers() == 1 ? name : text("{}[{}]", name, index);
  }
};

/// A tile in shared memory. A gap of one vector after each row spreads a column over the banks.
struct Staged {
  Scalar type;
  BitMap order;  ///< From an element's index to its place, before the gaps.
  int row_bits;
  std::int64_t offset = 0;

  std::int64_t end() const {
    const std::int64_t rows = std::int64_t{1} << std::max(0, order.size() - row_bits);
    return offset + round_up(rows * ((bytes_of(type) << row_bits) + kVectorBytes), kVectorBytes);
  }
  std::string at(std::string_view place) const {
    return text("shared_at<{}, {}>({}, {})", traits(type).cuda_name, row_bits, offset, place);
  }
};

/// The bits of `map`'s result that come from the thread, or else those from the register or from
/// nowhere.
inline std::string part_of(const BitMap& map, bool from_thread) {
  std::string terms;
  std::uint32_t flip = 0;
  for (int k = 0, length = 1; k < map.size(); k += length, length = 1) {
    const int source = map.from[k];
    if ((source != BitMap::kZero && source < kRegisterBit) != from_thread) continue;
    while (source != BitMap::kZero && k + length < map.size() &&
           map.from[k + length] == source + length && source + length != kRegisterBit) {
      ++length;
    }
    const int mask = (1 << length) - 1;
    flip |= map.flip & mask << k;
    if (source == BitMap::kZero) continue;
    terms +=
        text("{}({} >> {} & {}) << {}", terms.empty() ? "" : " | ", from_thread ? "thread" : "r",
             from_thread ? source : source - kRegisterBit, mask, k);
  }
  if (terms.empty()) return text("{}", flip);
  return flip == 0 ? text("({})", terms) : text("(({}) ^ {})", terms, flip);
}

inline std::string index_of(const BitMap& map) {
  return text("({} + {})", part_of(map, true), part_of(map, false));
}

class Writer {
 public:
  static constexpr int kMaxRegisters = 1024;

  explicit Writer(int thread_bits) : thread_bits_(thread_bits) {}

  const std::string& code() const { return code_; }
  std::int64_t shared_bytes() const { return shared_bytes_; }

  void line(std::string_view statement) {
    if (statement.starts_with('}')) --depth_;
    code_.append(2 * depth_, ' ').append(statement).append("\n");
    if (statement.ends_with('{')) ++depth_;
  }

  /// Repeats a statement for every `step`-th register of a layout.
  void each(const Layout& layout, std::string_view statement, int step = 1) {
    const int count = 1 << register_bits(layout);
    if (count == 1) {
      line(statement);
    } else {
      line("#pragma unroll");
      line(text("for (int r = 0; r < {}; r += {}) {}", count, step, statement));
    }
  }

  std::string fresh_name(std::string_view stem) { return text("{}{}", stem, names_++); }

  Held declare(Scalar type, const Layout& layout) {
    Held held{fresh_name("v"), type, layout};
    if (held.registers() > kMaxRegisters) {
      throw ValueError(
          text("a tile would take {} registers of each thread, more than {}: use more warps or a "
               "smaller tile",
               held.registers(), kMaxRegisters));
    }
    line(text("{} {};", traits(type).cuda_name, held.at(text("{}", held.registers()))));
    return held;
  }

  void assign(const Held& to, std::string_view value) {
    each(to.layout, text("{} = {};", to.at(), value));
  }

  Held define(Scalar type, const Layout& layout, std::string_view value) {
    Held held = declare(type, layout);
    assign(held, value);
    return held;
  }

  /// The bits of the thread's index that only tell copies apart.
  int copy_mask(const Layout& layout) const {
    int mask = 0;
    for (int bit = 0; bit < thread_bits_; ++bit)
      mask |= layout.find(bit) == BitMap::kZero ? 1 << bit : 0;
    return mask;
  }

  /// True in one of the threads that hold each element.
  std::string is_owner(const Layout& layout) const {
    return copy_mask(layout) == 0 ? "true" : text("(thread & {}) == 0", copy_mask(layout));
  }

  /// Whether each thread has the elements that `wanted` gives it.
  static bool is_at_hand(const Held& held, const Layout& wanted) {
    return !held.in_owners_only && stays(held, positions(held, wanted), 0);
  }

  /// The one of those that `wanted` puts in register `r`.
  static std::string element(const Held& held, const Layout& wanted) {
    return held.at(register_of(positions(held, wanted)));
  }

  /// Brings the elements into a compacted layout, by the cheapest way.
  Held move(const Held& held, const Layout& layout) {
    if (is_at_hand(held, layout)) return define(held.type, layout, element(held, layout));
    const BitMap source = positions(held, layout);
    if (!held.in_owners_only && stays(held, source, kWarpBit)) {
      const BitMap lane = BitMap::identity(kWarpBit).after(source);
      return define(held.type, layout,
                    text("from_lane({}, {})", element(held, layout), index_of(lane)));
    }
    const Staged staged = staging_for(held);
    stage({{held, staged}});
    return unstage(staged, layout);
  }

  /// In row-major order, without the bits that the layout has dropped.
  static Staged staging_for(const Held& held) {
    constexpr int kBankRowBytes = 128;
    Staged staged{held.type, {}, log2_of(kBankRowBytes / bytes_of(held.type))};
    for (int k = 0; k < held.layout.size(); ++k) {
      if (held.layout.from[k] != BitMap::kZero) staged.order.from.push_back(k);
    }
    return staged;
  }

  /// Overwrites shared memory, and makes the tiles visible to the block.
  void stage(const std::vector<std::pair<Held, Staged>>& tiles) {
    if (shared_is_read) barrier();
    for (const auto& [held, staged] : tiles) {
      shared_bytes_ = std::max(shared_bytes_, staged.end());
      copy(held, staged, text("if ({}) write_run", is_owner(held.layout)));
    }
    barrier();
    shared_is_read = true;
  }

  Held unstage(const Staged& staged, const Layout& layout) {
    Held held = declare(staged.type, layout);
    copy(held, staged, "read_run");
    shared_is_read = true;
    return held;
  }

  void barrier() {
    line("__syncthreads();");
    shared_is_read = false;
    accesses = {};
  }

  /// What some thread may still be doing, for want of a barrier since.
  bool shared_is_read = false;
  Accesses accesses;

 private:
  /// From the position at which an element is wanted to that at which it is held.
  static BitMap positions(const Held& held, const Layout& wanted) {
    BitMap inverse{.from =
                       std::vector<int>(kRegisterBit + register_bits(held.layout), BitMap::kZero)};
    for (int k = 0; k < held.layout.size(); ++k) {
      const int position = held.layout.from[k];
      if (position == BitMap::kZero) continue;
      inverse.from[position] = k;
      inverse.flip |= held.layout.flips(k) ? 1U << position : 0;
    }
    return inverse.after(wanted);
  }

  /// Whether elements keep the thread bits from `first` up, and registers are known when compiling.
  static bool stays(const Held& held, const BitMap& source, int first) {
    for (const int bit : held.layout.from) {
      if (bit < first) continue;
      const int from = source.from[bit];
      const bool is_static = from == BitMap::kZero || from >= kRegisterBit;
      if (bit >= kRegisterBit ? !is_static : from != bit || source.flips(bit)) return false;
    }
    return true;
  }

  static std::string register_of(const BitMap& source) {
    const BitMap registers{.from = {source.from.begin() + kRegisterBit, source.from.end()},
                           .flip = source.flip >> kRegisterBit};
    return part_of(registers, false);
  }

  void copy(const Held& held, const Staged& staged, std::string_view function) {
    const BitMap place = staged.order.after(held.layout);
    int bits = 0;
    while (bits < std::min(place.size(), staged.row_bits) &&
           bytes_of(held.type) << bits < kVectorBytes && place.from[bits] == kRegisterBit + bits) {
      ++bits;
    }
    const std::string address =
        staged.at(text("{}, {}", part_of(place, true), part_of(place, false)));
    each(held.layout, text("{}<{}>({}, &{});", function, 1 << bits, address, held.at()), 1 << bits);
  }

  int thread_bits_;
  std::string code_;
  int depth_ = 2;
  int names_ = 0;
  std::int64_t shared_bytes_ = 0;
};

}  // namespace expertile::tile
