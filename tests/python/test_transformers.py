"""Whole models under transformers, against the same values run by transformers alone."""

import pytest
import torch
import transformers
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from safetensors.torch import load_file, save_file

import expertile as et
from checkpoints import (
    FAMILIES,
    SIZES,
    WITH_VISION,
    block_of,
    edit_json,
    save_nvfp4,
    small_model,
    with_vision,
)
from expertile.transformers import from_pretrained
from test_checkpoint_formats import decompressed, save_compressed, scheme, wide_model

PROMPT = torch.arange(4, 28).reshape(2, 12)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def dtype_for(device):
    return torch.float32 if device == "cpu" else torch.bfloat16


def assert_agrees(model, exact):
    """In 16 bits transformers' own rounding reroutes some tokens, so most are compared."""
    found, expected = model(PROMPT.to(model.device)).logits.cpu().float(), exact(PROMPT).logits
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 1e-4 if model.dtype == torch.float32 else errors.median() < 2e-2


def generated(model, **options):
    return model.generate(PROMPT.to(model.device), max_new_tokens=4, do_sample=False, **options)


def experts_of(model):
    return [each.layer for each in model.modules() if isinstance(each, et.torch.Module)]


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def decompress(folder):
    """Rewrites an NVFP4 checkpoint of compressed-tensors as a float32 one."""

    def decode(tensors):
        for module in [name[:-7] for name in tensors if name.endswith("weight_packed")]:
            codes = tensors.pop(f"{module}_packed")
            values = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1]).float()
            scales = tensors.pop(f"{module}_scale").float().repeat_interleave(16, dim=1)
            tensors[module] = values * scales / tensors.pop(f"{module}_global_scale")
            tensors.pop(module.replace("weight", "input_global_scale"), None)

    edit_tensors(folder, decode)
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    config.save_pretrained(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tmp_path, family):
    small_model(family).save_pretrained(tmp_path)
    exact = stock(tmp_path)
    assert_agrees(from_pretrained(tmp_path, device="cpu", dtype=torch.float32), exact)
    if family == "llama4_text":  # transformers offers no choice for its experts.
        return
    model = stock(tmp_path)
    model.set_experts_implementation("expertile")
    assert_agrees(model, exact)
    assert any(hasattr(each, "_expertile") for each in model.modules())


@pytest.mark.parametrize("whole", WITH_VISION)
def test_a_model_that_takes_images_too(tmp_path, whole):
    exact = with_vision(whole, torch.float32)
    exact.save_pretrained(tmp_path)
    assert_agrees(from_pretrained(tmp_path, device="cpu", dtype=torch.float32), exact)


def test_names_that_transformers_does_not_know(tmp_path):
    exact = small_model("deepseek_v3", torch.float32)
    exact.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", model_type="kimi_k2", auto_map={"AutoConfig": "own.Config"})
    assert_agrees(from_pretrained(tmp_path, device="cpu"), exact)
    edit_json(tmp_path / "config.json", model_type="newer", text_config=exact.config.to_dict())
    with pytest.raises(et.CheckpointError, match="transformers has no language model newer"):
        from_pretrained(tmp_path, device="cpu")


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_nvfp4_checkpoint(tmp_path, family, device):
    """DeepSeek's has a dense layer and a shared expert, which are quantised too."""
    save_nvfp4(small_model(family), tmp_path, 1, scheme="NVFP4")
    model = from_pretrained(tmp_path, device=device, dtype=dtype_for(device))
    assert not [name for name, _ in model.named_parameters() if ".experts." in name]
    decompress(tmp_path)
    exact = stock(tmp_path)
    assert_agrees(model, exact)
    tokens = generated(model)
    assert tokens.shape == (2, 16)
    assert device != "cpu" or torch.equal(tokens, generated(exact))


def test_mixed_formats_within_and_beside_the_experts(tmp_path):
    model = wide_model("qwen3_moe")
    schemes = (
        scheme("MXFP4A16", r"re:.*\.experts\..*(gate|up)_proj$"),
        scheme("W4A16", r"re:.*(experts\..*down|q)_proj$", group_size=32),
        scheme("FP8_BLOCK", "re:.*[ko]_proj$"),
        scheme("MXFP4A16", "re:.*v_proj$"),
    )
    save_compressed(model, tmp_path, *schemes)
    values = decompressed(load_file(tmp_path / "model.safetensors"))
    exact = type(model).from_pretrained(
        None, config=model.config, state_dict=values, dtype=torch.float32
    )
    assert_agrees(from_pretrained(tmp_path, device="cpu", dtype=torch.float32), exact)


def test_gpt_oss_as_it_is_published(tmp_path, device):
    small_model("gpt_oss", intermediate_size=96).save_pretrained(tmp_path)
    exact = stock(tmp_path)

    def encode(tensors):
        for name, weight in exact.named_parameters():
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                stored = et.quantize(tensors.pop(name).mT, "mxfp4")
                tensors[f"{name}_blocks"] = stored.codes.unflatten(-1, (-1, 16))
                tensors[f"{name}_scales"] = stored.scales
                weight.copy_(stored.dequantize().mT)

    edit_tensors(tmp_path, encode)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    model = from_pretrained(tmp_path, device=device, dtype=dtype_for(device))
    assert generated(model).shape == (2, 16)
    if device == "cpu":  # Its large weights magnify the rounding of bfloat16.
        assert_agrees(model, exact)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_quantising_while_loading(tmp_path, format, device):
    small_model("qwen3_moe", moe_intermediate_size=128, hidden_size=256).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, format, device=device, dtype=dtype_for(device))
    exact = stock(tmp_path)
    for layer, experts in enumerate(experts_of(model)):
        dense = block_of(exact, layer).experts
        for weight in (*dense.gate_up_proj.chunk(2, dim=1), dense.down_proj):
            weight.copy_(et.quantize(weight.bfloat16(), format).dequantize())
        assert experts.weight_bytes < 0.6 * 3 * dense.down_proj.numel()
    assert_agrees(model, exact)


def test_experts_in_host_memory(tmp_path, device):
    small_model("deepseek_v3").save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, device=device, experts_device="cpu")
    assert (model.device.type, model.dtype) == (device, torch.bfloat16)
    assert [experts.device for experts in experts_of(model)] == ["cpu"]
    assert_agrees(model, stock(tmp_path))
    assert generated(model).shape == (2, 16)


def test_the_implementation_by_name(tmp_path, device):
    small_model("qwen3_moe").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=dtype_for(device), experts_implementation="expertile"
    )
    assert_agrees(model.to(device), stock(tmp_path))
    assert generated(model).shape == (2, 16)


def test_the_implementation_follows_its_parameters():
    model, exact = (small_model("qwen3_moe", torch.float32) for _ in range(2))
    model.set_experts_implementation("expertile")
    model(PROMPT)
    packed = block_of(model, 1).experts._expertile
    for each in (model, exact):
        block_of(each, 0).experts.down_proj.mul_(-3)
    assert_agrees(model, exact)
    assert block_of(model, 1).experts._expertile is packed


def test_an_unknown_activation_is_refused():
    model = small_model("qwen3_moe", hidden_act="mish")
    model.set_experts_implementation("expertile")
    with pytest.raises(ValueError, match=r"activation of Qwen3MoeExperts \(Mish.* not implemented"):
        model(PROMPT)


@pytest.mark.parametrize("packed", ["by name", "when loaded"])
def test_compiling_a_whole_model(tmp_path, packed):
    small_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    if packed == "by name":
        model = stock(tmp_path)
        model.set_experts_implementation("expertile")
        model(PROMPT)
    else:
        model = from_pretrained(tmp_path, device="cpu", dtype=torch.float32)
    assert_agrees(torch.compile(model, fullgraph=True, backend="eager"), stock(tmp_path))


def test_generation_settings_and_tied_embeddings_are_loaded(tmp_path):
    saved = small_model("qwen3_moe", tie_word_embeddings=True)
    saved.generation_config.repetition_penalty = 1.25
    saved.save_pretrained(tmp_path, max_shard_size="300KB")
    model = from_pretrained(str(tmp_path), device="cpu", dtype=torch.float32)
    assert model.generation_config.repetition_penalty == 1.25
    assert_agrees(model, stock(tmp_path))
    with pytest.raises(ValueError, match="expertile and is not serializable"):
        model.save_pretrained(tmp_path / "again")


DENSE = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda all: all.pop("model.norm.weight"), "tensor model.norm.weight is missing"),
        (lambda all: all.pop(f"{DENSE}.weight_packed"), f"tensor {DENSE}.weight is missing"),
        (lambda all: all.pop(f"{DENSE}.weight_scale"), f"tensor {DENSE}.weight_scale is missing"),
        (lambda all: all.update({"model.norm.weight": torch.ones(1)}), r"has shape \[1\]"),
        (
            lambda all: all.update({f"{DENSE}.pre_quant_scale": torch.ones(SIZES["hidden_size"])}),
            "pre_quant_scale is not implemented",
        ),
    ],
)
def test_damaged_checkpoints(tmp_path, edit, message):
    save_nvfp4(small_model("deepseek_v3"), tmp_path, 1)
    edit_tensors(tmp_path, edit)
    with pytest.raises(et.CheckpointError, match=message):
        from_pretrained(tmp_path, device="cpu")


def test_bad_arguments(tmp_path):
    with pytest.raises(et.CheckpointError, match="absent"):
        from_pretrained(str(tmp_path / "absent"))
    small_model("qwen3_moe").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="nvfp5"):
        from_pretrained(tmp_path, "nvfp5", device="cpu")
    with pytest.raises(ValueError, match="split is 'rows'"):
        from_pretrained(tmp_path, split="rows")
    with pytest.raises(TypeError, match="expected device and experts_device"):
        from_pretrained(tmp_path, device_map="auto")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(et.CheckpointError, match="awq"):
        from_pretrained(tmp_path, device="cpu")
