from typing import NamedTuple

from expertile import _core
from expertile._arguments import flag, integer
from expertile._frameworks import Array
from expertile._tracing import is_traced, operators


class TopK(NamedTuple):
    """The elements that `topk` found, and their int64 positions along its axis."""

    values: Array
    indices: Array


def topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """The `k` largest or smallest elements along axis `dim`, like `torch.topk`.

    `x` is float16, bfloat16, float32, float64, int32 or int64. NaN ranks above everything, -0
    equals +0, and a tie goes to the lower index. With `sorted` the best comes first; without it,
    the same elements come in any fixed order.
    """
    if is_traced(x):
        place = integer("topk", "k", k, bits=64), integer("topk", "dim", dim)
        order = flag("topk", "largest", largest), flag("topk", "sorted", sorted)
        return TopK(*operators().topk(x, *place, *order))
    # This is `TopK._make`, in half the time.
    return tuple.__new__(TopK, _core.topk(x, k, dim, largest, sorted))
