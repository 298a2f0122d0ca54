"""MXFP4, INT4 and FP8 checkpoints. Their own packages decode them, for a float64 model."""

import copy

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import expertile as et
from checkpoints import block_of, edit_json, row_errors, small_model, split_experts

HIDDEN, WIDTH = 256, 128
FILE = "model.safetensors"
FP8_CONFIG = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def wide_model(family="deepseek_v3", dtype=torch.bfloat16, width=WIDTH):
    widths = {"intermediate_size": width, "moe_intermediate_size": width}
    return small_model(family, dtype, hidden_size=HIDDEN, **widths)


def float64_block_of(model, tensors):
    """Layer 1 of a model like `model`, from a checkpoint's tensors, which are dense."""
    exact = type(model).from_pretrained(
        None,
        config=copy.deepcopy(model.config),
        state_dict={name: tensor.double() for name, tensor in tensors.items()},
        dtype=torch.float64,
        experts_implementation="eager",
    )
    return block_of(exact, 1).double()


def assert_matches(folder, block, device):
    """The CPU's float32 tokens show that no weight is rounded."""
    dtype, limit = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 8e-3)
    x = torch.randn(37, HIDDEN).to(dtype)
    y = et.MoE.from_checkpoint(folder, layer=1, device=device)(x.to(device))
    assert row_errors(y, block, x).max() < limit


def scheme(preset, targets="re:.*experts.*_proj$", **changes):
    result = preset_name_to_scheme(preset, [targets])
    result.weights = result.weights.model_copy(update=changes)
    result.input_activations = None
    return result


@torch.no_grad()
def calibrate(module):
    arguments = module.quantization_scheme.weights
    rows, columns = module.weight_scale.shape if module.weight_scale.dim() == 2 else (1, 1)
    blocks = module.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
    module.weight_scale.copy_(scales.view(module.weight_scale.shape))
    module.weight_zero_point.copy_(zeros.view(module.weight_scale.shape))


def save_compressed(model, folder, *schemes, ignore=()):
    model = copy.deepcopy(model)
    split_experts(model)
    groups = {f"group_{index}": one for index, one in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def decompressed(tensors):
    for name in [name for name in tensors if name.endswith(".weight_scale")]:
        module = name.removesuffix("_scale")
        scales = tensors.pop(name)
        codes = tensors.pop(module + "_packed", tensors.get(module))
        if codes.dtype == torch.int32:
            codes = unpack_from_int32(codes, 4, tensors.pop(module + "_shape"))
        elif codes.dtype == torch.uint8:
            codes = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1])
            scales = decompress_mx_scale(scales)
        scales = torch.atleast_2d(scales).double()[:, None, :, None]
        blocks = codes.double().unflatten(1, (scales.shape[2], -1)).unflatten(0, (len(scales), -1))
        tensors[module] = (blocks * scales).view(codes.shape)
    return tensors


@pytest.mark.parametrize(
    ("schemes", "dtype"),
    [
        ([scheme("MXFP4A16")], torch.bfloat16),
        ([scheme("W4A16", group_size=32)], torch.bfloat16),
        ([scheme("W4A16")], torch.float16),
        ([scheme("W4A16", strategy="channel", group_size=None)], torch.float32),
        ([scheme("FP8_BLOCK")], torch.bfloat16),
        ([scheme("FP8")], torch.bfloat16),
        (
            [
                scheme("MXFP4A16", r"re:.*\.experts\..*(gate|up)_proj$"),
                scheme("W4A16", r"re:.*\.experts\..*down_proj$"),
                scheme("FP8_BLOCK", "re:.*shared_experts.*_proj$"),
            ],
            torch.bfloat16,
        ),
    ],
    ids=["mxfp4", "kimi", "int4 fp16", "int4 by row", "fp8", "fp8 by tensor", "mixed"],
)
def test_compressed_tensors(tmp_path, device, schemes, dtype):
    model = wide_model(dtype=dtype)
    save_compressed(model, tmp_path, *schemes)
    block = float64_block_of(model, decompressed(load_file(tmp_path / FILE)))
    assert_matches(tmp_path, block, device)


def test_an_ignored_shared_expert_stays_dense(tmp_path, device):
    model = wide_model()
    save_compressed(model, tmp_path, scheme("W4A16", group_size=32), ignore=["re:.*shared_exp"])
    tensors = load_file(tmp_path / FILE)
    assert tensors["model.layers.1.mlp.shared_experts.up_proj.weight"].dtype == torch.bfloat16
    assert_matches(tmp_path, float64_block_of(model, decompressed(tensors)), device)


@pytest.mark.parametrize(
    ("schemes", "named"),
    [
        ([scheme("W4A16_ASYM")], "weight_zero_point is not implemented"),
        ([scheme("W8A16")], r"weight_packed has shape \[128, 64\], expected \[128, 32\]"),
        ([scheme("W4A16", group_size=16)], r"weight_scale has shape \[128, 16\]"),
        ([scheme("FP8_DYNAMIC")], r"weight_scale has shape \[128, 1\], expected \[1, 2\]"),
        ([scheme("FP8_BLOCK", block_structure=[64, 64])], r"block_structure is \[64,64\]"),
        (
            [
                scheme("MXFP4A16", r"re:.*experts\.[0-3]\."),
                scheme("W4A16", r"re:.*experts\.[4-7]\."),
            ],
            r"experts\.4\.gate_proj\.weight_packed is int4 with bfloat16 scales, expected mxfp4",
        ),
    ],
    ids=["zero points", "int8", "groups of 16", "fp8 by row", "fp8 64x64", "experts differ"],
)
def test_what_is_not_implemented_is_named(tmp_path, schemes, named):
    save_compressed(wide_model(), tmp_path, *schemes)
    with pytest.raises(et.CheckpointError, match=named):
        et.MoE.from_checkpoint(tmp_path, device="cpu")


def save_recoded(model, folder, recode, config, **options):
    """`recode(name, weight)` gives an expert's new tensors, and their worth. Returns the block."""
    model.save_pretrained(folder, **options)
    stored, dense = {}, load_file(folder / FILE)
    for name, tensor in dense.items():
        if "experts." in name and not name.endswith("bias"):
            tensors, dense[name] = recode(name, tensor)
            stored |= tensors
        else:
            stored[name] = tensor.clone()
    dense = {name: tensor.clone() for name, tensor in dense.items()}
    save_file(stored, folder / FILE)
    edit_json(folder / "config.json", quantization_config=config)
    return float64_block_of(model, dense)


def as_transformers_decodes(codes, scales):
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


@pytest.mark.parametrize("published_names", [True, False], ids=["published", "fused"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu], ids=str)
def test_deepseek_fp8(tmp_path, device, dtype, published_names):
    def recode(name, weight):
        quantized = et.quantize(weight, "fp8")
        codes = quantized.codes
        scales = (quantized.scales * (0.5 + torch.rand(quantized.scales.shape))).to(dtype)
        return {name: codes, name + "_scale_inv": scales}, as_transformers_decodes(codes, scales)

    options = {"save_original_format": published_names}
    block = save_recoded(wide_model(), tmp_path, recode, FP8_CONFIG, **options)
    assert_matches(tmp_path, block, device)


def test_fused_fp8_whose_halves_share_a_scale_is_refused(tmp_path):
    def recode(name, weight):
        quantized = et.quantize(weight, "fp8")
        return {name: quantized.codes, name + "_scale_inv": quantized.scales}, weight

    save_recoded(wide_model(width=64), tmp_path, recode, FP8_CONFIG, save_original_format=False)
    with pytest.raises(et.CheckpointError, match="has scales that gate and up share"):
        et.MoE.from_checkpoint(tmp_path, device="cpu")


@pytest.mark.parametrize("dtype", [torch.int8, torch.float4_e2m1fn_x2], ids=str)
def test_deepseek_v4_has_mxfp4_experts_beside_an_fp8_shared_one(tmp_path, device, dtype):
    def recode(name, weight):
        quantized = et.quantize(weight, "fp8" if "shared" in name else "mxfp4")
        if "shared" in name:
            codes, scales = quantized.codes, quantized.scales.to(torch.float8_e8m0fnu)
        else:
            codes, scales = quantized.codes.view(dtype), quantized.scales.view(torch.float8_e8m0fnu)
        tensors = {name: codes, name.removesuffix("weight") + "scale": scales}
        return tensors, as_transformers_decodes(codes, scales)

    config = FP8_CONFIG | {"scale_fmt": "ue8m0"}
    block = save_recoded(wide_model("deepseek_v4"), tmp_path, recode, config)
    assert_matches(tmp_path, block, device)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_modelopt_keeps_transposed_stacks_transposed(tmp_path, device, family):
    def recode(name, weight):
        quantized = et.quantize(weight.mT.flatten(0, 1))
        codes, scales, values = (
            tensor.unflatten(0, (len(weight), -1)).mT.contiguous()
            for tensor in (quantized.codes, quantized.scales, quantized.dequantize())
        )
        endings = {"": codes, "_weight_scale": scales, "_weight_scale_2": quantized.global_scale}
        endings["_input_scale"] = torch.ones(())
        return {name + ending: tensor for ending, tensor in endings.items()}, values

    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    assert_matches(tmp_path, save_recoded(wide_model(family), tmp_path, recode, config), device)


def test_gpt_oss(tmp_path, device):
    def recode(name, weight):
        quantized = et.quantize(weight.mT, "mxfp4")
        blocks, scales = quantized.codes.unflatten(-1, (-1, 16)), quantized.scales
        tensors = {name + "_blocks": blocks, name + "_scales": scales}
        return tensors, convert_moe_packed_tensors(blocks, scales)

    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    block = save_recoded(wide_model("gpt_oss", width=96), tmp_path, recode, config)
    assert_matches(tmp_path, block, device)

    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / FILE).items()}
    tensors["model.layers.1.mlp.experts.down_proj_scales"][5, 6, 1] = 255
    save_file(tensors, tmp_path / FILE)
    with pytest.raises(et.CheckpointError, match="down_proj_scales holds NaN in 1 of"):
        et.MoE.from_checkpoint(tmp_path, layer=1, device=device)
