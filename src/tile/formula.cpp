#include "tile/formula.hpp"

#include <map>
#include <mutex>
#include <numeric>

#include "expertile/error.hpp"
#include "tile/text.hpp"

namespace expertile::tile {
namespace {

using Kind = Formula::Step::Kind;

/// Drops the views and hints of a program, and refuses what a formula has no step for.
class Lowering {
 public:
  /// `length` is that of a row, or 1 if there are none.
  Lowering(const Program& program, std::int64_t length)
      : program_(program), length_(length), sources_(program.types.size()) {
    std::iota(sources_.begin(), sources_.end(), 0);
    for (const Type& type : program.types) formula_.types.push_back(storage_of(type));
  }

  Formula run() && {
    formula_.body = lower(program_.body, false);
    if (on_rows()) {
      Formula::Block& body = formula_.body;
      body.steps.insert(body.steps.begin(), {Kind::kLength, {}, {body.arguments.back()}});
      body.arguments.pop_back();
    }
    formula_.cuda = emit_formula(formula_, on_rows());
    return std::move(formula_);
  }

 private:
  bool on_rows() const { return length_ > 1; }
  std::int64_t size(Id id) const { return program_.types[id].shape.product(); }

  [[noreturn]] void refuse(const Op& op, std::string_view what) const {
    throw ValueError(text("{}: {} must {}, so it cannot {}", op.line, program_.name,
                          on_rows() ? "only compute elementwise and reduce all of a token's logits"
                                    : "be elementwise",
                          what));
  }

  Ids sources_of(const Ids& ids) const {
    Ids sources;
    for (const Id id : ids) sources.push_back(sources_[id]);
    return sources;
  }

  Formula::Block lower(const Block& from, bool in_combiner) {
    Formula::Block block{.arguments = from.arguments, .steps = {}, .results = {}};
    for (const Op& op : from.ops) lower(op, block, in_combiner);
    block.results = sources_of(from.results);
    return block;
  }

  void lower(const Op& op, Formula::Block& block, bool in_combiner) {
    const auto add = [&](Kind kind) -> Formula::Step& {
      return block.steps.emplace_back(Formula::Step{kind, sources_of(op.operands), op.results});
    };
    switch (op.code) {
      case Code::kConstant:
        add(Kind::kConstant).bits = op.numbers[0];
        break;
      case Code::kRange:
        if (!on_rows()) refuse(op, "use arange");
        add(Kind::kIndex).bits = op.numbers[0];
        break;
      case Code::kMap:
        add(Kind::kCall).function = op.function;
        break;
      case Code::kBitcast:
        add(Kind::kBitcast);
        break;
      case Code::kView:
        if (size(op.operands[0]) > 1 && op.view() != BitMap::identity(log2_of(length_))) {
          refuse(op, "move values between experts, as sort, flip and split do");
        }
        [[fallthrough]];
      case Code::kHint:
        sources_[op.results[0]] = sources_[op.operands[0]];
        break;
      case Code::kReduce:
        if (!on_rows()) refuse(op, "use a reduction");
        if (in_combiner) refuse(op, "reduce inside a combiner");
        if (program_.types[op.operands[0]].shape[1] != length_) refuse(op, "reduce a part of them");
        add(Kind::kReduce).combiner = lower(op.blocks[0], true);
        break;
      case Code::kIf:
        refuse(op, "branch on a value: use where");
      case Code::kLoop:
        refuse(op, "loop as it runs: use static_range");
      default:
        refuse(op, text("use {}", name_of(op.code)));
    }
    for (const Id id : op.results) {
      if (size(id) != 1 && size(id) != length_) refuse(op, text("make {}", program_.types[id]));
    }
  }

  const Program& program_;
  std::int64_t length_;
  Ids sources_;  ///< Each value itself, or that of which it is a view.
  Formula formula_;
};

const Formula& kept(const Formula& formula) {
  static std::mutex mutex;
  static auto& all = *new std::map<std::string, Formula>;
  const std::scoped_lock lock(mutex);
  return all.try_emplace(formula.cuda, formula).first->second;
}

}  // namespace

const Formula& elementwise_formula(const Program& program) {
  return kept(Lowering(program, 1).run());
}

const Formula& row_formula(const Program& program) {
  return kept(Lowering(program, program.types[program.body.arguments[0]].shape.product()).run());
}

}  // namespace expertile::tile
