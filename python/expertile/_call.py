"""Between the caller's arrays and `_core`, which wants views, outputs and a stream."""

from expertile._core import Call, Tensor
from expertile._frameworks import Array

__all__ = ["Call", "finished_view", "optional_view"]


def finished_view(operation: str, name: str, array: Array) -> Tensor:
    """A view that any stream may read, for the constructors, which copy their arguments."""
    call = Call(operation, name, array)
    call.wait()
    return call.lead


def optional_view(operation: str, name: str, array: Array | None) -> Tensor | None:
    return None if array is None else finished_view(operation, name, array)
