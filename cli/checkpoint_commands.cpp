// The commands that work on a whole checkpoint.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <stdexcept>
#include <vector>

#include "cli/commands.hpp"
#include "cli/report.hpp"
#include "expertile/expertile.hpp"

namespace expertile::cli {
namespace {

volatile std::sig_atomic_t caught_signal = 0;

/// The signals that ask a process to end must wait until what it was writing has been removed.
void hold_back_signals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    const auto before = std::signal(signal, [](int which) { caught_signal = which; });
    if (before == SIG_IGN) std::signal(signal, SIG_IGN);  // As under nohup.
  }
}

void obey_caught_signal() {
  if (caught_signal == 0) return;
  std::signal(caught_signal, SIG_DFL);
  std::raise(caught_signal);
}

/// The parser has insisted on it.
std::string required(const std::optional<std::string>& argument) { return argument.value_or(""); }

std::vector<int> chosen_layers(const Options& options) {
  return options.layer ? std::vector{*options.layer} : moe_layers(required(options.checkpoint));
}

Inspection inspect_layer(const std::string& checkpoint, int layer) {
  Inspection result{.layer = layer};
  try {
    const LayerWeights weights = read_layer(checkpoint, layer);
    result.experts = contents_of(weights.experts);
    if (weights.shared) result.shared = contents_of(*weights.shared);
    result.findings = examine(weights);
  } catch (const ValueError& error) {
    result.findings.push_back({true, error.what()});
  }
  return result;
}

}  // namespace

void quantize(const Options& options) {
  const bool on_terminal = isatty(STDERR_FILENO) != 0;
  const auto start = std::chrono::steady_clock::now();
  std::vector<QuantizedLayer> layers;
  const auto report = [&](const QuantizeProgress& progress) {
    if (caught_signal != 0) throw std::runtime_error("interrupted");
    const double done =
        static_cast<double>(progress.bytes_read) / static_cast<double>(progress.bytes_in_all);
    if (on_terminal)
      fmt::print(stderr, "{}\r",
                 progress.finished ? "      " : fmt::format("{:5.1f}%", 100 * done));
    if (!progress.finished) return;
    layers.push_back(*progress.finished);
    if (!options.json) print_quantized_layer(layers.back(), done, layers.size() == 1);
  };
  hold_back_signals();
  try {
    quantize_checkpoint(required(options.checkpoint), required(options.output), options.format,
                        report);
  } catch (...) {
    obey_caught_signal();
    throw;
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  options.json ? print_json(layers) : print_quantized(required(options.output), elapsed.count());
}

bool inspect(const Options& options) {
  std::vector<Inspection> layers;
  for (const int layer : chosen_layers(options)) {
    layers.push_back(inspect_layer(required(options.checkpoint), layer));
    if (!options.json) print_inspection(layers.back(), layers.size() == 1);
  }
  options.json ? print_json(layers) : print_totals(layers);
  return std::ranges::none_of(layers, [](const Inspection& layer) {
    return std::ranges::any_of(layer.findings, &Finding::is_fault);
  });
}

void precompile(const Options& options) {
  int compiled = 0;
  for (const int layer : chosen_layers(options)) {
    const LayerWeights weights = read_layer(required(options.checkpoint), layer);
    for (const std::string& architecture : options.architectures) {
      const Precompiled done = precompile(weights, architecture, options.activations);
      fmt::print("layer {} for {}: {} kernels, of which {} are new\n", layer, architecture,
                 done.kernels, done.compiled);
      std::fflush(stdout);
      compiled += done.compiled;
    }
  }
  fmt::print("compiled {} kernels into the cache\n", compiled);
}

}  // namespace expertile::cli
