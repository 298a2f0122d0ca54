// Highway compiles this file once for each instruction set, by including it again.
#include "cpu/topk.hpp"

#include <omp.h>

#include "cpu/simd/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/topk.cpp"
#include <hwy/foreach_target.h>
// The header below must follow foreach_target.h.
#include "cpu/simd/select-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace expertile::cpu::HWY_NAMESPACE {

constexpr std::int64_t kWorthAThread = 1 << 14;  // Elements.

/// What one thread needs for its rows, or several `threads` that share each.
template <class Key>
class Worker {
 public:
  Worker(Arena& arena, const ops::TopKCall& call, Key infinity, int threads)
      : call_(call),
        threads_(threads),
        selector_(arena, call, infinity, threads),
        straight_(arena.take<Key>(is_strided() ? call.rows.length : 0)) {}

  void run(std::int64_t row) {
    const Key* elements = &call_.rows.starts.template at<Key>(row);
    if (is_strided()) {
      for (std::int64_t i = 0; i < call_.rows.length; ++i)
        straight_[i] = elements[i * call_.rows.stride];
      elements = straight_;
    }
    const std::int64_t* const winners = selector_.select(elements);
    const Runs slots{call_.k(), threads_};
    if (threads_ == 1 || slots.size < kWorthAThread)
      return write(row, elements, winners, 0, slots.size);
#pragma omp parallel for
    for (int i = 0; i < threads_; ++i) write(row, elements, winners, slots.begin(i), slots.end(i));
  }

 private:
  void write(std::int64_t row, const Key* elements, const std::int64_t* winners, std::int64_t slot,
             std::int64_t end) const {
    const TopKResults results = call_.results;
    for (std::int64_t place = results.first_of(row) + slot * results.inner; slot < end;
         ++slot, place += results.inner) {
      results.indices[place] = winners[slot];
      static_cast<Key*>(results.values)[place] = elements[winners[slot]];
    }
  }

  bool is_strided() const { return call_.rows.stride != 1; }

  const ops::TopKCall& call_;
  int threads_;
  RowSelector<Key> selector_;
  Key* straight_;
};

/// Takes the buffers from `arena`, and does the work too unless it is `measuring`.
template <class Key>
void run_rows(const ops::TopKCall& call, Key infinity, Arena& arena, bool measuring) {
  const std::int64_t rows = call.rows.count;
  const auto threads = static_cast<int>(
      std::clamp<std::int64_t>(rows * call.rows.length / kWorthAThread, 1, omp_get_max_threads()));
  // Rows that are too few to keep the threads busy are taken one by one, by all of them.
  const int workers =
      2 * rows <= threads ? 1 : static_cast<int>(std::min<std::int64_t>(threads, rows));
  const int threads_each = workers == 1 ? threads : 1;
  const Arena start = arena;
  for (int i = 0; i < workers; ++i) Worker<Key>(arena, call, infinity, threads_each);
  if (measuring) return;

  const auto work = [&](int index) HWY_ATTR {
    Arena own = start;
    own.take(index * ((arena.bytes_needed() - start.bytes_needed()) / workers));
    Worker<Key> worker(own, call, infinity, threads_each);
    const std::int64_t end = rows * (index + 1) / workers;
    for (std::int64_t row = rows * index / workers; row < end; ++row) worker.run(row);
  };
  if (workers == 1) return work(0);
#pragma omp parallel for
  for (int index = 0; index < workers; ++index) work(index);
}

template <class T, class Key>
Key infinity_bits() {
  return bit_cast<Key>(lowest<T>()) & std::numeric_limits<Key>::max();
}

void run_topk(const ops::TopKCall& call, Arena& arena, bool measuring) {
  const auto run = [&](auto infinity) HWY_ATTR { run_rows(call, infinity, arena, measuring); };
  switch (call.dtype) {
    case DType::kFloat16:
      return run(infinity_bits<Float16, std::int16_t>());
    case DType::kBFloat16:
      return run(infinity_bits<BFloat16, std::int16_t>());
    case DType::kFloat32:
      return run(infinity_bits<float, std::int32_t>());
    case DType::kFloat64:
      return run(infinity_bits<double, std::int64_t>());
    case DType::kInt32:
      return run(std::int32_t{0});
    default:
      return run(std::int64_t{0});
  }
}

}  // namespace expertile::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace expertile::cpu {

HWY_EXPORT(run_topk);

std::size_t topk_workspace_size(const ops::TopKCall& call) {
  Arena arena;
  HWY_DYNAMIC_DISPATCH(run_topk)(call, arena, true);
  return arena.bytes_needed();
}

void topk(const ops::TopKCall& call, Arena arena) {
  HWY_DYNAMIC_DISPATCH(run_topk)(call, arena, false);
}

}  // namespace expertile::cpu
#endif
