from dataclasses import astuple, dataclass
from functools import cached_property

from expertile import _core
from expertile._arguments import flag, instance, integer, number
from expertile._frameworks import Array
from expertile._functions import TileFunction, score_of
from expertile._tracing import Immutable, is_traced, operators


@dataclass(frozen=True)
class Routing(Immutable):
    """How a token's logits become experts and weights.

    Attributes:
        top_k: The number of experts that each token gets, at most 32.
        score: "softmax", "sigmoid", "sqrt_softplus", or a function of one token's logits under
            `expertile.tile.jit`, which may reduce them.
        renormalize: Divides the chosen scores by their sum.
        scale: Multiplies the weights, last.
        groups: The experts form this many equal, consecutive groups...
        top_groups: ...and only those in the best `top_groups` of them can be chosen.
        group_rank: What ranks a group: "top2", the sum of its two best biased scores, or "max".
        precision: "float32", or "input" to round logits and scores to the input's type, as a
            plain PyTorch model does.
    """

    top_k: int = 8
    score: str | TileFunction = "softmax"
    renormalize: bool = False
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_rank: str = "top2"
    precision: str = "float32"

    def __post_init__(self) -> None:
        _ = self._native  # Building it checks the fields.

    def __reduce__(self) -> tuple[type["Routing"], tuple[object, ...]]:
        return type(self), astuple(self)

    @cached_property
    def _native(self) -> _core.Routing:
        return _core.Routing(
            integer("Routing", "top_k", self.top_k),
            score_of(self.score),
            flag("Routing", "renormalize", self.renormalize),
            number("Routing", "scale", self.scale),
            integer("Routing", "groups", self.groups),
            integer("Routing", "top_groups", self.top_groups),
            instance("Routing", "group_rank", self.group_rank, str),
            instance("Routing", "precision", self.precision, str),
        )


def route(logits: Array, routing: Routing, bias: Array | None = None) -> tuple[Array, Array]:
    """Chooses experts for `logits`, [T, E] of float16, bfloat16 or float32.

    Returns int32 ids and float32 weights, both [T, top_k], best first. `bias`, [E], is added to
    the scores that select the experts, but not to their weights.
    """
    instance("route", "routing", routing, Routing)
    if is_traced(logits, bias):
        ids, weights = operators().route(logits, routing.top_k, bias, routing._handle)
        return ids, weights
    return _core.route(logits, routing._native, bias)
