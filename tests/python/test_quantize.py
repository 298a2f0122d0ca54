import pytest
import torch
from compressed_tensors.compressors import (
    FloatQuantizationCompressor,
    MXFP4PackedCompressor,
    NVFP4PackedCompressor,
    PackedQuantizationCompressor,
)
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import expertile as et

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def compress(weight):
    """One matrix through compressed-tensors, as a min-max observer drives it."""
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    low, high = weight.unflatten(-1, (-1, 16)).aminmax(dim=-1)
    factor = generate_gparam(low.min().reshape(1), high.max().reshape(1))
    scale, _ = calculate_qparams(low, high, scheme.weights, global_scale=factor)
    state = {"weight": weight, "weight_scale": scale, "weight_global_scale": factor}
    return NVFP4PackedCompressor.compress(state, scheme)


def assert_same_as_compressed_tensors(stack, device):
    ours = et.quantize(stack.to(device))
    for index, weight in enumerate(stack):
        theirs = compress(weight)
        scales = ours.scales[index].cpu()
        assert torch.equal(scales.view(torch.uint8), theirs["weight_scale"].view(torch.uint8))
        assert torch.equal(ours.codes[index].cpu(), theirs["weight_packed"])
        assert ours.global_scale[index].item() == (1 / theirs["weight_global_scale"]).item()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_compressed_tensors_at_every_size_of_weight(device, dtype):
    sizes = torch.logspace(-7, 4, 40).view(-1, 1, 1)
    assert_same_as_compressed_tensors((torch.randn(40, 48, 256) * sizes).to(dtype), device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_compressed_tensors_when_blocks_differ_widely(device, dtype):
    blocks = torch.randn(4, 256, 32, 16) * 2 ** (-24 * torch.rand(4, 256, 32, 1))
    assert_same_as_compressed_tensors((100 * blocks).flatten(-2).to(dtype), device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_compressed_tensors_on_ties_and_zeros(device, dtype):
    stack = torch.randint(-24, 25, (3, 64, 64)) / 4
    stack[..., ::16] = 6
    stack[:, 0, 0] = 2688
    stack[:, 1] = -0.0
    stack[1] *= 0.7
    stack[2] = 0
    assert_same_as_compressed_tensors(stack.to(dtype), device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_compressed_tensors_at_the_ends_of_the_type(device, dtype):
    limits = torch.finfo(dtype)
    ends = torch.tensor([limits.max, limits.tiny * 4096, limits.tiny, limits.tiny / 8])
    stack = (2 * torch.rand(4, 8, 64) - 1) * ends.view(-1, 1, 1)
    assert_same_as_compressed_tensors(stack.to(dtype), device)


def compress_groups_of_32(weight, preset, compressor):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = 32
    scale, zero = calculate_qparams(*weight.unflatten(-1, (-1, 32)).aminmax(dim=-1), scheme.weights)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    return compressor.compress(state, scheme)


def blocks_of_every_size(dtype):
    """Random blocks, then some of ties, of zeros, and with maxima where MXFP4's scale steps up."""
    sizes = torch.logspace(-8, 3.5, 256).view(-1, 1)
    weight = torch.randn(256, 384) * sizes
    weight[:16] = torch.randint(-24, 25, (16, 384)) / 4
    weight[:8, ::32] = torch.tensor([6, 6.96875, 7, 7.5, -7, -7.5, 8, 15]).view(-1, 1)
    weight[16] = 0
    weight[17] = -0.0
    return weight.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_mxfp4_matches_compressed_tensors(device, dtype):
    weight = blocks_of_every_size(dtype)
    theirs = compress_groups_of_32(weight, "MXFP4A16", MXFP4PackedCompressor)
    ours = et.quantize(weight.to(device), "mxfp4")
    assert torch.equal(ours.scales.cpu(), theirs["weight_scale"])
    assert torch.equal(ours.codes.cpu(), theirs["weight_packed"])
    typed = et.QuantizedTensor(ours.codes, ours.scales.view(torch.float8_e8m0fnu), format="mxfp4")
    assert torch.equal(typed.dequantize(), ours.dequantize())


def test_int4_matches_compressed_tensors(device):
    weight = blocks_of_every_size(torch.bfloat16)
    theirs = compress_groups_of_32(weight, "W4A16", PackedQuantizationCompressor)
    ours = et.quantize(weight.to(device), "int4")
    assert torch.equal(ours.scales.cpu(), theirs["weight_scale"])
    assert torch.equal(ours.codes.cpu().view(torch.int32), theirs["weight_packed"])
    assert ours.global_scale.item() == 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fp8_matches_compressed_tensors_in_float32(device, dtype):
    weight = blocks_of_every_size(dtype)[:200, :304]
    weight[128:, 256:] = 0
    padded = torch.nn.functional.pad(weight.float(), (0, 80, 0, 56))
    blocks = padded.view(2, 128, 3, 128).transpose(1, 2).flatten(2)
    scheme = preset_name_to_scheme("FP8_BLOCK", ["Linear"])
    scale, zero = calculate_qparams(*blocks.aminmax(dim=-1), scheme.weights)
    state = {"weight": padded, "weight_scale": scale, "weight_zero_point": zero}
    codes = FloatQuantizationCompressor.compress(state, scheme)["weight"][:200, :304]
    ours = et.quantize(torch.stack([weight / 2, weight]).to(device), "fp8")
    assert torch.equal(ours.scales[1].cpu(), scale)
    assert torch.equal(ours.codes[1].cpu().view(torch.uint8), codes.view(torch.uint8))


def test_dequantize_multiplies_by_the_global_scale(device):
    codes = torch.full((1, 8), 0xD5, dtype=torch.uint8, device=device)
    scales = torch.full((1, 1), 2.0, device=device).to(torch.float8_e4m3fn)
    assert et.QuantizedTensor(codes, scales, 0.25).dequantize().tolist() == [[1.5, -1.5] * 8]


def test_experts_refuse_a_weight_that_was_not_finite(device):
    weight = torch.ones(2, 16, 16, device=device)
    good = et.quantize(weight)
    weight[1, 3, 4] = torch.inf
    with pytest.raises(ValueError, match="down of expert 1 has the global scale nan"):
        et.Experts(good, good, et.quantize(weight))
