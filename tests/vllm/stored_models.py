"""Small models of one layer, stored as each tool stores them, with only the experts quantised."""

import json

import torch
import transformers
from safetensors.torch import save_file

import expertile as et

HIDDEN, WIDTH, EXPERTS, TOP_K = 128, 192, 7, 3
SIZES = {
    "vocab_size": 64,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": TOP_K,
    "max_position_embeddings": 128,
    "initializer_range": HIDDEN**-0.5,
}
QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH}
FAMILIES = {
    "qwen3_moe": QWEN,
    "qwen2_moe": {**QWEN, "shared_expert_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": EXPERTS},
}
ENGINE_OPTIONS = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
}
NOT_EXPERTS = ["lm_head", "self_attn", "mlp.gate", "shared_expert"]


def compressed_tensors(format, activations):
    strategy, block = ("tensor_group", 16) if format == "nvfp4" else ("group", 32)
    weights = {"num_bits": 4, "type": "float", "strategy": strategy, "group_size": block}
    dynamic = {**weights, "dynamic": "local" if format == "nvfp4" else True}
    group = {"weights": weights, "input_activations": dynamic if activations else None}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{format}-pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], **group}},
        "ignore": [f"re:.*{name}" for name in NOT_EXPERTS],
    }


DIALECTS = {
    "modelopt": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "group_size": 16,
        "ignore": [f"*{name}*" for name in NOT_EXPERTS],
    },
    "nvfp4": compressed_tensors("nvfp4", activations=True),
    "nvfp4a16": compressed_tensors("nvfp4", activations=False),
    "mxfp4": compressed_tensors("mxfp4", activations=True),
    "mxfp4a16": compressed_tensors("mxfp4", activations=False),
    "gpt_oss": {"quant_method": "mxfp4"},
    "dense": None,
}


def rounded(weight, format):
    """Also gives `weight` the values that are stored."""
    quantized = et.quantize(weight, format)
    weight.copy_(quantized.dequantize())
    return quantized


def module_tensors(weight, dialect):
    if dialect == "dense":
        return {"weight": weight.copy_(weight.bfloat16()).bfloat16()}
    stored = rounded(weight, "mxfp4" if "mxfp4" in dialect else "nvfp4")
    scale, one = stored.global_scale, torch.tensor(1.0)
    if dialect == "modelopt":
        scales = {"weight_scale": stored.scales, "weight_scale_2": scale, "input_scale": one}
        return {"weight": stored.codes, **scales}
    tensors = {"weight_packed": stored.codes, "weight_scale": stored.scales}
    if "nvfp4" in dialect:
        tensors["weight_global_scale"] = 1 / scale[None]
    if dialect == "nvfp4":
        tensors["input_global_scale"] = one[None]
    return tensors


def expert_tensors(experts, dialect):
    if dialect == "gpt_oss":
        experts.gate_up_proj *= 4.5  # It then reaches the clamps.
        for name in ("gate_up_proj", "down_proj"):
            stored, bias = (
                rounded(getattr(experts, name).mT, "mxfp4"),
                getattr(experts, f"{name}_bias"),
            )
            yield f"{name}_blocks", stored.codes.unflatten(-1, (-1, 16))
            yield f"{name}_scales", stored.scales
            yield f"{name}_bias", bias.copy_(torch.randn_like(bias).bfloat16()).bfloat16()
        return
    gate, up = experts.gate_up_proj.chunk(2, dim=1)
    up *= 3  # The global scales of gate and up then differ widely.
    for name, stack in (("gate_proj", gate), ("up_proj", up), ("down_proj", experts.down_proj)):
        for expert, weight in enumerate(stack):
            for ending, tensor in module_tensors(weight, dialect).items():
                yield f"{expert}.{name}.{ending}", tensor


@torch.no_grad()
def save(folder, family, dialect):
    """Returns transformers' model, in float32, with the values that were stored."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family]})
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, experts_implementation="eager"
    )
    tensors = {name: each for name, each in model.state_dict().items() if ".experts." not in name}
    block = model.model.layers[0].mlp.float()
    for name, tensor in expert_tensors(block.experts, dialect):
        tensors[f"model.layers.0.mlp.experts.{name}"] = tensor.clone()
    save_file(tensors, folder / "model.safetensors")
    settings = {**model.config.to_dict(), "architectures": [type(model).__name__]}
    if DIALECTS[dialect]:
        settings["quantization_config"] = DIALECTS[dialect]
    (folder / "config.json").write_text(json.dumps(settings))
    return model.float().eval()
