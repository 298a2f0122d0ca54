#include "cpu/evaluator.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <numeric>
#include <ranges>

#include "base/check.hpp"
#include "numeric/basics.hpp"
#include "tile/functions.hpp"

namespace expertile::cpu {
namespace {

using tile::Bits;
using tile::Id;
using tile::Ids;

/// Bounds what a call takes of its thread's stack to 512 KiB.
constexpr int kMaxSlots = 64;
constexpr int kMaxArguments = 4;

/// Steps work on whole vectors, of any instruction set.
int padded(int count) { return round_up(count, kMaxLanes); }

}  // namespace

/// The slots of one call. An element takes 64 bits if its type does, and else 32.
class Evaluator::Frame {
 public:
  Frame(const Evaluator& plan, std::byte* memory, int pitch)
      : plan_(plan), memory_(memory), pitch_(pitch) {}

  std::byte* at(Id id) const {
    return plan_.constants_[id] ? plan_.constants_[id]->bytes : memory_ + plan_.slots_[id] * pitch_;
  }

  /// Zeros fill the last vector.
  void set(Id id, const void* from, int count) const {
    std::memmove(at(id), from, count * width(id));
    if (count != padded(count)) {
      std::memset(at(id) + count * width(id), 0, (padded(count) - count) * width(id));
    }
  }

  void run(const std::vector<Step>& steps, int count) const {
    for (const Step& step : steps) run(step, count);
  }

 private:
  int width(Id id) const { return plan_.width(id); }

  template <class Work>
  void with_words(Id id, const Work& work) const {
    if (width(id) == 8) {
      work(reinterpret_cast<std::uint64_t*>(at(id)));
    } else {
      work(reinterpret_cast<std::uint32_t*>(at(id)));
    }
  }

  void fill(Id id, Bits bits, int count) const {
    with_words(id, [&](auto* words) { std::fill_n(words, padded(count), bits); });
  }

  void run(const Step& step, int count) const {
    const Id result = step.results[0];
    switch (step.kind) {
      case Step::Kind::kConstant:
        return;
      case Step::Kind::kLength:
        return fill(result, count, count);
      case Step::Kind::kIndex:
        return with_words(result,
                          [&](auto* words) { std::iota(words, words + padded(count), step.bits); });
      case Step::Kind::kBitcast:
        return set(result, at(step.operands[0]), count);
      case Step::Kind::kCall:
        return call(step, padded(count));
      case Step::Kind::kReduce:
        return reduce(step, count);
    }
  }

  void call(const Step& step, int count) const {
    const Id result = step.results[0];
    const std::size_t arity = step.operands.size();
    if (const VectorFunction function = plan_.vectorised_[result]) {
      std::array<const float*, kMaxArguments> arguments{};
      for (std::size_t j = 0; j < arity; ++j) {
        arguments[j] = reinterpret_cast<const float*>(at(step.operands[j]));
      }
      return function(arguments.data(), reinterpret_cast<float*>(at(result)), count);
    }
    std::array<std::array<Bits, kMaxLanes>, kMaxArguments> arguments;
    std::array<std::span<const Bits>, kMaxArguments> views;
    std::array<Bits, kMaxLanes> results;
    for (int first = 0; first < count; first += kMaxLanes) {
      for (std::size_t j = 0; j < arity; ++j) {
        with_words(step.operands[j], [&](auto* words) {
          std::copy_n(words + first, kMaxLanes, arguments[j].data());
        });
        views[j] = arguments[j];
      }
      step.function->apply(views.data(), results);
      with_words(result, [&](auto* words) { std::ranges::copy(results, words + first); });
    }
  }

  /// Folds the upper half onto the lower until one element is left, as a GPU does.
  void reduce(const Step& step, int count) const {
    const std::size_t arity = step.operands.size();
    const tile::Formula::Block& combiner = step.combiner;
    for (std::size_t j = 0; j < arity; ++j) set(step.results[j], at(step.operands[j]), count);
    for (int left = count; left > 1;) {
      const auto half = static_cast<int>(std::bit_floor(left - 1U));
      const int pairs = left - half;
      for (std::size_t j = 0; j < arity; ++j) {
        const Id totals = step.results[j];
        set(combiner.arguments[j], at(totals), pairs);
        set(combiner.arguments[arity + j], at(totals) + half * width(totals), pairs);
      }
      run(combiner.steps, pairs);
      for (std::size_t j = 0; j < arity; ++j) {
        std::memcpy(at(step.results[j]), at(combiner.results[j]), pairs * width(step.results[j]));
      }
      left = half;
    }
    for (const Id id : step.results) with_words(id, [&](auto* words) { fill(id, *words, count); });
  }

  const Evaluator& plan_;
  std::byte* memory_;
  int pitch_;
};

const Evaluator& Evaluator::of(const tile::Formula& formula, const Kernels& kernels) {
  static std::mutex mutex;
  static auto& all = *new std::map<std::pair<const void*, const void*>, Evaluator>;
  const std::scoped_lock lock(mutex);
  return all.try_emplace({&formula, &kernels}, formula, kernels).first->second;
}

Evaluator::Evaluator(const tile::Formula& formula, const Kernels& kernels)
    : formula_(formula),
      constants_(formula.types.size()),
      slots_(formula.types.size(), -1),
      vectorised_(formula.types.size()) {
  repeat_constants();
  place(kernels);
  require(slot_count_ <= kMaxSlots,
          "an activation or a score holds {} values at once, expected at most {} on the cpu",
          slot_count_, kMaxSlots);
}

void Evaluator::repeat_constants() {
  for (const Step& step : formula_.body.steps) {
    if (step.kind != Step::Kind::kConstant) continue;
    const Id id = step.results[0];
    constants_[id] = std::make_unique<Repeated>();
    for (int i = 0; i < kMaxCount; ++i) {
      std::memcpy(constants_[id]->bytes + i * width(id), &step.bits, width(id));
    }
  }
}

/// Walks backwards: a value takes a slot at its last use, and gives it back where it is defined.
void Evaluator::place(const Kernels& kernels) {
  std::vector<int> spare;
  const auto take = [&](const Ids& ids) {
    for (const Id id : ids) {
      if (slots_[id] >= 0 || constants_[id]) continue;
      if (spare.empty()) spare.push_back(slot_count_++);
      slots_[id] = spare.back();
      spare.pop_back();
      slot_width_ = std::max(slot_width_, width(id));
    }
  };
  const auto visit = [&](const Step& step, Ids& defined) {
    take(step.results);
    take(step.operands);
    defined.insert(defined.end(), step.results.begin(), step.results.end());
    if (step.kind == Step::Kind::kCall) vectorised_[step.results[0]] = kernels.find(*step.function);
  };

  const tile::Formula::Block& body = formula_.body;
  take(body.results);
  for (const Step& step : std::views::reverse(body.steps)) {
    if (step.kind == Step::Kind::kConstant) continue;
    Ids defined = step.combiner.arguments;  // A combiner's values last as long as its reduction.
    take(defined);
    take(step.combiner.results);
    for (const Step& inner : step.combiner.steps) visit(inner, defined);
    visit(step, defined);
    for (const Id id : defined) spare.push_back(slots_[id]);
  }
  take(body.arguments);
}

void Evaluator::operator()(std::initializer_list<const float*> inputs, float* result,
                           int count) const {
  constexpr int kAlignmentBits = 8 * kMaxLanes * sizeof(float);
  const int pitch = padded(count) * slot_width_;
  void* const memory = __builtin_alloca_with_align(slot_count_ * pitch, kAlignmentBits);
  const Frame frame(*this, static_cast<std::byte*>(memory), pitch);
  const tile::Formula::Block& body = formula_.body;
  for (std::size_t j = 0; j < body.arguments.size(); ++j) {
    frame.set(body.arguments[j], inputs.begin()[j], count);
  }
  frame.run(body.steps, count);
  std::memcpy(result, frame.at(body.results[0]), count * sizeof(float));
}

}  // namespace expertile::cpu
