"""The experts in plain float64 PyTorch. It calls nothing of the library."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import silu

import expertile as et

from .inputs import Batch, Projection, Projections

# The largest relative error that an output row of ours may have.
TOLERANCE = {torch.bfloat16: 8e-3, torch.float16: 1e-3}


@cache
def _nibble_values(device: torch.device) -> Tensor:
    """[2, 256]: what the low and the high E2M1 code of each byte are worth."""
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    values = magnitudes + [-magnitude for magnitude in magnitudes]
    nibbles = [values * 16, [value for value in values for _ in range(16)]]
    return torch.tensor(nibbles, dtype=torch.float64, device=device)


def dequantize(weight: et.QuantizedTensor, expert: int) -> Tensor:
    stored, scales = weight.codes[expert], weight.scales[expert].double()
    if weight.format == "mxfp4":
        scales = (scales - 127).exp2()
    scales = scales * weight.global_scale[expert].double()
    if weight.format == "fp8":
        scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return stored.double() * scales[: len(stored), : stored.shape[1]]
    if weight.format == "int4":
        codes = torch.stack([stored % 16, stored // 16], dim=-1).double() - 8
    else:
        low, high = _nibble_values(stored.device)
        codes = torch.stack([low[stored.long()], high[stored.long()]], dim=-1)
    return (codes.view(*scales.shape, -1) * scales[..., None]).flatten(1)


def _matrix(weight: Projection, expert: int) -> Tensor:
    quantized = isinstance(weight, et.QuantizedTensor)
    return dequantize(weight, expert) if quantized else weight[expert].double()


def expert_output(projections: Projections, expert: int, x: Tensor) -> Tensor:
    gate, up, down = (_matrix(weight, expert) for weight in projections)
    x = x.double()
    return (silu(x @ gate.T) * (x @ up.T)) @ down.T


def expected_outputs(
    projections: Projections, batches: Sequence[Batch], shared: Projections | None = None
) -> Sequence[Tensor]:
    """One output for each batch. An expert is dequantised once for them all."""
    x, ids, weights = map(torch.cat, zip(*batches, strict=True))
    y = expert_output(shared, 0, x) if shared else torch.zeros_like(x, dtype=torch.float64)
    slots_by_expert = ids.flatten().argsort().split(ids.flatten().bincount().tolist())
    for expert, slots in enumerate(slots_by_expert):
        tokens = slots // ids.shape[1]
        outputs = expert_output(projections, expert, x[tokens])
        y.index_add_(0, tokens, outputs * weights.flatten()[slots, None])
    return y.split([len(batch.x) for batch in batches])


def worst_row_error(outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error of a row, or NaN if a row has one."""
    pairs = zip(outputs, expected, strict=True)
    errors = [(y.double() - exact).norm(dim=1) / exact.norm(dim=1) for y, exact in pairs]
    return torch.cat(errors).max().item()
