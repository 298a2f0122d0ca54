"""Small checkpoints that transformers and compressed-tensors write, and what they should give."""

import copy
import json

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import nn

HIDDEN = 192
WIDTH = 80
EXPERTS = 8
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

SIZES = {
    "vocab_size": 32,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "initializer_range": HIDDEN**-0.5,
}
NARROW_EXPERTS = {"intermediate_size": 2 * WIDTH, "moe_intermediate_size": WIDTH}
LIKE_DEEPSEEK_V3 = {
    **NARROW_EXPERTS,
    "n_routed_experts": EXPERTS,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
}
LIKE_QWEN2 = {**NARROW_EXPERTS, "num_experts": EXPERTS, "shared_expert_intermediate_size": 96}
ONLY_ATTENTION = {"layer_types": ["full_attention"] * 2, "head_dim": 32}
FAMILIES = {
    "qwen3_moe": {**NARROW_EXPERTS, "num_experts": EXPERTS, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": EXPERTS},
    "deepseek_v2": {
        **NARROW_EXPERTS,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 2,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
    },
    "granitemoe": {"num_local_experts": EXPERTS},
    "deepseek_v3": LIKE_DEEPSEEK_V3,
    "deepseek_v32": LIKE_DEEPSEEK_V3,
    "glm4_moe": {**LIKE_DEEPSEEK_V3, "n_group": 1, "topk_group": 1},
    "glm4_moe_lite": LIKE_DEEPSEEK_V3,
    "glm_moe_dsa": LIKE_DEEPSEEK_V3,
    "kimi_linear": {
        **NARROW_EXPERTS,
        **ONLY_ATTENTION,
        "num_experts": EXPERTS,
        "num_expert_group": 4,
        "topk_group": 2,
        "kv_lora_rank": 16,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "minimax_m2": {"num_local_experts": EXPERTS},
    "olmoe": {"num_experts": EXPERTS},
    "qwen2_moe": LIKE_QWEN2,
    "qwen3_next": {**LIKE_QWEN2, **ONLY_ATTENTION},
    "qwen3_5_moe_text": {**LIKE_QWEN2, **ONLY_ATTENTION},
    "deepseek_v4": {
        "moe_intermediate_size": WIDTH,
        "n_routed_experts": EXPERTS,
        "mlp_layer_types": ["hash_moe", "moe"],
        "swiglu_limit": 1.5,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 16,
    },
    "gpt_oss": {"num_local_experts": EXPERTS, "initializer_range": 3 * HIDDEN**-0.5},
    "llama4_text": {"num_local_experts": EXPERTS, "intermediate_size_mlp": 2 * WIDTH},
    "nemotron_h": {
        **NARROW_EXPERTS,
        "n_routed_experts": EXPERTS,
        "moe_shared_expert_intermediate_size": 2 * WIDTH,
        "routed_scaling_factor": 2.5,
        "layers_block_type": ["full_attention", "moe"],
    },
    "gemma4_text": {
        **NARROW_EXPERTS,
        **ONLY_ATTENTION,
        "enable_moe_block": True,
        "num_experts": EXPERTS,
        "top_k_experts": 3,
        "hidden_size_per_layer_input": 0,
    },
}
FAMILIES["nemotron_h latent"] = {**FAMILIES["nemotron_h"], "moe_latent_size": 112}
NARROW = {"hidden_size": 32, "intermediate_size": 32}
# Models that take images too: the family of their language model, and their other half.
WITH_VISION = {
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {**NARROW, "depth": 1, "num_heads": 2, "out_hidden_size": HIDDEN},
    ),
    "llama4": (
        "llama4_text",
        {
            "num_hidden_layers": 1,
            "hidden_size": 32,
            "intermediate_size": 128,
            "projector_input_dim": 32,
            "projector_output_dim": 32,
            "vision_output_dim": 32,
        },
    ),
    "gemma4": ("gemma4_text", None),
    "kimi_k25": ("deepseek_v3", {**NARROW, "num_hidden_layers": 1, "num_attention_heads": 2}),
}


def small_model(family, dtype=torch.bfloat16, **options):
    """A family is a `model_type`, which a word may follow."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family.split()[0], **{**SIZES, **FAMILIES[family], **options}
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, experts_implementation="eager"
    )
    # transformers starts these as zeros or ones, which would hide their use.
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.normal_(std=0.1)
        elif name.endswith(("_proj_bias", "router.bias")):
            tensor.normal_()
        elif name.endswith(("router.scale", "per_expert_scale", "feedforward_layernorm_2.weight")):
            tensor.uniform_(0.5, 4)
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), EXPERTS).topk(tensor.shape[1]).indices)
    return model.eval()


def with_vision(whole, dtype=torch.bfloat16):
    family, vision = WITH_VISION[whole]
    config = transformers.AutoConfig.for_model(
        whole, text_config=small_model(family).config.to_dict(), vision_config=vision
    )
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()


def block_of(model, layer):
    """Gemma 4 has no such block: its router and experts belong to the layer."""
    modules = {name: part for name, part in model.named_modules() if "vision" not in name}
    layer = next(part for name, part in modules.items() if name.endswith(f"layers.{layer}"))
    if hasattr(layer, "experts"):
        return layer
    names = ("block_sparse_moe", "feed_forward", "mixer", "mlp")
    return next(getattr(layer, name) for name in names if hasattr(layer, name))


class GemmaBlock(nn.Module):
    """From the experts' input, which is normalised and weighted already, to their output."""

    def __init__(self, layer):
        super().__init__()
        self.router, self.experts = layer.router, layer.experts
        self.router.norm = nn.Identity()
        self.channel_weights = layer.pre_feedforward_layernorm_2.weight

    def forward(self, x):
        _, weights, ids = self.router(x[0] / self.channel_weights)
        return self.experts(x[0], ids, weights)


def float64_block(model, layer):
    block = copy.deepcopy(block_of(model, layer)).double()
    return GemmaBlock(block) if model.config.model_type == "gemma4_text" else block


def tokens(count=67, dtype=torch.bfloat16):
    return torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(1)).to(dtype)


@torch.no_grad()
def row_errors(y, block, x, *arguments):
    """How far each row of `y` is from what transformers' float64 `block` makes of `x`."""
    result = block(x.double().reshape(1, -1, x.shape[-1]), *arguments)
    expected = (result[0] if isinstance(result, tuple) else result).reshape(-1, x.shape[-1])
    return (y.cpu().double().reshape(expected.shape) - expected).norm(dim=1) / expected.norm(dim=1)


def edit_json(file, **changes):
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


def linear(weight, bias=None):
    module = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    module.weight = nn.Parameter(weight.detach().contiguous().clone())
    module.bias = None if bias is None else nn.Parameter(bias.detach().clone())
    return module


def stacks_of(experts):
    """Views of gate, if there is one, up and down: each as [E, N, K], with its biases or None."""
    kind = type(experts).__name__
    if kind == "NemotronHExperts":
        return [(experts.up_proj, None), (experts.down_proj, None)]
    both, down = experts.gate_up_proj, experts.down_proj
    if kind == "GptOssExperts":
        parts = [(both.mT[:, i::2], experts.gate_up_proj_bias[:, i::2]) for i in range(2)]
        return [*parts, (down.mT, experts.down_proj_bias)]
    if kind == "Llama4TextExperts":
        both, down = both.mT, down.mT
    width = down.shape[2]
    return [(both[:, :width], None), (both[:, width:], None), (down, None)]


def split_experts(model):
    """compressed-tensors quantises only nn.Linear, so its users give each expert its own."""
    numbered = model.config.model_type in ("mixtral", "minimax_m2", "deepseek_v4", "kimi_linear")
    for layer in range(model.config.num_hidden_layers):
        block = block_of(model, layer)
        if hasattr(block, "experts"):
            stacks = stacks_of(block.experts)
            names = (("w1", "w3", "w2") if numbered else PROJECTIONS)[-len(stacks) :]
            block.experts = nn.ModuleList(
                nn.ModuleDict(
                    (name, linear(weights[index], None if biases is None else biases[index]))
                    for name, (weights, biases) in zip(names, stacks, strict=True)
                )
                for index in range(len(stacks[0][0]))
            )


@torch.no_grad()
def calibrate(module):
    """Min-max scales. Gate and up get their own global scales, which differ."""
    blocks = module.weight.float().unflatten(1, (-1, 16))
    global_scale = generate_gparam(blocks.min(), blocks.max())
    scales, _ = calculate_qparams(
        blocks.amin(2), blocks.amax(2), module.quantization_scheme.weights, global_scale
    )
    module.weight_global_scale.copy_(global_scale)
    module.weight_scale.copy_(scales)


def exact_weight(module):
    if not hasattr(module, "weight_packed"):
        return module.weight.double()
    rows, pairs = module.weight_packed.shape
    codes = unpack_fp4_from_uint8(module.weight_packed, rows, 2 * pairs).double()
    scales = module.weight_scale.double().repeat_interleave(16, dim=1)
    return codes * scales / module.weight_global_scale.double()


@torch.no_grad()
def save_nvfp4(model, folder, layer, scheme="NVFP4A16", ignore=(), **save_options):
    """Saves `model` through compressed-tensors. Returns a float64 block with the stored weights."""
    expected = float64_block(model, layer)
    model = copy.deepcopy(model)
    split_experts(model)
    ignore = ["lm_head", "re:.*self_attn", "re:.*router", "re:.*shared_expert_gate", *ignore]
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=ignore)
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_global_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **save_options)
    compressor.update_config(folder)

    block = block_of(model, layer)
    for index, expert in enumerate(block.experts):
        for (stack, _), module in zip(stacks_of(expected.experts), expert.values(), strict=True):
            stack[index] = exact_weight(module)
    for name, module in block.named_modules():
        if name.startswith(("shared_expert", "fc")) and isinstance(module, nn.Linear):
            expected.get_submodule(name).weight.copy_(exact_weight(module))
    return expected
