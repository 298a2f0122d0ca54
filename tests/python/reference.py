"""The layer in plain float64 PyTorch on the CPU. It calls nothing of the library."""

import torch
from torch.nn.functional import linear, silu, softplus

import expertile as et

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)

# The largest relative error of an output row.
TOLERANCE = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-5}


def values(weight):
    """A tensor, or a QuantizedTensor of tensors with row-major scales, as float64 on the CPU."""
    if not isinstance(weight, et.QuantizedTensor):
        return weight.detach().cpu().double()
    packed = weight.codes.view(torch.uint8).cpu().long()
    codes = torch.stack([packed % 16, packed // 16], dim=-1).flatten(-2)
    scales = weight.scales.cpu().view(torch.float8_e4m3fn).double().repeat_interleave(16, dim=-1)
    global_scale = values(torch.as_tensor(weight.global_scale))[..., None, None]
    return torch.cat([E2M1, -E2M1])[codes] * scales * global_scale


def scores(logits, routing):
    logits = values(logits)
    if routing.score == "softmax":
        return logits.softmax(dim=-1)
    return logits.sigmoid() if routing.score == "sigmoid" else softplus(logits).sqrt()


def best(keys, count):
    return keys.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def route(logits, routing, bias=None):
    """Ids and weights, for finite logits and precision="float32"."""
    unbiased = scores(logits, routing)
    keys = unbiased if bias is None else unbiased + values(bias)
    grouped = keys.unflatten(-1, (routing.groups, -1))
    counted = 2 if routing.group_rank == "top2" else 1
    group_keys = grouped.gather(-1, best(grouped, counted)).sum(dim=-1)
    dropped = torch.ones_like(group_keys, dtype=torch.bool)
    dropped.scatter_(-1, best(group_keys, routing.top_groups), False)

    ids = best(grouped.masked_fill(dropped[..., None], -torch.inf).flatten(-2), routing.top_k)
    weights = unbiased.gather(-1, ids)
    if routing.renormalize:
        weights = weights / weights.sum(dim=-1, keepdim=True)
    return ids, weights * routing.scale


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
    x, ids, weights = values(x), ids.cpu(), values(weights)
    names = ("gate_bias", "up_bias", "down_bias")
    *first, down = (
        (values(matrices), values(biases.get(name, torch.zeros(matrices.shape[:2]))))
        for matrices, name in zip(projections, names, strict=True)
        if matrices is not None
    )
    y = torch.zeros_like(x)
    for expert in range(len(down[0])):
        tokens, slots = torch.where(ids == expert)
        weight = weights[tokens, slots, None]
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
