"""Random weights, tokens and routing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

import expertile as et

from .models import Model

Projection = et.QuantizedTensor | Sequence[Tensor]


class Projections(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection


class Batch(NamedTuple):
    """The arguments of one call of `Experts`."""

    x: Tensor
    ids: Tensor
    weights: Tensor


def normal_matrix(rows: int, columns: int, dtype: torch.dtype, device: str) -> Tensor:
    """Its rows have about unit length."""
    return torch.empty(rows, columns, dtype=dtype, device=device).normal_(std=columns**-0.5)


def random_quantized(
    count: int, rows: int, columns: int, device: str, format: str = "nvfp4", group: int = 32
) -> et.QuantizedTensor:
    """INT4 keeps the first scale of every `group` weights."""
    parts = [
        et.quantize(normal_matrix(rows, columns, torch.float32, device), format)
        for _ in range(count)
    ]
    codes, scales = (
        torch.stack([array.view(torch.uint8) for array in arrays]).view(arrays[0].dtype)
        for arrays in ([part.codes for part in parts], [part.scales for part in parts])
    )
    scales = scales[..., :: group // 32].contiguous()
    global_scales = torch.stack([part.global_scale for part in parts])
    return et.QuantizedTensor(codes, scales, global_scales, format)


def random_projections(
    count: int, hidden: int, width: int, device: str, format: str = "nvfp4", group: int = 32
) -> Projections:
    """Gate and up share their global scales, as exporters have it and as Humming needs."""
    gate, up = (random_quantized(count, width, hidden, device, format, group) for _ in range(2))
    up = replace(up, global_scale=gate.global_scale)
    return Projections(gate, up, random_quantized(count, hidden, width, device, format, group))


def _uniform_ids(model: Model, tokens: int, device: str) -> Tensor:
    return torch.rand(tokens, model.experts, device=device).topk(model.routing.top_k).indices


def _skewed_ids(model: Model, tokens: int, device: str) -> Tensor:
    """One expert in twenty gets ten times the mean load, or every token, and half get none."""
    top_k = model.routing.top_k
    hot = max(model.experts // 20, 1)
    warm = max(model.experts // 2 - hot, top_k)
    hot_chance = min(10 * top_k / model.experts, 1)
    chances = [hot_chance] * hot + [(top_k - hot * hot_chance) / warm] * warm
    # With the chances laid end to end, k points one apart fall on k different experts.
    ends = torch.tensor(chances, dtype=torch.float64, device=device).cumsum(0)
    first = torch.rand(tokens, 1, dtype=torch.float64, device=device)
    return torch.searchsorted(ends[:-1], first + torch.arange(top_k, device=device), right=True)


def random_batches(
    model: Model, tokens: int, skewed: bool, dtype: torch.dtype, device: str
) -> list[Batch]:
    """The calls of one graph. They take the experts in turn, so that none is still in L2."""
    top_k = model.routing.top_k
    calls = 2 if tokens > 2048 else min(max(model.experts // (tokens * top_k), 4), 32)
    turns = torch.randperm(model.experts, dtype=torch.int32, device=device)
    batches = []
    for _ in range(calls):
        drawn = (_skewed_ids if skewed else _uniform_ids)(model, tokens, device)
        used, ranks = drawn.unique(return_inverse=True)
        x = torch.randn(tokens, model.hidden, dtype=dtype, device=device)
        batches.append(Batch(x, turns[ranks], torch.randn(tokens, top_k, device=device).softmax(1)))
        turns = turns.roll(-len(used))
    return batches


def steered_tokens(batch: Batch, router_weight: Tensor) -> Tensor:
    """The batch's tokens, moved so that the router prefers the batch's experts."""
    lift = torch.zeros(len(batch.x), len(router_weight), dtype=batch.x.dtype, device=batch.x.device)
    return batch.x + lift.scatter_(1, batch.ids.long(), 7.0) @ router_weight
