#include "jit/launcher.hpp"

#include <algorithm>
#include <array>
#include <list>
#include <utility>
#include <vector>

#include "jit/driver.hpp"

namespace expertile::jit {
namespace {

constexpr std::size_t kMostGraphs = 64;  ///< Of a thread.

/// What an instantiated graph cannot change of a kernel.
struct Step {
  void* function;
  int cluster;
  bool overlaps;

  bool operator==(const Step&) const = default;
};

Geometry geometry_of(const Launch& launch) {
  return {.grid = {static_cast<unsigned>(launch.blocks), launch.blocks_y, launch.blocks_z},
          .block = {static_cast<unsigned>(launch.threads), 1, 1},
          .shared_bytes = static_cast<unsigned>(launch.shared_bytes)};
}

void launch_singly(const Step& step, const Geometry& geometry, const void* params, void* stream) {
  std::array<LaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (step.overlaps) attributes.at(count++) = {LaunchAttribute::kProgrammaticSerialization, {1}};
  if (step.cluster > 1) {
    attributes.at(count++) = {LaunchAttribute::kClusterDimension,
                              {static_cast<unsigned>(step.cluster), 1, 1}};
  }
  const LaunchConfig config{geometry, stream, attributes.data(), count};
  driver().launch(&config, step.function, &params, nullptr);
}

/// Launches for one stream, in order.
struct Sequence {
  const Gpu* gpu = nullptr;
  void* stream = nullptr;
  std::vector<Step> steps;
  std::vector<Geometry> geometries;
  std::vector<std::size_t> starts;  ///< Of each step's part of `params`.
  std::vector<std::byte> params;

  const void* params_of(std::size_t step) const { return &params[starts[step]]; }

  void clear() {
    steps.clear();
    geometries.clear();
    starts.clear();
    params.clear();
  }
};

/// Serves one stream, since the launches of a graph wait for each other wherever they are queued.
class Graph {
 public:
  explicit Graph(const Sequence& sequence)
      : stream_(sequence.stream), steps_(sequence.steps), nodes_(steps_.size()) {
    const Driver& cuda = driver();
    const RelaxedCapture relaxed;
    // The driver lists nodes in no fixed order, so a step's grid tells its number. `launch`
    // replaces it.
    const Owned own = create(cuda.create_stream, cuda.destroy_stream, Driver::kNonBlockingStream);
    graph_ = capture(own.get(), [&] {
      for (std::size_t i = 0; i < steps_.size(); ++i) {
        Geometry numbered = sequence.geometries[i];
        numbered.grid[1] = i + 1;
        launch_singly(steps_[i], numbered, sequence.params_of(i), own.get());
      }
    });
    std::vector<void*> listed(steps_.size());
    std::size_t count = listed.size();
    cuda.graph_nodes(graph_.get(), listed.data(), &count);
    for (void* const node : listed) {
      KernelNode found{};
      cuda.get_kernel_node(node, &found);
      nodes_.at(found.geometry.grid[1] - 1) = node;
    }
    executable_ = create(cuda.instantiate_graph, cuda.destroy_executable_graph, graph_.get(), 0);
  }

  bool serves(const Sequence& sequence) const {
    return stream_ == sequence.stream && steps_ == sequence.steps;
  }

  /// Launches that are still queued keep the parameters that they had.
  void launch(const Sequence& sequence) const {
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      const void* const params = sequence.params_of(i);
      const KernelNode node{steps_[i].function, sequence.geometries[i], &params};
      driver().update_kernel_node(executable_.get(), nodes_[i], &node);
    }
    driver().launch_graph(executable_.get(), stream_);
  }

 private:
  void* stream_;
  std::vector<Step> steps_;
  std::vector<void*> nodes_;
  Owned graph_;
  Owned executable_;
};

bool is_capturing(void* stream) {
  int status = 0;
  driver().capture_status(stream, &status);
  return status != 0;
}

void send(const Sequence& sequence) {
  const Gpu::Scope scope(*sequence.gpu);
  if (sequence.steps.size() == 1 || is_capturing(sequence.stream)) {
    for (std::size_t i = 0; i < sequence.steps.size(); ++i) {
      launch_singly(sequence.steps[i], sequence.geometries[i], sequence.params_of(i),
                    sequence.stream);
    }
    return;
  }
  thread_local std::list<Graph> graphs;  // The last used comes first.
  const auto found =
      std::ranges::find_if(graphs, [&](const Graph& graph) { return graph.serves(sequence); });
  if (found != graphs.end()) {
    graphs.splice(graphs.begin(), graphs, found);
  } else {
    graphs.emplace_front(sequence);
    if (graphs.size() > kMostGraphs) {
      const RelaxedCapture relaxed;
      graphs.pop_back();
    }
  }
  graphs.front().launch(sequence);
}

/// Null unless this thread is merging.
thread_local Sequence* held = nullptr;

}  // namespace

void submit(const Gpu& gpu, void* function, const Launch& launch, std::span<const std::byte> params,
            Stream stream) {
  const Step step{function, launch.cluster,
                  launch.overlap_previous && gpu.facts().compute_capability >= 90};
  if (held == nullptr) {
    const Gpu::Scope scope(gpu);
    launch_singly(step, geometry_of(launch), params.data(), stream.handle);
    return;
  }
  if (held->gpu != &gpu || held->stream != stream.handle) send_held_launches();
  held->gpu = &gpu;
  held->stream = stream.handle;
  held->steps.push_back(step);
  held->geometries.push_back(geometry_of(launch));
  held->starts.push_back(held->params.size());
  held->params.insert(held->params.end(), params.begin(), params.end());
}

void merge_launches(const std::function<void()>& work) {
  if (held != nullptr) return work();
  thread_local Sequence sequence;  // It keeps its memory from call to call.
  sequence.clear();
  held = &sequence;
  try {
    work();
    send_held_launches();
  } catch (...) {
    held = nullptr;
    throw;
  }
  held = nullptr;
}

void send_held_launches() {
  if (held == nullptr || held->steps.empty()) return;
  Sequence* const sequence = std::exchange(held, nullptr);
  send(*sequence);
  sequence->clear();
  held = sequence;
}

}  // namespace expertile::jit
