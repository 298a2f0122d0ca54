#include "io/families.hpp"

#include <array>
#include <utility>

namespace expertile::io {
namespace {

constexpr ExpertNames kSingly{"experts.{}.gate_proj", "experts.{}.up_proj", "experts.{}.down_proj"};
constexpr ExpertNames kNumbered{"experts.{}.w1", "experts.{}.w3", "experts.{}.w2"};
constexpr ExpertNames kStacked{"experts.gate_proj", "experts.up_proj", "experts.down_proj"};
/// How transformers holds every family in memory, and saves it on request.
constexpr ExpertNames kFused{"experts.gate_up_proj", "", "experts.down_proj"};
constexpr ExpertNames kShared{"shared_experts.gate_proj", "shared_experts.up_proj",
                              "shared_experts.down_proj"};
constexpr ExpertNames kOneShared{"shared_expert.gate_proj", "shared_expert.up_proj",
                                 "shared_expert.down_proj"};

/// Many models have its MoE block. `scale` holds if their configuration names none.
Family like_deepseek_v3(std::string_view model_type, float scale) {
  return {
      .model_type = model_type,
      .experts_key = {"n_routed_experts", "num_local_experts"},
      .width_key = "moe_intermediate_size",
      .shared_count_key = "n_shared_experts",
      .routing = {.score = Score::kSigmoid, .renormalize = true, .scale = scale},
      .renormalize_key = "norm_topk_prob",
      .scale_key = "routed_scaling_factor",
      .always_groups = true,
      .layer_types = {"mlp_layer_types", {"sparse"}, {"dense"}},
      .first_moe_layer_key = "first_k_dense_replace",
      .fixed = {{"scoring_func", R"("sigmoid")"},
                {"topk_method", R"("noaux_tc")"},
                {"moe_layer_freq", "1"},
                {"mlp_bias", "false"}},
      .block = {"mlp"},
      .router = {"gate"},
      .experts = {kSingly, kFused, kStacked},
      .shared = {kShared},
      .selection_bias = {"gate.e_score_correction_bias"},
  };
}

/// With a gated shared expert. `renormalize` holds unless the configuration says otherwise.
Family like_qwen2(std::string_view model_type, bool renormalize,
                  std::vector<FixedOption> fixed = {}) {
  return {
      .model_type = model_type,
      .experts_key = {"num_experts"},
      .width_key = "moe_intermediate_size",
      .shared_width_key = "shared_expert_intermediate_size",
      .routing = {.renormalize = renormalize},
      .renormalize_key = "norm_topk_prob",
      .moe_layer_step_key = "decoder_sparse_step",
      .dense_layers_key = "mlp_only_layers",
      .fixed = std::move(fixed),
      .block = {"mlp"},
      .router = {"gate"},
      .experts = {kSingly, kFused, kStacked},
      .shared = {kOneShared},
      .shared_gate = "shared_expert_gate",
  };
}

}  // namespace

std::span<const Family> families() {
  static const std::array all{
      Family{
          .model_type = "qwen3_moe",
          .experts_key = {"num_experts", "num_local_experts"},
          .width_key = "moe_intermediate_size",
          .renormalize_key = "norm_topk_prob",
          .moe_layer_step_key = "decoder_sparse_step",
          .dense_layers_key = "mlp_only_layers",
          .block = {"mlp"},
          .router = {"gate"},
          .experts = {kSingly, kFused, kStacked},
      },
      Family{
          .model_type = "mixtral",
          .experts_key = {"num_local_experts", "num_experts"},
          .width_key = "intermediate_size",
          .routing = {.renormalize = true},
          .block = {"block_sparse_moe", "mlp"},
          .router = {"gate"},
          .experts = {kNumbered, kSingly, kFused, kStacked},
      },
      Family{
          .model_type = "deepseek_v2",
          .experts_key = {"n_routed_experts", "num_experts"},
          .width_key = "moe_intermediate_size",
          .shared_count_key = "n_shared_experts",
          .routing = {.group_rank = GroupRank::kMax},
          .scale_key = "routed_scaling_factor",
          .method_key = "topk_method",
          .first_moe_layer_key = "first_k_dense_replace",
          // transformers ignores the first three, so it is no guide to their other values.
          .fixed = {{"norm_topk_prob", "false"},
                    {"scoring_func", R"("softmax")"},
                    {"moe_layer_freq", "1"},
                    {"mlp_bias", "false"}},
          .block = {"mlp"},
          .router = {"gate"},
          .experts = {kSingly, kFused, kStacked},
          .shared = {kShared},
      },
      like_deepseek_v3("deepseek_v3", 2.5F),
      like_deepseek_v3("deepseek_v32", 2.5F),
      like_deepseek_v3("kimi_k2", 2.5F),
      like_deepseek_v3("glm4_moe", 1.0F),
      like_deepseek_v3("glm4_moe_lite", 1.8F),
      like_deepseek_v3("glm_moe_dsa", 2.5F),
      Family{
          .model_type = "minimax_m2",
          .experts_key = {"num_local_experts", "num_experts"},
          .width_key = "intermediate_size",
          .routing = {.score = Score::kSigmoid, .renormalize = true},
          .fixed = {{"scoring_func", R"("sigmoid")"}, {"use_routing_bias", "true"}},
          .block = {"block_sparse_moe", "mlp"},
          .router = {"gate"},
          .experts = {kNumbered, kSingly, kFused, kStacked},
          .selection_bias = {"e_score_correction_bias"},
      },
      Family{
          .model_type = "olmoe",
          .experts_key = {"num_experts", "num_local_experts"},
          .width_key = "intermediate_size",
          .renormalize_key = "norm_topk_prob",
          .block = {"mlp"},
          .router = {"gate"},
          .experts = {kSingly, kFused, kStacked},
      },
      Family{
          .model_type = "granitemoe",
          .experts_key = {"num_local_experts"},
          .width_key = "intermediate_size",
          // Its softmax over the chosen logits is the whole softmax, renormalised.
          .routing = {.renormalize = true},
          .block = {"block_sparse_moe"},
          .router = {"router.layer", "router"},
          .experts = {{"input_linear", "", "output_linear"}, kSingly, kFused, kStacked},
      },
      like_qwen2("qwen2_moe", false),
      like_qwen2("qwen3_next", true),
      like_qwen2("qwen3_5_moe_text", true, {{"norm_topk_prob", "true"}}),
      Family{
          .model_type = "deepseek_v4",
          .experts_key = {"n_routed_experts", "num_local_experts"},
          .width_key = "moe_intermediate_size",
          .shared_width_key = "moe_intermediate_size",
          .clamp = ClampedSwiglu{.limit = 10},
          .routing = {.score = Score::kSqrtSoftplus, .renormalize = true, .scale = 1.5F},
          .scale_key = "routed_scaling_factor",
          .layer_types = {"mlp_layer_types", {"moe"}, {}, "hash_moe"},
          .table_layers_key = "num_hash_layers",
          .table_layers = 3,
          .fixed = {{"scoring_func", R"("sqrtsoftplus")"},
                    {"topk_method", R"("noaux_tc")"},
                    {"norm_topk_prob", "true"},
                    {"n_shared_experts", "1"},
                    {"mlp_bias", "false"}},
          .block = {"ffn", "mlp"},
          .router = {"gate"},
          .experts = {kNumbered, kSingly, kFused, kStacked},
          .shared = {{"shared_experts.w1", "shared_experts.w3", "shared_experts.w2"}, kShared},
          .selection_bias = {"gate.bias", "gate.e_score_correction_bias"},
          .expert_table = "gate.tid2eid",
      },
      Family{
          .model_type = "gpt_oss",
          .experts_key = {"num_local_experts", "num_experts"},
          .width_key = "intermediate_size",
          .clamp = ClampedSwiglu{.limit = 7, .alpha = 1.702F, .beta = 1},
          .biases = true,
          .routing = {.renormalize = true},  // As for Granite.
          .block = {"mlp"},
          .router = {"router"},
          .experts = {{.gate = kFused.gate,
                       .up = "",
                       .down = kFused.down,
                       .interleaved = true,
                       .transposed = true},
                      kSingly},
          .logit_bias = "router.bias",
      },
      Family{
          .model_type = "llama4_text",
          .experts_key = {"num_local_experts"},
          .width_key = "intermediate_size",
          .shared_width_key = "intermediate_size",
          .weights_on_input = true,
          .routing = {.score = Score::kSigmoid},
          .moe_layers_key = "moe_layers",
          .moe_layer_step_key = "interleave_moe_layer_step",
          .block = {"feed_forward"},
          .router = {"router"},
          .experts = {{.gate = kFused.gate, .up = "", .down = kFused.down, .transposed = true},
                      kSingly},
          .shared = {kOneShared},
      },
      Family{
          .model_type = "nemotron_h",
          .experts_key = {"n_routed_experts", "num_local_experts"},
          .width_key = "moe_intermediate_size",
          .shared_width_key = "moe_shared_expert_intermediate_size",
          .activation_key = "mlp_hidden_act",
          .activation = Activation::kRelu2,
          .routing = {.score = Score::kSigmoid, .renormalize = true},
          .renormalize_key = "norm_topk_prob",
          .scale_key = "routed_scaling_factor",
          .always_groups = true,
          .layer_types = {"layers_block_type",
                          {"moe"},
                          {"mlp", "linear_attention", "full_attention", "mamba", "attention"}},
          .pattern_key = "hybrid_override_pattern",
          .fixed = {{"moe_latent_size", "null"}, {"n_shared_experts", "1"}, {"mlp_bias", "false"}},
          .block = {"mixer"},
          .router = {"gate"},
          .experts = {{"", kSingly.up, kSingly.down}, {"", kStacked.up, kStacked.down}},
          .shared = {{"", kShared.up, kShared.down}},
          .selection_bias = {"gate.e_score_correction_bias"},
      },
      Family{
          .model_type = "gemma4_text",
          .experts_key = {"num_experts"},
          .width_key = "moe_intermediate_size",
          .activation_key = "hidden_activation",
          .activation = Activation::kGegluTanh,
          .routing = {.renormalize = true},
          .top_k_key = "top_k_experts",
          .fixed = {{"enable_moe_block", "true"}},
          .block = {""},
          .parts = {"router", "experts"},
          .router = {"router.proj"},
          .experts = {kFused, kSingly, kStacked},
          .expert_scales = "router.per_expert_scale",
          .router_channel_weights = "router.scale",
          .expert_channel_weights = "pre_feedforward_layernorm_2.weight",
      },
  };
  return all;
}

}  // namespace expertile::io
