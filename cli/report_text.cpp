#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <string_view>

#include "cli/report.hpp"

namespace expertile::cli {
namespace {

constexpr auto kTableRow = "{:>7} {:>11} {:>11} {:>8}  {:<8} {:>9} {:>8} {:>8} {:>8} {:>8}{}\n";

/// Flushed, since the next line may be seconds away.
void print_line(std::string_view label, std::string_view text) {
  fmt::print("{:<10}{}\n", label, text);
  std::fflush(stdout);
}

/// With three digits and an SI prefix.
std::string quantity(double value, std::string_view unit) {
  for (const char* prefix : {"n", "u", "m", "", "k", "M", "G", "T"}) {
    if (value < 999.5e-9) return fmt::format("{:.3g} {}{}", value * 1e9, prefix, unit);
    value /= 1000;
  }
  return fmt::format("{:.3g} P{}", value * 1e9, unit);
}

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string percent(double share) { return fmt::format("{:.2g}%", 100 * share); }

std::string describe(const Routing& routing) {
  std::string text = fmt::format("top {} by {}", routing.top_k, routing.score.name());
  if (routing.top_groups < routing.groups) {
    text += fmt::format(" within {} of {} groups", routing.top_groups, routing.groups);
  }
  if (routing.renormalize) text += ", renormalised";
  if (routing.scale != 1) text += fmt::format(", times {}", routing.scale);
  return text;
}

std::string describe(const Experts& experts, const ExpertWeights& weights) {
  return fmt::format("{} of width {} in {}", experts.count(), experts.intermediate_size(),
                     format_of(weights));
}

}  // namespace

void print_setup(const Setup& setup) {
  const auto& [layer, dtype, backend, ceilings] = setup;
  print_line("layer", layer.source);
  print_line("experts", fmt::format("{}; {}", describe(layer.moe.experts(), layer.weights.experts),
                                    describe(layer.moe.routing())));
  if (const auto& shared = layer.moe.shared(); shared && layer.weights.shared) {
    print_line("shared", describe(*shared, *layer.weights.shared));
  }
  print_line("tokens", fmt::format("{} wide, {}", layer.hidden(), name_of(dtype)));
  print_line("device", fmt::format("{} ({}); layer built in {}", backend.device.str(),
                                   backend.detail, quantity(layer.build_seconds, "s")));
  print_line("ceilings", fmt::format("{} and {} ({})", quantity(ceilings.bytes_per_second, "B/s"),
                                     quantity(ceilings.flops, "FLOP/s"), ceilings.basis));
  fmt::print("\n");
}

void print_measurement(const Measurement& measurement) {
  const Call& call = measurement.first;
  const Floor& floor = measurement.floor;
  print_line("time",
             fmt::format("{} for {} (median of {} of {})", quantity(measurement.seconds, "s"),
                         counted(call.tokens(), "token"), counted(measurement.rounds, "round"),
                         counted(measurement.calls_per_round, "call")));
  if (measurement.may_fit_cache) print_line("", "the weights in use may fit in a cache");
  print_line("floor",
             fmt::format("{}, bound by {} ({}, {}); the time is {:.2f} times that",
                         quantity(floor.seconds(), "s"), floor.bound(), quantity(floor.bytes, "B"),
                         quantity(floor.flops, "FLOP"), measurement.seconds / floor.seconds()));
  const auto& load = call.tokens_per_expert;
  const auto [least, most] = std::ranges::minmax(load);
  const double mean = static_cast<double>(call.ids.size()) / static_cast<double>(load.size());
  print_line("load",
             fmt::format("{} of {} experts used; {} to {} tokens each, mean {:.4g}; balance "
                         "loss {:.3f}",
                         call.experts_used(), load.size(), least, most, mean, call.balance_loss));
}

void print_check(const Result& result) {
  const Check& check = result.check;
  const std::int64_t tokens = result.measurement.first.tokens();
  if (check.rows == 0) {
    print_line("error", "not checked");
  } else {
    const bool sampled = check.rows + check.not_finite < tokens;
    print_line("error",
               fmt::format("{} from float64 in the worst row, limit {}; {} of {} checked{}",
                           percent(check.worst_error), percent(check.tolerance), check.rows,
                           counted(tokens, "row"), sampled ? " (see --check)" : ""));
  }
  const auto note = [](std::int64_t count, std::string_view what) {
    if (count > 0) print_line("", fmt::format("{} {}", counted(count, "token"), what));
  };
  note(check.not_finite, "with a NaN or an infinity left out");
  note(check.near_ties, "at a near tie in routing, checked with the experts chosen");
  note(check.misrouted, "sent to the wrong experts");
  if (check.rows > 0) print_line("result", check.passed() ? "ok" : "WRONG");
}

void print_table_head() {
  fmt::print(kTableRow, "tokens", "time (us)", "floor (us)", "x floor", "bound", "GB/s", "TFLOP/s",
             "experts", "checked", "error", "");
  std::fflush(stdout);
}

void print_table_row(const Result& result) {
  const auto& [measurement, check] = result;
  const Floor& floor = measurement.floor;
  const std::string remarks =
      fmt::format("{}{}", check.passed() ? "" : "  WRONG",
                  measurement.may_fit_cache ? "  (may fit in a cache)" : "");
  const auto fixed = [](double value, int digits) { return fmt::format("{:.{}f}", value, digits); };
  fmt::print(kTableRow, measurement.first.tokens(), fixed(1e6 * measurement.seconds, 1),
             fixed(1e6 * floor.seconds(), 1), fixed(measurement.seconds / floor.seconds(), 2),
             floor.bound(), fixed(1e-9 * floor.bytes / measurement.seconds, 1),
             fixed(1e-12 * floor.flops / measurement.seconds, 3), measurement.first.experts_used(),
             check.rows, check.rows > 0 ? percent(check.worst_error) : "-", remarks);
  std::fflush(stdout);
}

void print_backends(std::span<const BackendStatus> backends) {
  print_line("version", version());
  for (const BackendStatus& backend : backends) {
    print_line(backend.name, backend.available ? fmt::format("works on {}: {}",
                                                             backend.device.str(), backend.detail)
                                               : fmt::format("not available: {}", backend.detail));
  }
  print_line("default", default_device().str());
}

void print_quantized_layer(const QuantizedLayer& layer, double done, bool with_head) {
  constexpr auto kRow = "{:>5} {:>5} {:>7} {:>7}  {}\n";
  if (with_head) fmt::print(kRow, "done", "layer", "error", "worst", "in");
  const auto share = [](double value, int digits) {
    return fmt::format("{:.{}f}%", 100 * value, digits);
  };
  fmt::print(kRow, share(done, 0), layer.layer, share(layer.error, 2), share(layer.worst_error, 2),
             layer.worst);
  std::fflush(stdout);
}

void print_quantized(const std::string& folder, double seconds) {
  fmt::print("wrote {} in {:.1f} s\n", folder, seconds);
}

void print_inspection(const Inspection& layer, bool with_head) {
  constexpr auto kRow = "{:>5} {:>7} {:>6} {:>6}  {:<9} {:>8}  {}\n";
  if (with_head)
    fmt::print(kRow, "layer", "experts", "hidden", "width", "format", "size", "shared expert");
  const auto size = [](const Contents& one) {
    return quantity(static_cast<double>(one.bytes), "B");
  };
  if (const auto& experts = layer.experts) {
    const auto& shared = layer.shared;
    fmt::print(kRow, layer.layer, experts->count, experts->hidden, experts->width, experts->format,
               size(*experts),
               shared ? fmt::format("{} wide, {}, {}", shared->width, shared->format, size(*shared))
                      : "-");
  } else {
    fmt::print(kRow, layer.layer, "?", "?", "?", "?", "?", "?");
  }
  for (const Finding& finding : layer.findings) {
    fmt::print("      {}: {}\n", finding.is_fault ? "FAULT" : "suspect", finding.text);
  }
  std::fflush(stdout);
}

void print_totals(std::span<const Inspection> layers) {
  std::size_t bytes = 0;
  std::int64_t faults = 0;
  std::int64_t findings = 0;
  for (const auto& [layer, experts, shared, found] : layers) {
    bytes += (experts ? experts->bytes : 0) + (shared ? shared->bytes : 0);
    faults += std::ranges::count_if(found, &Finding::is_fault);
    findings += std::ssize(found);
  }
  fmt::print("{} with {} of experts; {}, {} suspect\n", counted(std::ssize(layers), "layer"),
             quantity(static_cast<double>(bytes), "B"), counted(faults, "fault"),
             findings - faults);
}

}  // namespace expertile::cli
