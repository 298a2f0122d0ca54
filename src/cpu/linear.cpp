#include "cpu/linear.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/operand.hpp"

namespace expertile::cpu {
namespace {

class CpuLinear final : public ops::Linear {
 public:
  CpuLinear(const ops::LinearSpec& spec, const ops::Matrix& matrix)
      : spec_(spec), panels_(spec.packing, kernels_.lanes(), {{spec.name, {&matrix, 1}}}) {}

  void check_token_type(DType /*dtype*/) const override {}

  void reserve(Arena& arena, std::int64_t tokens) const override {
    take_buffers(arena, DType::kFloat32, tokens);
  }

  void run(const ops::LinearCall& call, Arena arena, Stream /*stream*/) const override {
    const Buffers buffers = take_buffers(arena, call.dtype, call.tokens);
    with_float_type(call.dtype, [&]<class T>(T /*type*/) {
      const void* x = call.x;
      if (!spec_.norm.empty()) {
        normalize(static_cast<const T*>(x), static_cast<T*>(buffers.normalized), call.tokens);
        x = buffers.normalized;
      }
      buffers.tokens.load(x, call.dtype, call.tokens, spec_.columns);
#pragma omp parallel for collapse(2)
      for (std::int64_t first = 0; first < call.tokens; first += kMaxGroupRows) {
        for (std::int64_t panel = 0; panel < panels_.count(); ++panel) {
          multiply<T>(call, buffers.tokens, first, panel);
        }
      }
    });
  }

 private:
  struct Buffers {
    Operand tokens;
    void* normalized;
  };

  Buffers take_buffers(Arena& arena, DType dtype, std::int64_t tokens) const {
    const bool many_rows = !spec_.batch_invariant && tokens >= kManyRows;
    return {Operand(arena, kernels_, panels_, dtype, tokens, many_rows),
            arena.take<float>(tokens * std::ssize(spec_.norm))};
  }

  template <class T>
  void normalize(const T* from, T* to, std::int64_t tokens) const {
    const std::int64_t width = spec_.columns;
#pragma omp parallel for if (tokens * width >= kMinParallelElements)
    for (std::int64_t first = 0; first < tokens * width; first += width) {
      double squares = 0;
      for (std::int64_t i = first; i < first + width; ++i) {
        squares += double{to_float(from[i])} * to_float(from[i]);
      }
      const auto factor =
          static_cast<float>(1 / std::sqrt(squares / static_cast<double>(width) + spec_.epsilon));
      for (std::int64_t i = 0; i < width; ++i) {
        to[first + i] = from_float<T>(to_float(from[first + i]) * factor * spec_.norm[i]);
      }
    }
  }

  /// One panel by the tokens from `first` on, as many as meet it at once.
  template <class T>
  void multiply(const ops::LinearCall& call, const Operand& tokens, std::int64_t first,
                std::int64_t panel) const {
    const auto count = static_cast<int>(std::min<std::int64_t>(kMaxGroupRows, call.tokens - first));
    Sums sums;
    tokens.multiply(0, panel, count, [&](int i) { return first + i; }, sums);
    const std::int64_t width = std::int64_t{kPanelStrips} * kernels_.lanes();
    const std::int64_t columns = std::min(width, spec_.rows - panel * width);
    const float scale = panels_.global_scale(0, 0);
    for (int row = 0; row < count; ++row) {
      T* const y = static_cast<T*>(call.y) + (first + row) * spec_.rows + panel * width;
      for (std::int64_t i = 0; i < columns; ++i) {
        const float before = call.adds ? to_float(y[i]) : 0;
        y[i] = from_float<T>(scale * sums.values[row * width + i] + before);
      }
    }
  }

  const Kernels& kernels_ = best_kernels();
  ops::LinearSpec spec_;
  Panels panels_;
};

}  // namespace

std::unique_ptr<ops::Linear> build_linear(const ops::LinearSpec& spec, const ops::Matrix& matrix) {
  return std::make_unique<CpuLinear>(spec, matrix);
}

}  // namespace expertile::cpu
