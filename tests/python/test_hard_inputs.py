"""Small inputs with exact results, of kinds that have broken other libraries."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save

import expertile as et
import expertile.tile as tl
import samples
from processes import python
from samples import exact_experts, exact_tokens, first_column


@pytest.mark.parametrize(
    ("tokens", "hidden"), [(8191, 128), (8192, 128), (65_536, 128), (65_537, 4096)]
)
def test_rows_beyond_a_grid_axis_and_offsets_beyond_32_bits(device, tokens, hidden):
    if device == "cpu" and hidden > 128 and "EXPERTILE_SLOW_TESTS" not in os.environ:
        pytest.skip("takes 2 GB and a minute on the CPU: set EXPERTILE_SLOW_TESTS=1")
    experts = exact_experts(device, down=[1] * 8, hidden=hidden)
    x = torch.zeros(tokens, hidden, dtype=torch.bfloat16, device=device)
    x[:, 0] = 6
    ids = torch.arange(8, device=device).expand(tokens, 8)
    y = experts(x, ids, torch.full((tokens, 8), 1 / 8, device=device))
    assert (y[:, 0] == 144).all()
    assert not y[:, 1:].any()


def test_tokens_beyond_32_bits(cuda):
    x = torch.zeros(2**24 + 3, samples.HIDDEN, dtype=torch.bfloat16, device=cuda)
    x[:, 0] = 6
    x[-1, 1] = 1  # It goes to the last expert, and all others to the first.
    router_weight = torch.zeros(4, samples.HIDDEN)
    router_weight[3, 1] = 1
    y = et.MoE(router_weight, et.Routing(1, "sigmoid", renormalize=True), exact_experts(cuda))(x)
    assert (y[:-1, 0] == 144).all()
    assert y[-1, 0] == 576


@pytest.mark.parametrize("count", [3, 60, 160, 384, 513])
@pytest.mark.parametrize("most", [3, 10])
def test_odd_expert_counts(device, count, most):
    top_k, down = min(count, most), [e % 4 + 1 for e in range(count)]
    logits = (torch.arange(count, device=device) / count).expand(200, count)
    ids, weights = et.route(logits, et.Routing(top_k))
    assert ids.tolist() == [list(range(count - 1, count - 1 - top_k, -1))] * 200
    y = exact_experts(device, down)(exact_tokens(200, device), ids, torch.ones_like(weights))
    assert torch.equal(y, first_column([144 * sum(down[-top_k:])] * 200, device))


def test_sums_that_cancel_never_drift(device):
    """Added in bfloat16, in any order that varies, they give 0 or 72."""
    experts, x = exact_experts(device), exact_tokens(64, device)
    ids = torch.tensor([0, 1, 3], device=device).expand(64, 3)
    weights = torch.tensor([256, 0.25, -64], device=device).expand(64, 3)
    results = torch.cat([experts(x, ids, weights) for _ in range(100)])
    assert torch.equal(results, first_column([72] * 6400, device))


def test_a_clamp_is_applied(device):
    """silu(4) * 4 is 15.71, where 144 would be right without it."""
    experts = exact_experts(device, activation=et.clamped_swiglu(4))
    y = experts(exact_tokens(1, device), *samples.first_expert(1, device))
    assert torch.equal(y, first_column([15.712], device))


@pytest.mark.parametrize("padding", [torch.nan, torch.inf, 1e30])
def test_padding_rows_leave_real_rows_alone(device, padding):
    x = exact_tokens(8, device)
    x[3:] = padding
    y = exact_experts(device)(x, *samples.first_expert(8, device))
    assert torch.equal(y[:3], first_column([144] * 3, device))


def test_threads_that_select_at_once_share_nothing(device):
    rising = torch.arange(262_144, dtype=torch.float32, device=device)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda x: et.topk(x, 2).indices.tolist(), [rising, -rising] * 200))
    assert found == [[262_143, 262_142], [0, 1]] * 200


# Names for the codes and the global scale, and the value of the latter that stands for a quarter.
MODELOPT = "weight", "weight_scale_2", 0.25
COMPRESSED_TENSORS = "weight_packed", "weight_global_scale", [4.0]


@pytest.mark.parametrize("dialect", [MODELOPT, COMPRESSED_TENSORS])
@pytest.mark.parametrize("with_input_scales", [(), (0, 1, 3)])
@pytest.mark.parametrize("header_padding", [0, 1])
def test_checkpoints_run_alike(device, tmp_path, dialect, with_input_scales, header_padding):
    """In either dialect, with input scales for none or some experts, and at odd file offsets."""
    codes, global_scale, quarter = dialect
    tensors = {"gate.weight": torch.eye(4, samples.HIDDEN).roll(1, dims=1)}
    for name, stack in zip(("gate", "up", "down"), samples.exact_projections("cpu"), strict=True):
        for expert in range(4):
            module = f"experts.{expert}.{name}_proj"
            tensors[f"{module}.{codes}"] = stack.codes[expert].clone()
            tensors[f"{module}.weight_scale"] = torch.full_like(stack.scales[expert], 4)
            tensors[f"{module}.{global_scale}"] = torch.tensor(quarter)
            if expert in with_input_scales:
                tensors[f"{module}.input_scale"] = torch.tensor(1e-3)
    file = save({f"model.layers.0.mlp.{name}": tensor for name, tensor in tensors.items()})
    length = int.from_bytes(file[:8], "little") + header_padding
    padded = length.to_bytes(8, "little") + b"{" + b" " * header_padding + file[9:]
    (tmp_path / "model.safetensors").write_bytes(padded)
    sizes = {"hidden_size": samples.HIDDEN, "moe_intermediate_size": samples.HIDDEN}
    routing = {"num_experts": 4, "num_experts_per_tok": 1, "norm_topk_prob": True}
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 1, **sizes, **routing}
    (tmp_path / "config.json").write_text(json.dumps(config))

    x = exact_tokens(4, device)
    x[:, 1:5] = torch.eye(4)  # The router sends token e to expert e.
    y = et.MoE.from_checkpoint(tmp_path, device=device)(x)
    assert torch.equal(y, first_column([144, 288, 432, 576], device))


def test_logits_are_read_through_their_strides(device):
    logits = torch.tensor([[1.0, 2, 3, 4, 99], [8, 7, 6, 5, 99]], device=device)[:, :4]
    assert et.route(logits, et.Routing(1))[0].tolist() == [[3], [0]]
    assert et.topk(logits, 1).indices.tolist() == [[3], [0]]


@tl.jit
def divide(out, seven, two, real, eight):
    tl.store(out, seven // two)
    tl.store(out + 1, seven % two)
    tl.store(out + 2, real % 2.0)
    tl.store(out + 3, tl.cdiv(eight, 3))


@tl.jit
def divide_constants(out):
    divide(out, -7, 2, -7.5, -8)


def test_division_of_scalars_truncates_and_that_of_constants_floors(device):
    out = torch.empty(4, device=device)
    divide[(1,)](out, -7, 2, -7.5, -8)
    assert out.tolist() == [-3, -1, -1.5, -2]
    divide_constants[(1,)](out)
    assert out.tolist() == [-4, 1, 0.5, -2]


EDITED = """
import sys, torch, expertile.tile as tl
SCALE = tl.constexpr({scale})
@tl.jit
def helper(x):
    return x + {shift}
@tl.jit
def keep(out):
    tl.store(out, helper(SCALE))
    tl.store(out + 1, {zero})
out = torch.empty(2, device="cuda")
keep[(1,)](out)
print(*out.tolist())
"""


def test_a_new_process_runs_an_edited_kernel(cuda, tmp_path):
    def result(**edits):
        script = tmp_path / "kernel.py"
        script.write_text(EDITED.format(**edits))
        return python(script, environment={"EXPERTILE_CACHE_DIR": tmp_path / "cache"})

    assert result(scale=3, shift=0, zero=0.0) == "3.0 0.0\n"
    assert result(scale=4, shift=0, zero=0.0) == "4.0 0.0\n"
    assert result(scale=4, shift=1, zero=0.0) == "5.0 0.0\n"
    assert result(scale=4, shift=1, zero=-0.0) == "5.0 -0.0\n"


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4", "fp8"])
def test_empty_matrices_are_quantized_with_a_global_scale_of_one(device, format):
    empty = et.quantize(torch.ones(2, 0, 128, device=device), format)
    assert empty.global_scale.tolist() == [1, 1]
    assert empty.dequantize().shape == (2, 0, 128)
