"""Layers from checkpoints that other libraries wrote, against transformers' blocks in float64."""

import itertools
import json
import re

import pytest
import torch
from compressed_tensors.entrypoints.convert import convert_checkpoint
from compressed_tensors.entrypoints.convert.converters.moe_expert_packer import MoEExpertPacker
from safetensors.torch import load_file, save_file

import expertile as et
from checkpoints import (
    FAMILIES,
    HIDDEN,
    PROJECTIONS,
    WITH_VISION,
    block_of,
    edit_json,
    float64_block,
    row_errors,
    save_nvfp4,
    small_model,
    tokens,
    with_vision,
)

LIMITS = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-5}
every_family = pytest.mark.parametrize("family", FAMILIES)


def assert_matches(folder, block, device, layer=1, dtype=torch.bfloat16):
    moe = et.MoE.from_checkpoint(folder, layer=layer, device=device)
    x = tokens(dtype=dtype)
    y = moe(x.to(device))
    assert row_errors(y, block, x).max() < LIMITS[dtype]
    assert torch.equal(moe(x.to(device)), y)
    return moe


@every_family
@pytest.mark.parametrize("published_names", [True, False], ids=["published", "fused"])
def test_plain(tmp_path, device, family, published_names):
    model = small_model(family)
    model.save_pretrained(tmp_path, save_original_format=published_names)
    assert_matches(tmp_path, float64_block(model, 1), device)


def test_batch_invariant(tmp_path, device):
    small_model("mixtral").save_pretrained(tmp_path)
    moe = et.MoE.from_checkpoint(tmp_path, device=device, batch_invariant=True)
    x = torch.randn(3000, moe.hidden_size).to(device, torch.bfloat16)
    assert torch.equal(moe(x)[:20], torch.cat([moe(row) for row in x[:20].split(1)]))


def test_float16(tmp_path, device):
    model = small_model("mixtral", torch.float16)
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, float64_block(model, 1), device, dtype=torch.float16)


@every_family
def test_float32(tmp_path, family):
    model = small_model(family, torch.float32)
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, float64_block(model, 1), "cpu", dtype=torch.float32)


@every_family
@pytest.mark.parametrize("scheme", ["NVFP4A16", "NVFP4"])
def test_compressed_tensors(tmp_path, device, family, scheme):
    block = save_nvfp4(small_model(family), tmp_path, 1, scheme, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert_matches(tmp_path, block, device)
    assert_matches(tmp_path, block, device, dtype=torch.float16)


def test_nvfp4_is_decoded_exactly(tmp_path):
    block = save_nvfp4(small_model("deepseek_v2"), tmp_path, 1)
    assert_matches(tmp_path, block, "cpu", dtype=torch.float32)


@pytest.mark.parametrize(
    "ignored", ["re:.*shared_experts", r"re:.*\.experts\.", "re:.*down_proj", r"re:.*layers\.1\."]
)
def test_ignored_modules_stay_dense(tmp_path, device, ignored):
    block = save_nvfp4(small_model("deepseek_v2"), tmp_path, 1, ignore=[ignored])
    assert_matches(tmp_path, block, device)


def test_one_ignored_expert_is_refused_by_name(tmp_path):
    save_nvfp4(small_model("qwen3_moe"), tmp_path, 1, ignore=[r"re:.*experts\.5\."])
    with pytest.raises(et.CheckpointError, match=r"experts\.5\.gate_proj\.weight is BF16"):
        et.MoE.from_checkpoint(tmp_path, device="cpu")


@pytest.mark.parametrize("fuse", [True, False])
def test_experts_stacked_by_compressed_tensors(tmp_path, device, fuse):
    singly, stacked = tmp_path / "singly", tmp_path / "stacked"
    block = save_nvfp4(small_model("qwen3_moe"), singly, 1)
    packer = MoEExpertPacker.from_pretrained(singly, fuse_gate_up=fuse)
    convert_checkpoint(singly, stacked, packer, device="cpu")
    assert not any(".experts.0." in name for name in load_file(stacked / "model.safetensors"))
    assert_matches(stacked, block, device)


@every_family
def test_modelopt_names(tmp_path, device, family):
    """The same codes as ModelOpt stores them: other names, and a global scale that multiplies."""
    block = save_nvfp4(small_model(family), tmp_path, 1)
    tensors = {}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        if name.endswith("_global_scale"):
            tensors[name.replace("_global_scale", "_scale_2")] = 1 / tensor[0]
        else:
            tensors[name.removesuffix("_packed")] = tensor
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config=None)
    side_file = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(side_file))
    assert_matches(tmp_path, block, device)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3", "granitemoe"])
@torch.no_grad()
def test_modelopt_export(tmp_path, device, family):
    pytest.importorskip("modelopt", reason="nvidia-modelopt is optional")
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint

    small_model(family).save_pretrained(tmp_path / "plain")
    model = type(small_model(family)).from_pretrained(
        tmp_path / "plain", experts_implementation="eager"
    )
    expected = float64_block(model, 1)
    prompt = torch.arange(32)[None]
    quantization.quantize(model, quantization.NVFP4_DEFAULT_CFG, lambda model: model(prompt))
    export_hf_checkpoint(model, export_dir=tmp_path / "nvfp4")

    def decoded(module):
        shape = (module.weight.shape[0], 2 * module.weight.shape[1])
        return quantization.qtensor.NVFP4QTensor(shape, torch.float32, module.weight).dequantize(
            scale=module.weight_scale, double_scale=module.weight_scale_2, block_sizes={-1: 16}
        )

    block = block_of(model, 1)
    for index in range(len(expected.experts.down_proj)):
        expert = getattr(block.experts, str(index))
        gate, up, down = (decoded(getattr(expert, name)) for name in PROJECTIONS)
        expected.experts.gate_up_proj[index] = torch.cat([gate, up])
        expected.experts.down_proj[index] = down
    if hasattr(block, "shared_experts"):
        for name in PROJECTIONS:
            stored = decoded(getattr(block.shared_experts, name))
            getattr(expected.shared_experts, name).weight.copy_(stored)
    assert_matches(tmp_path / "nvfp4", expected, device)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("deepseek_v2", {"routed_scaling_factor": 2.5, "n_group": 4, "topk_group": 2}),
        (
            "deepseek_v2",
            {
                "routed_scaling_factor": 16.0,
                "topk_method": "group_limited_greedy",
                "n_group": 4,
                "topk_group": 2,
            },
        ),
        ("deepseek_v2", {"n_shared_experts": 0}),
        ("deepseek_v3", {"norm_topk_prob": False, "routed_scaling_factor": 2.827}),
        ("deepseek_v3", {"norm_topk_prob": None}),
        ("mixtral", {"hidden_act": "gelu"}),
        ("qwen2_moe", {"norm_topk_prob": True}),
        ("nemotron_h", {"n_group": 4, "topk_group": 2}),
    ],
    ids=[
        "unnormalised",
        "greedy ignores groups",
        "groups",
        "no shared expert",
        "plain sigmoids",
        "null is false",
        "gelu",
        "renormalised",
        "groups with no gate",
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_options(tmp_path, device, family, options):
    model = small_model(family, **options)
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, float64_block(model, 1), device)


@pytest.mark.parametrize(
    ("family", "options", "first"),
    [
        ("mixtral", {}, 0),
        ("deepseek_v2", {}, 1),
        ("llama4_text", {"interleave_moe_layer_step": 2}, 1),
        (
            "nemotron_h",
            {"num_hidden_layers": 3, "layers_block_type": ["full_attention", "mlp", "moe"]},
            2,
        ),
        (
            "glm4_moe_lite",
            {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "dense", "sparse"]},
            2,
        ),
        (
            "qwen3_moe",
            {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
            3,
        ),
    ],
)
def test_the_default_layer_is_the_first_with_experts(tmp_path, family, options, first):
    model = small_model(family, **options)
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, float64_block(model, first), "cpu", layer=None)
    for dense in range(first):
        with pytest.raises(et.CheckpointError, match=f"layer {dense} is dense"):
            et.MoE.from_checkpoint(tmp_path, layer=dense, device="cpu")


def test_kimi_k2_is_deepseek_v3_by_another_name(tmp_path):
    model = small_model("deepseek_v3")
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", model_type="kimi_k2")
    assert_matches(tmp_path, float64_block(model, 1), "cpu")


@torch.no_grad()
def save_kimi_k3(folder):
    """transformers has only its forerunner, whose router and shared expert are the same."""
    latent, width = 96, 64
    model = small_model("kimi_linear", moe_intermediate_size=width, num_shared_experts=2)
    block = block_of(model, 1)
    count = len(block.gate.weight)
    tensors = {name: each for name, each in block.state_dict().items() if name[:8] != "experts."}
    for name, shape in (("down_proj", (latent, HIDDEN)), ("up_proj", (HIDDEN, latent))):
        tensors[f"routed_expert_{name}.weight"] = torch.randn(shape).bfloat16() / shape[1] ** 0.5
    tensors["routed_expert_norm.weight"] = torch.randn(latent).bfloat16()
    exact = {name: tensor.double() for name, tensor in tensors.items()}
    for expert, name in itertools.product(range(count), ("w1", "w3", "w2")):
        shape = (latent, width) if name == "w2" else (width, latent)
        stored = et.quantize(torch.randn(shape) / shape[1] ** 0.5, "mxfp4")
        module = f"experts.{expert}.{name}"
        tensors[f"{module}.weight_packed"] = stored.codes
        tensors[f"{module}.weight_scale"] = stored.scales
        exact[f"{module}.weight"] = stored.dequantize().double()
    prefix = "language_model.model.layers.1.block_sparse_moe."
    save_file({prefix + name: each for name, each in tensors.items()}, folder / "model.safetensors")
    text = model.config.to_dict() | {
        "mlp_layer_types": None,
        "first_k_dense_replace": 1,
        "hidden_act": "situ",
        "activation_situ_beta": 1.5,
        "activation_situ_linear_beta": 2.5,
        "routed_expert_hidden_size": latent,
        "latent_moe_use_norm": True,
        "rms_norm_eps": 0.01,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "mxfp4-pack-quantized",
        },
    }
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k3", "text_config": text}))

    def expert(x, module, names):
        gate, up, down = (exact[f"{module}.{name}.weight"] for name in names)
        g, u = x @ gate.T, x @ up.T
        return 1.5 * (g / 1.5).tanh() * g.sigmoid() * 2.5 * (u / 2.5).tanh() @ down.T

    def expected(x):
        _, weights, ids = block.gate(x)
        inner = x[0] @ exact["routed_expert_down_proj.weight"].T
        each = torch.stack(
            [expert(inner, f"experts.{e}", ("w1", "w3", "w2")) for e in range(count)]
        )
        total = (each[ids, torch.arange(len(ids))[:, None]] * weights[..., None]).sum(1)
        normalized = torch.rms_norm(total, [latent], exact["routed_expert_norm.weight"], 0.01)
        routed = normalized @ exact["routed_expert_up_proj.weight"].T
        return routed + expert(x[0], "shared_experts", PROJECTIONS)

    return expected


def test_kimi_k3(tmp_path, device):
    expected = save_kimi_k3(tmp_path)
    moe = assert_matches(tmp_path, expected, device, layer=None)
    assert (moe.hidden_size, moe.experts.hidden_size) == (HIDDEN, 96)
    assert_matches(tmp_path, expected, "cpu", dtype=torch.float32)


@pytest.mark.parametrize(
    ("family", "layer", "published"),
    [
        ("nemotron_h", 1, {"layers_block_type": None, "hybrid_override_pattern": "ME"}),
        ("llama4_text", 0, {"moe_layers": None}),
        ("deepseek_v4", 1, {"mlp_layer_types": None, "num_hash_layers": 1}),
    ],
)
def test_published_configurations_name_their_layers_otherwise(tmp_path, family, layer, published):
    model = small_model(family)
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **published)
    assert_matches(tmp_path, float64_block(model, layer), "cpu", layer)


@pytest.mark.parametrize("whole", WITH_VISION)
def test_a_language_model_inside_a_larger_one(tmp_path, whole):
    model = with_vision(whole)
    text = small_model(WITH_VISION[whole][0])
    block_of(model, 1).load_state_dict(block_of(text, 1).state_dict())
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, float64_block(text, 1), "cpu")


def test_deepseek_v4_takes_its_first_layers_experts_from_a_table(tmp_path, device):
    model = small_model("deepseek_v4")
    model.save_pretrained(tmp_path)
    moe = et.MoE.from_checkpoint(tmp_path, device=device)
    x = tokens()
    token_ids = torch.randint(model.config.vocab_size, (len(x),))
    y = moe(x.to(device), token_ids=token_ids.to(device))
    assert row_errors(y, float64_block(model, 0), x, token_ids).max() < LIMITS[x.dtype]

    block_of(model, 0).gate.tid2eid[5, 1] = 8
    model.save_pretrained(tmp_path)
    with pytest.raises(et.CheckpointError, match="tid2eid holds 8, expected 0 to 7"):
        et.MoE.from_checkpoint(tmp_path, device=device)


@torch.no_grad()
def test_gemma_4_layer_takes_the_place_of_router_and_experts(tmp_path):
    model = small_model("gemma4_text", torch.float32)
    model.save_pretrained(tmp_path)
    layer, seen = block_of(model, 1), []
    layer.experts.register_forward_hook(lambda _, inputs, y: seen.extend([inputs[0], y]))
    model(torch.arange(32)[None])
    moe = et.MoE.from_checkpoint(tmp_path, layer=1, device="cpu")
    assert (moe(seen[0]) - seen[1]).norm() < 1e-5 * seen[1].norm()

    layer.pre_feedforward_layernorm_2.weight[3] = 0
    model.save_pretrained(tmp_path)
    with pytest.raises(et.CheckpointError, match=r"layernorm_2\.weight holds a zero"):
        et.MoE.from_checkpoint(tmp_path, layer=1, device="cpu")


def test_with_fp8_a_dense_shared_expert_runs_exactly(tmp_path, cuda):
    block = save_nvfp4(small_model("qwen2_moe"), tmp_path, 1, ignore=["re:.*shared_expert"])
    moe = et.MoE.from_checkpoint(tmp_path, layer=1, device=cuda, activations="fp8")
    assert row_errors(moe(tokens().to(cuda)), block, tokens()).mean() < 0.05


def test_small_float16_weights_are_quantised_as_finely_as_float32_ones(tmp_path, device):
    model = small_model("qwen3_moe", torch.float16)
    stored = block_of(model, 1).experts.requires_grad_(False)
    for weight in stored.parameters():
        weight.normal_(std=0.002)
    model.save_pretrained(tmp_path)
    weights = (*stored.gate_up_proj.chunk(2, dim=1), stored.down_proj)
    expected = et.Experts(*(et.quantize(weight.float().to(device)) for weight in weights))
    experts = et.Experts.from_checkpoint(tmp_path, layer=1, device=device, quantize="nvfp4")
    x = tokens().to(device)
    choices = et.route(x[:, : experts.count], et.Routing(top_k=2))
    assert expected(x, *choices).any()
    assert torch.equal(experts(x, *choices), expected(x, *choices))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_words_of_int8_are_not_decoded_as_int4(tmp_path, dtype):
    tensors = {}
    for module, columns in (("int4", 256), ("int8", 128)):
        tensors[f"{module}.weight_packed"] = torch.zeros(8, 32, dtype=torch.int32)
        tensors[f"{module}.weight_scale"] = torch.ones(8, 1)
        tensors[f"{module}.weight_shape"] = torch.tensor([8, columns], dtype=dtype)
    save_file(tensors, tmp_path / "model.safetensors")
    checkpoint = et._core.Checkpoint(tmp_path)
    assert torch.equal(checkpoint.read("int4.weight"), torch.full((8, 256), -8.0))
    with pytest.raises(et.CheckpointError, match="weight_shape gives 128 columns, expected 256"):
        checkpoint.read("int8.weight")


def test_a_model_saved_without_its_head(tmp_path):
    model = small_model("granitemoe")
    model.base_model.save_pretrained(tmp_path)
    assert_matches(tmp_path, float64_block(model, 1), "cpu")


def test_the_layer_outlives_its_files(tmp_path, device):
    model = small_model("qwen3_moe")
    model.save_pretrained(tmp_path)
    moe = assert_matches(tmp_path, float64_block(model, 1), device)
    before = moe(tokens().to(device))
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert torch.equal(moe(tokens().to(device)), before)


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("deepseek_v2", {"mlp_bias": True}, "mlp_bias is true"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func is "softmax"'),
        ("mixtral", {"hidden_act": "relu2"}, 'hidden_act is "relu2"'),
        ("deepseek_v4", {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ("deepseek_v4", {"swiglu_limit": 0.0}, "swiglu_limit is 0"),
        ("kimi_linear", {"moe_router_activation_func": "softmax"}, 'func is "softmax"'),
        ("gemma4_text", {"enable_moe_block": False}, "enable_moe_block is false"),
    ],
)
def test_an_option_that_is_not_implemented_is_named(tmp_path, family, options, named):
    small_model(family, **options).save_pretrained(tmp_path)
    with pytest.raises(et.CheckpointError, match=named):
        et.MoE.from_checkpoint(tmp_path, device="cpu")


def test_a_bad_scale_names_file_and_tensor(tmp_path):
    save_nvfp4(small_model("mixtral"), tmp_path, 1, max_shard_size="100KB")
    name = "model.layers.1.block_sparse_moe.experts.6.w3.weight_global_scale"
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    shard = tmp_path / index["weight_map"][name]
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    save_file({**tensors, name: torch.tensor([torch.inf])}, shard)
    with pytest.raises(et.CheckpointError, match=re.escape(f"{shard}: tensor {name} holds inf")):
        et.MoE.from_checkpoint(tmp_path, layer=1, device="cpu")
