"""Activations and scores, from their names or from functions of the tile language."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from expertile import _core
from expertile._arguments import number, wrong_type

if TYPE_CHECKING:
    from expertile.tile._jit import JITFunction

TileFunction: TypeAlias = Callable[..., Any]
"""A function under `expertile.tile.jit`."""


def clamped_swiglu(limit: float, alpha: float = 1.0, beta: float = 0.0) -> _core.Activation:
    """An activation for `Experts`: (u + beta) * g * sigmoid(alpha * g).

    g is the gate, at most `limit`, and u is up, within `limit` of zero. gpt-oss has (7, 1.702, 1),
    and DeepSeek-V4 a limit of 10.
    """
    return _core.clamped_swiglu(
        number("clamped_swiglu", "limit", limit),
        number("clamped_swiglu", "alpha", alpha),
        number("clamped_swiglu", "beta", beta),
    )


def activation_of(given: object) -> _core.Activation:
    if isinstance(given, _core.Activation):
        return given
    if isinstance(given, str):
        return _core.parse_activation(given)
    return _jitted("Experts", "activation", given, "(gate, up) or (up)").as_activation()


def score_of(given: object) -> _core.Score:
    if isinstance(given, str):
        return _core.parse_score(given)
    return _jitted("Routing", "score", given, "(logits) or (logits, experts)").as_score()


def _jitted(operation: str, name: str, given: object, signatures: str) -> "JITFunction":
    from expertile.tile._jit import JITFunction  # Most programs never need the language.

    if not isinstance(given, JITFunction):
        raise wrong_type(operation, name, given, "str, or a function under `expertile.tile.jit`")
    if given.arity not in (1, 2):
        raise TypeError(
            f"{operation}: {name} has {given.arity} parameters with no default, "
            f"expected {signatures}"
        )
    return given
