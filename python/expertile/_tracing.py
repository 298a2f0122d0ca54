"""When a call must go through PyTorch's dispatcher, and how our objects get through it."""

import sys
from collections.abc import Iterable
from itertools import count
from types import ModuleType
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T", bound="Immutable")

_handles = count(2)  # PyTorch compiles anew for 0 and 1.
_alive: "WeakValueDictionary[int, Immutable]" = WeakValueDictionary()


class Immutable:
    """An operator takes only tensors and plain values, so it gets a number for such an object."""

    _handle: int

    def __new__(cls: type[T], *arguments: object, **options: object) -> T:
        self = super().__new__(cls)
        object.__setattr__(self, "_handle", next(_handles))
        _alive[self._handle] = self
        return self

    def __copy__(self: T) -> T:
        return self

    def __deepcopy__(self: T, memo: object) -> T:
        return self


def object_of(handle: int) -> Any:
    found = _alive.get(handle)
    if found is None:
        raise RuntimeError(
            f"expertile: a graph refers to object {handle}, which does not exist. A layer must "
            "outlive the graphs that call it, and they run only in the process that built it"
        )
    return found


def is_traced(*arrays: object) -> bool:
    """Whether `torch.compile` or autograd is recording a call on these arrays."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    traced = torch.compiler.is_compiling()
    for array in arrays:
        traced = traced or (getattr(array, "requires_grad", False) and torch.is_grad_enabled())
    return traced and all(array is None or isinstance(array, torch.Tensor) for array in arrays)


def mark_written(arrays: Iterable[object]) -> None:
    """Lets autograd notice that arrays which it may have saved have been overwritten."""
    torch = sys.modules.get("torch")
    for array in arrays:
        if torch is not None and isinstance(array, torch.Tensor):
            torch.autograd.graph.increment_version(array)


def operators() -> ModuleType:
    """The first import registers them. The tracer runs an import for real."""
    from expertile import _operators

    return _operators
