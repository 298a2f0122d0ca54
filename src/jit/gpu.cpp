#include "jit/gpu.hpp"

#include <array>
#include <cstdlib>

#include "jit/driver.hpp"
#include "jit/launcher.hpp"

namespace expertile::jit {
namespace {

int device_handle(int index) {
  const int count = gpu_count();
  require<DeviceError>(index >= 0 && index < count, "cuda:{} does not exist: there are {} GPUs",
                       index, count);
  int device = 0;
  driver().get_device(&device, index);
  return device;
}

GpuFacts as_forced_by_environment(GpuFacts facts) {
  const char* const variable = std::getenv("EXPERTILE_BACKEND");
  const std::string_view backend = variable != nullptr ? variable : "";
  facts.forced_portable = !backend.empty();
  if (backend.empty() || backend == "portable") return facts;
  require<DeviceError>(backend == "portable:sm_80" || backend == "portable:sm_86",
                       "EXPERTILE_BACKEND is {:?}, expected portable, portable:sm_80 or "
                       "portable:sm_86",
                       backend);
  const bool sm_80 = backend.ends_with("80");
  facts.compute_capability = std::min(facts.compute_capability, sm_80 ? 80 : 86);
  facts.shared_bytes_per_block = std::min(facts.shared_bytes_per_block, (sm_80 ? 163 : 99) * 1024);
  return facts;
}

}  // namespace

std::string GpuFacts::architecture() const {
  // The driver translates an earlier generation's PTX, but would not load its machine code.
  if (compute_capability < real_compute_capability) {
    return fmt::format("compute_{}", compute_capability);
  }
  return fmt::format("sm_{}{}", compute_capability, compute_capability == 90 ? "a" : "");
}

int gpu_count() {
  int count = 0;
  driver().device_count(&count);
  return count;
}

GpuFacts gpu_facts(int index) {
  const int device = device_handle(index);
  const auto attribute = [&](Attribute which) {
    int value = 0;
    driver().device_attribute(&value, which, device);
    return value;
  };
  std::array<char, 256> name{};
  driver().device_name(name.data(), name.size(), device);
  const double transfers_per_second = 2e3 * attribute(Attribute::kMemoryClockKilohertz);
  return as_forced_by_environment(
      {.name = name.data(),
       .compute_capability =
           10 * attribute(Attribute::kComputeMajor) + attribute(Attribute::kComputeMinor),
       .multiprocessors = attribute(Attribute::kMultiprocessors),
       .shared_bytes_per_block = attribute(Attribute::kSharedBytesPerBlock),
       .clock_hertz = 1e3 * attribute(Attribute::kClockKilohertz),
       .bytes_per_second = transfers_per_second * attribute(Attribute::kMemoryBusBits) / 8});
}

Gpu::Scope::Scope(const Gpu& gpu) {
  send_held_launches();
  driver().push_context(gpu.context_);
}

Gpu::Scope::~Scope() {
  void* context = nullptr;
  driver().pop_context.ignoring_errors(&context);
}

Gpu::Gpu(int index) : index_(index), facts_(gpu_facts(index)) {
  driver().retain_primary_context(&context_, device_handle(index));
}

std::shared_ptr<void> Gpu::allocate(std::size_t bytes) const {
  const Scope scope(*this);
  void* memory = nullptr;
  try {
    driver().allocate(&memory, bytes);
  } catch (const DeviceError& error) {
    fail<DeviceError>("cannot allocate {} bytes on cuda:{}: {}", bytes, index_, error.what());
  }
  return {memory, [context = context_](void* allocated) {
            // A garbage collector may free memory in the middle of someone's graph capture.
            const RelaxedCapture relaxed;
            void* popped = nullptr;
            driver().push_context.ignoring_errors(context);
            driver().free.ignoring_errors(allocated);
            driver().pop_context.ignoring_errors(&popped);
          }};
}

void Gpu::copy(void* to, const void* from, std::size_t bytes, Stream stream) const {
  const Scope scope(*this);
  driver().copy(to, from, bytes, stream.handle);
}

void Gpu::fill(void* to, unsigned char byte, std::size_t bytes, Stream stream) const {
  const Scope scope(*this);
  driver().fill(to, byte, bytes, stream.handle);
}

void Gpu::synchronize(Stream stream) const {
  const Scope scope(*this);
  driver().synchronize_stream(stream.handle);
}

std::vector<double> Gpu::time_graph(int replays, const std::function<void(Stream)>& work) const {
  const Scope scope(*this);
  const Driver& cuda = driver();
  const auto stream = create(cuda.create_stream, cuda.destroy_stream, Driver::kNonBlockingStream);
  const auto graph = capture(stream.get(), [&] {
    work({stream.get()});
    send_held_launches();
  });
  const auto executable =
      create(cuda.instantiate_graph, cuda.destroy_executable_graph, graph.get(), 0);

  // Everything is queued before anything is read, behind one untimed replay, so that the time
  // that the host takes to launch a graph stays out of the figures.
  std::vector<Owned> events;
  for (int i = 0; i <= replays; ++i) {
    events.push_back(create(cuda.create_event, cuda.destroy_event, 0));
  }
  for (const auto& event : events) {
    cuda.launch_graph(executable.get(), stream.get());
    cuda.record_event(event.get(), stream.get());
  }
  cuda.synchronize_stream(stream.get());

  std::vector<double> seconds;
  for (int i = 0; i < replays; ++i) {
    float milliseconds = 0;
    cuda.elapsed_milliseconds(&milliseconds, events[i].get(), events[i + 1].get());
    seconds.push_back(1e-3 * milliseconds);
  }
  return seconds;
}

}  // namespace expertile::jit
