#include "cuda/projection.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cuda/gemm/tiles.hpp"
#include "cuda/type_name.hpp"
#include "tile/formula.hpp"

namespace expertile::cuda {

jit::KernelSource GemmSpec::source() const {
  const bool fp8 = weights.format.to_fp8;
  const auto instance = [&](std::string_view name, std::string_view token_source,
                            std::string epilogue) {
    if (biased) epilogue = fmt::format("Biased<{}, {}>", epilogue, weights.rows);
    if (fp8 || weighs_tokens) epilogue = fmt::format("Rescaled<{}>", epilogue);
    return jit::KernelSource{
        name, "device/layer/projection.cuh",
        fmt::format("Gemm<Projection<{}, {}, {}, {}, {}, {}>>", source_of(config), weights.rows,
                    weights.k, unit_type(weights.format, dtype), token_source, epilogue),
        activation == nullptr ? "" : activation->cuda_struct("Activation")};
  };
  const std::string_view type = type_name(dtype);
  switch (role) {
    case GemmRole::kGateUp:
      // Activations that are about to be rounded to fp8 need only bfloat16's range.
      return instance(
          "gate_up", "GatheredTokens",
          fp8 ? fmt::format("StoreActivatedRows<BFloat16, Activation, {}>", weights.rows)
              : fmt::format("StoreActivated<{}, Activation, {}>", type, weights.rows));
    case GemmRole::kDown:
      return instance("down", fp8 ? "OrderedTokens" : "TiledTokens",
                      fmt::format("StoreRows<{}>", type));
    case GemmRole::kLogits:
      break;
  }
  return instance("logits", "GatheredTokens", "StoreRows<float>");
}

Gemm::Gemm(const jit::Gpu& gpu, const GemmSpec& spec)
    : spec_(spec),
      kernel_(gpu, spec.source()),
      resident_blocks_(gpu.facts().multiprocessors * spec.config.blocks_per_sm /
                       spec.config.cluster() * spec.config.cluster()) {}

void Gemm::operator()(const device::GemmParams& params, Stream stream) const {
  const device::Schedule::Routed& routed = params.schedule.routed;
  const device::SpanRule rule = spec_.config.span_rule();
  const std::int64_t spans =
      params.schedule.common.spans(rule) +
      (routed.spans == nullptr ? routed.slots : rule.most_spans(routed.slots, routed.ids.experts));
  const std::int64_t tiles = spans * params.columns.tiles(spec_.config.rows());
  kernel_(gemm_launch(spec_.config, spec_.weights.format,
                      std::min<std::int64_t>(tiles, resident_blocks_)),
          params, stream);
}

}  // namespace expertile::cuda
