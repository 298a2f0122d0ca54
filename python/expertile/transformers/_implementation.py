"""`experts_implementation="expertile"`: running the dense weights that transformers has loaded."""

from collections.abc import Iterator
from typing import Any

import torch

from expertile import Experts, clamped_swiglu
from expertile.torch import Module


class _Packed:
    """A packed copy of a module's parameters. Being no module, it stays out of the model's tree."""

    def __init__(self, module: Any) -> None:
        self.state = _state(module)
        self.run = Module(_build(module))


def run_experts(module: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Any:
    if not (torch.compiler.is_compiling() and hasattr(module, "_expertile")):
        _pack_if_changed(module)
    return module._expertile.run(x, ids, weights)


@torch.compiler.disable(reason="expertile packs the experts in the first call: make that eagerly")
def _pack_if_changed(module: Any) -> None:
    packed = getattr(module, "_expertile", None)
    if packed is None or packed.state != _state(module):
        module._expertile = packed = None  # Makes room for the new copy.
        module._expertile = _Packed(module)


def _state(module: Any) -> list[object]:
    """Changes when a parameter is replaced, moved or written to."""
    return [
        (each.data_ptr(), each.dtype, None if each.is_inference() else each._version)
        for each in module._parameters.values()
        if each is not None
    ]


def _halves(module: Any, rows: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
    """The gate's and up's parts of [E, rows, ...]."""
    if not module.has_gate:
        return None, rows
    gate, up = rows.chunk(2, dim=1) if module.is_concatenated else (rows[:, ::2], rows[:, 1::2])
    return gate, up


def _build(module: Any) -> Experts:
    name = "gate_up_proj" if module.has_gate else "up_proj"
    widening, down = getattr(module, name), module.down_proj
    if module.is_transposed:
        widening, down = widening.mT, down.mT
    biases = {}
    if module.has_bias:
        gate_bias, up_bias = _halves(module, getattr(module, f"{name}_bias"))
        biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": module.down_proj_bias}
    return Experts(*_halves(module, widening), down, _activation(module), **biases)


def _candidates(module: Any) -> Iterator[Any]:
    if not module.has_gate:
        yield "relu2"
        return
    limit = getattr(module, "limit", getattr(module, "swiglu_limit", None))
    if limit is not None:
        alpha = getattr(module, "alpha", getattr(module, "swiglu_alpha", 1.0))
        yield from (clamped_swiglu(limit, alpha, beta) for beta in (0.0, 1.0))
    yield from ("swiglu", "geglu", "geglu_tanh")


def _activation(module: Any) -> Any:
    """A module says what it computes only in code, so ours are tried against that code."""
    width = 16
    inputs = 2 * width if module.has_gate else width
    with torch.device("cpu"), torch.no_grad():
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(64, inputs, generator=generator, dtype=torch.float32)
        x *= torch.logspace(-1, 3, len(x), dtype=torch.float32)[:, None]
        expected = module._apply_gate(x) if module.has_gate else module.act_fn(x)
        identity = torch.eye(inputs, dtype=torch.float32)[None]
        choices = torch.zeros(len(x), 1, dtype=torch.int32), torch.ones(len(x), 1)
        for activation in _candidates(module):
            trial = Experts(*_halves(module, identity), identity[..., :width], activation)
            if torch.allclose(trial(x, *choices)[:, :width], expected, rtol=1e-4, atol=1e-4):
                return activation
    raise ValueError(
        f'experts_implementation="expertile": the activation of {type(module).__name__} '
        f"({getattr(module, 'act_fn', 'its _apply_gate')}) is not implemented"
    )
