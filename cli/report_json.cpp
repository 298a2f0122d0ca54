#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/report.hpp"

namespace expertile::cli {
namespace {

using Json = nlohmann::ordered_json;

void print(const Json& json) {
  // A path need not be UTF-8.
  fmt::print("{}\n", json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace));
}

Json json_of(const BackendStatus& backend) {
  return {{"name", backend.name},
          {"device", backend.device.str()},
          {"available", backend.available},
          {"detail", backend.detail}};
}

Json json_of(const Experts& experts, const ExpertWeights& weights) {
  return {{"count", experts.count()},
          {"width", experts.intermediate_size()},
          {"format", format_of(weights)}};
}

Json json_of(const Layer& layer) {
  const auto& shared = layer.moe.shared();
  return {
      {"source", layer.source},
      {"hidden", layer.hidden()},
      {"top_k", layer.moe.routing().top_k},
      {"experts", json_of(layer.moe.experts(), layer.weights.experts)},
      {"shared", shared && layer.weights.shared ? json_of(*shared, *layer.weights.shared) : Json()},
      {"build_seconds", layer.build_seconds}};
}

Json json_of(const Check& check) {
  if (check.rows == 0) return nullptr;
  return {{"passed", check.passed()},       {"rows", check.rows},
          {"not_finite", check.not_finite}, {"worst_error", check.worst_error},
          {"tolerance", check.tolerance},   {"near_ties", check.near_ties},
          {"misrouted", check.misrouted}};
}

Json json_of(const Result& result) {
  const Measurement& measurement = result.measurement;
  const Floor& floor = measurement.floor;
  return {{"tokens", measurement.first.tokens()},
          {"dtype", name_of(measurement.first.x.dtype())},
          {"seconds", measurement.seconds},
          {"rounds", measurement.rounds},
          {"calls_per_round", measurement.calls_per_round},
          {"may_fit_cache", measurement.may_fit_cache},
          {"floor",
           {{"seconds", floor.seconds()},
            {"bound", floor.bound()},
            {"bytes", floor.bytes},
            {"flops", floor.flops}}},
          {"check", json_of(result.check)},
          {"balance_loss", measurement.first.balance_loss},
          {"tokens_per_expert", measurement.first.tokens_per_expert}};
}

Json json_of(const QuantizedLayer& layer) {
  return {{"layer", layer.layer},
          {"error", layer.error},
          {"worst_error", layer.worst_error},
          {"worst", layer.worst}};
}

Json json_of(const std::optional<Contents>& contents) {
  if (!contents) return nullptr;
  return {{"count", contents->count},
          {"hidden", contents->hidden},
          {"width", contents->width},
          {"format", contents->format},
          {"bytes", contents->bytes}};
}

Json json_of(const Inspection& layer) {
  Json json{{"layer", layer.layer},
            {"experts", json_of(layer.experts)},
            {"shared", json_of(layer.shared)},
            {"faults", Json::array()},
            {"suspect", Json::array()}};
  for (const Finding& finding : layer.findings)
    json[finding.is_fault ? "faults" : "suspect"].push_back(finding.text);
  return json;
}

template <class T>
Json json_of(std::span<const T> items) {
  Json list = Json::array();
  for (const T& item : items) list.push_back(json_of(item));
  return list;
}

}  // namespace

void print_json(const Setup& setup, std::span<const Result> results) {
  print({{"version", version()},
         {"layer", json_of(setup.layer)},
         {"backend", json_of(setup.backend)},
         {"ceilings",
          {{"bytes_per_second", setup.ceilings.bytes_per_second},
           {"flops_per_second", setup.ceilings.flops},
           {"basis", setup.ceilings.basis}}},
         {"results", json_of(results)}});
}

void print_json(std::span<const BackendStatus> backends) {
  print({{"version", version()},
         {"backends", json_of(backends)},
         {"default", default_device().str()}});
}

void print_json(std::span<const QuantizedLayer> layers) {
  print({{"version", version()}, {"layers", json_of(layers)}});
}

void print_json(std::span<const Inspection> layers) {
  print({{"version", version()}, {"layers", json_of(layers)}});
}

}  // namespace expertile::cli
