// Gives the emitter any value in any layout: from where it is held, or by computing it there.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "tile/functions.hpp"
#include "tile/writer.hpp"

namespace expertile::tile {

using Strings = std::vector<std::string>;

inline std::string_view cuda_name(Scalar type) { return traits(type).cuda_name; }

class Reader {
 public:
  Reader(const Program& program, const std::vector<Pattern>& parameters, int thread_bits)
      : program_(program),
        facts_(infer_facts(program, parameters)),
        layouts_(program, facts_, thread_bits),
        out_(thread_bits),
        definers_(facts_.size()),
        held_(facts_.size()),
        copies_(facts_.size()) {}

  const Writer& writer() const { return out_; }
  /// The rows of the table that the code calls, as static members.
  const std::string& functions() const { return functions_; }

 protected:
  Scalar type(Id id) const { return storage_of(program_.types[id]); }
  const Shape& shape(Id id) const { return program_.types[id].shape; }

  /// Leaves the result of `op` to be computed where it is read.
  void defer(const Op& op) {
    definers_[op.results[0]] = &op;
    if (op.code != Code::kView) return;
    View view{op.operands[0], op.view()};
    if (const auto inner = views_.find(view.source); inner != views_.end())
      view = {inner->second.source, inner->second.map.after(view.map)};
    views_.emplace(op.results[0], std::move(view));
  }

  /// An expression for the element that `wanted` puts in register `r`. It may write statements.
  std::string read(Id id, Layout wanted) {
    if (const auto view = views_.find(id); view != views_.end()) {
      id = view->second.source;
      wanted = view->second.map.after(wanted);
    }
    const Op* const op = definers_[id];
    if (op != nullptr && op->code == Code::kRange)
      return text("({} + {})", op->numbers[0], index_of(wanted));
    if (op == nullptr && Writer::is_at_hand(held_[id], wanted))
      return Writer::element(held_[id], wanted);
    const Layout layout = compacted(wanted);
    std::vector<Held>& copies = copies_[id];
    const auto found = std::ranges::find(copies, layout, &Held::layout);
    if (found != copies.end()) return Writer::element(*found, wanted);
    copies.push_back(op == nullptr ? out_.move(held_[id], layout) : compute(*op, layout));
    copied_.push_back(id);
    return Writer::element(copies.back(), wanted);
  }

  std::size_t copy_count() const { return copied_.size(); }
  /// Forgets all but the first `count`, whose variables are still in scope.
  void keep_copies(std::size_t count) {
    for (; copied_.size() > count; copied_.pop_back()) copies_[copied_.back()].pop_back();
  }

  Strings read(const Ids& ids, const Layout& wanted) {
    Strings elements;
    for (const Id id : ids) elements.push_back(read(id, wanted));
    return elements;
  }

  Held copy_of(Id id, const Layout& layout) {
    return out_.define(type(id), layout, read(id, layout));
  }

  Held compute(const Op& op, const Layout& layout) {
    const Scalar result = type(op.results[0]);
    std::string function =
        op.code == Code::kMap ? called(*op.function) : text("bit_cast<{}>", cuda_name(result));
    return out_.define(result, layout, text("{}({})", function, read(op.operands, layout)));
  }

  std::string called(const Function& function) {
    const auto [entry, is_new] = function_names_.try_emplace(&function);
    if (!is_new) return entry->second;
    entry->second = out_.fresh_name(function.name.substr(function.name.find('.') + 1) + '_');
    functions_ += function.cuda_member(entry->second, function.cuda);
    return entry->second;
  }

  const Program& program_;
  const std::vector<Facts> facts_;
  const Layouts layouts_;
  Writer out_;
  std::vector<const Op*> definers_;  ///< Of the values that are computed where they are needed.
  std::vector<Held> held_;           ///< Of the others.

 private:
  /// Of a value that is itself no view.
  struct View {
    Id source;
    BitMap map;
  };

  std::map<Id, View> views_;
  std::vector<std::vector<Held>> copies_;  ///< Of each value, in other layouts.
  Ids copied_;                             ///< The value of each copy, from the oldest.
  std::map<const Function*, std::string> function_names_;
  std::string functions_;
};

}  // namespace expertile::tile
