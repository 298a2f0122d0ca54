import pytest
import torch

import expertile as et
import reference
import samples
from samples import HIDDEN, INTERMEDIATE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("quantized", [True, False], ids=["nvfp4", "dense"])
def test_matches_float64(device, quantized, dtype):
    projections = samples.projections(8, device, "nvfp4" if quantized else dtype)
    experts = et.Experts(*projections)
    for tokens in (1, 7, 300):
        x = samples.normal(tokens, HIDDEN, device=device, dtype=dtype)
        ids, weights = samples.choices(tokens, 8, 3, device)
        y = experts(x, ids, weights)
        assert (y.dtype, y.device) == (x.dtype, x.device)
        reference.assert_rows_close(y, reference.experts(projections, x, ids, weights))


def test_cpu_takes_float32():
    projections = samples.projections(8)
    arguments = samples.normal(9, HIDDEN, dtype=torch.float32), *samples.choices(9, 8, 3)
    y = et.Experts(*projections)(*arguments)
    assert y.dtype == torch.float32
    reference.assert_rows_close(y, reference.experts(projections, *arguments))


def test_takes_the_ids_and_weights_of_a_pytorch_router(device):
    projections = samples.projections(8, device)
    x = samples.normal(2, 5, HIDDEN, device=device)
    weights, ids = samples.normal(2, 5, 8, device=device).softmax(dim=-1).topk(2)
    y = et.Experts(*projections)(x, ids, weights)
    flat = (tensor.flatten(0, 1) for tensor in (x, ids, weights))
    reference.assert_rows_close(y, reference.experts(projections, *flat).view(x.shape))


def test_list_of_matrices_equals_their_stack(device):
    stacks = samples.projections(8, device)
    lists = [
        [et.QuantizedTensor(w.codes[e], w.scales[e], w.global_scale[e].item()) for e in range(8)]
        for w in stacks
    ]
    arguments = samples.normal(20, HIDDEN, device=device), *samples.choices(20, 8, 3, device)
    assert torch.equal(et.Experts(*lists)(*arguments), et.Experts(*stacks)(*arguments))


def test_halves_of_a_fused_projection(device):
    gate, up, down = samples.projections(8, device, torch.bfloat16)
    halves = torch.cat([gate, up], dim=1).chunk(2, dim=1)
    arguments = samples.normal(20, HIDDEN, device=device), *samples.choices(20, 8, 3, device)
    assert torch.equal(
        et.Experts(*halves, down)(*arguments), et.Experts(gate, up, down)(*arguments)
    )


def test_broadcast_arguments(device):
    one = samples.exact_tokens(1, device), *samples.first_expert(1, device)
    y = samples.exact_experts(device)(*(tensor.expand(5, -1) for tensor in one))
    assert torch.equal(y, samples.first_column([144] * 5, device))


def test_skips_ids_out_of_range_and_adds_repeated_ones(device):
    ids = torch.tensor([[1, -1], [4, -1], [2, 2], [2**32, 0]], device=device)
    nan = torch.nan
    weights = torch.tensor([[0.5, nan], [nan, nan], [0.5, 0.25], [nan, 1]], device=device)
    y = samples.exact_experts(device)(samples.exact_tokens(4, device), ids, weights)
    assert torch.equal(y, samples.first_column([144, 0, 324, 144], device))


def test_gate_and_up_keep_their_own_global_scales(device):
    experts = samples.exact_experts(device, up_scale=0.25)
    y = experts(samples.exact_tokens(1, device), *samples.first_expert(1, device))
    assert torch.equal(y, samples.first_column([36], device))


def test_no_tokens(device):
    experts = samples.exact_experts(device)
    for tokens in (0, 1):
        y = experts(samples.exact_tokens(tokens, device), *samples.first_expert(tokens, device))
        assert torch.equal(y, samples.first_column([144] * tokens, device))


def test_attributes(device):
    projections = samples.projections(8, device)
    experts = et.Experts(*projections)
    name = str(projections[0].codes.device)
    assert repr(experts) == (
        f"Experts(count=8, hidden_size={HIDDEN}, intermediate_size={INTERMEDIATE}, device='{name}')"
    )
    assert experts.weight_bytes >= sum(w.codes.nbytes + w.scales.nbytes for w in projections)
