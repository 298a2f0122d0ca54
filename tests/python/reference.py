"""The layer in plain float64 PyTorch, on its default device. It calls nothing of the library."""

from functools import cache

import torch
from torch.nn.functional import linear, silu, softplus

import expertile as et

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)

# The largest relative error of an output row.
TOLERANCE = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-5}


@cache
def nibbles(format, device):
    """What each code of four bits is worth."""
    return (torch.arange(-8.0, 8).double() if format == "int4" else torch.cat([E2M1, -E2M1])).to(
        device
    )


def values(weight):
    """A tensor, or a QuantizedTensor of tensors with row-major scales, as float64."""
    device = torch.get_default_device()
    if not isinstance(weight, et.QuantizedTensor):
        return weight.detach().to(device).double()
    if weight.format == "fp8":
        codes = values(weight.codes.view(torch.float8_e4m3fn))
        scales = values(weight.scales).repeat_interleave(128, -2).repeat_interleave(128, -1)
        scales = scales[..., : codes.shape[-2], : codes.shape[-1]]
    else:
        packed = weight.codes.view(torch.uint8).to(device)
        pairs = torch.stack([packed % 16, packed // 16], dim=-1)
        codes = nibbles(weight.format, device)[pairs.flatten(-2).int()]
        if weight.format == "mxfp4":
            scales = 2 ** (values(weight.scales.view(torch.uint8)) - 127)
        else:
            as_stored = weight.format == "int4"
            scales = values(weight.scales if as_stored else weight.scales.view(torch.float8_e4m3fn))
        scales = scales.repeat_interleave(codes.shape[-1] // scales.shape[-1], dim=-1)
    return codes * scales * values(torch.as_tensor(weight.global_scale))[..., None, None]


def scores(logits, routing):
    logits = values(logits)
    if routing.score == "softmax":
        return logits.softmax(dim=-1)
    return logits.sigmoid() if routing.score == "sigmoid" else softplus(logits).sqrt()


def best(keys, count):
    return keys.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def selection_keys(logits, routing, bias):
    """What ranks the groups, and what ranks the experts of the best groups."""
    keys = scores(logits, routing) + (0 if bias is None else values(bias))
    grouped = keys.unflatten(-1, (routing.groups, -1))
    counted = 2 if routing.group_rank == "top2" else 1
    group_keys = grouped.gather(-1, best(grouped, counted)).sum(dim=-1)
    dropped = torch.ones_like(group_keys, dtype=torch.bool)
    dropped.scatter_(-1, best(group_keys, routing.top_groups), False)
    return group_keys, grouped.masked_fill(dropped[..., None], -torch.inf).flatten(-2)


def weigh(logits, routing, ids):
    weights = scores(logits, routing).gather(-1, ids)
    if routing.renormalize:
        weights = weights / weights.sum(dim=-1, keepdim=True)
    return weights * routing.scale


def route(logits, routing, bias=None):
    """Ids and weights, for finite logits and precision="float32"."""
    ids = best(selection_keys(logits, routing, bias)[1], routing.top_k)
    return ids, weigh(logits, routing, ids)


def margins(logits, routing, bias=None):
    """For each token, the least gap that decided its groups, its experts or their order."""
    groups, keys = (each.sort(descending=True)[0] for each in selection_keys(logits, routing, bias))
    cut = groups[..., routing.top_groups - 1 : routing.top_groups + 1]
    return -torch.cat([cut.diff(), keys[..., : routing.top_k + 1].diff()], dim=-1).amax(dim=-1)


def balance_loss(logits, routing, ids):
    shares = scores(logits, routing)
    shares = shares / shares.sum(dim=-1, keepdim=True)
    count = shares.shape[-1]
    load = ids.flatten().bincount(minlength=count) / ids.numel()
    return count * (load * shares.mean(dim=0)).sum()


def swiglu(gate, up):
    return silu(gate) * up


def experts(projections, x, ids, weights, activation=swiglu, weights_on_input=False, **biases):
    """`projections` is (gate or None, up, down), `x` is [T, H], `ids` and `weights` are [T, k]."""
    x, ids, weights = values(x), ids.to(torch.get_default_device()), values(weights)
    names = ("gate_bias", "up_bias", "down_bias")
    *first, down = (
        (values(matrices), values(biases.get(name, torch.zeros(matrices.shape[:2]))))
        for matrices, name in zip(projections, names, strict=True)
        if matrices is not None
    )
    y = torch.zeros_like(x)
    chosen, order = ids.flatten().sort()
    present, counts = chosen.unique_consecutive(return_counts=True)
    for expert, slots in zip(present.long().tolist(), order.split(counts.tolist()), strict=True):
        if expert not in range(len(down[0])):
            continue
        tokens, weight = slots // ids.shape[1], weights.flatten()[slots, None]
        before, after = (weight, 1) if weights_on_input else (1, weight)
        inputs = [linear(before * x[tokens], w[expert], b[expert]) for w, b in first]
        y.index_add_(0, tokens, after * linear(activation(*inputs), *(t[expert] for t in down)))
    return y


def logits(router_weight, x):
    return values(x) @ values(router_weight).T


def moe(x, router_weight, routing, projections, shared=None, router_bias=None):
    """`x` is [T, H]; `projections` and `shared` are (gate, up, down)."""
    y = experts(projections, x, *route(logits(router_weight, x), routing, router_bias))
    if shared is not None:
        y += experts(shared, x, torch.zeros(len(x), 1), torch.ones(len(x), 1))
    return y


def assert_rows_close(actual, expected):
    """Every row of `actual` is within the tolerance of its type."""
    assert actual.shape == expected.shape
    errors = (values(actual) - expected).norm(dim=-1)
    bounds = TOLERANCE[actual.dtype] * expected.norm(dim=-1)
    assert (errors <= bounds).all(), f"the worst row is {(errors / bounds).max():.2f} bounds off"
