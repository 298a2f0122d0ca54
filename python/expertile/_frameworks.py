"""What differs between PyTorch, NumPy and JAX. Each is imported only once its arrays appear."""

import sys
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

from expertile import _core

Array: TypeAlias = Any
"""A `torch.Tensor`, `numpy.ndarray` or `jax.Array`."""


def dtype_name(dtype: object) -> str:
    """Such as "bfloat16", from that name or from any framework's type."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


class Framework(ABC):
    shares_stream = True
    """Whether work queued on `stream` is in order with the framework's own, and its allocator's."""

    @abstractmethod
    def view(self, array: Array) -> _core.Tensor:
        """The array's own memory."""

    @abstractmethod
    def empty(self, beside: Array, shape: tuple[int, ...], dtype: str) -> Array:
        """A new row-major array on the device of `beside`."""

    def empty_like(self, array: Array) -> Array:
        """A new array like one that is contiguous."""
        return self.empty(array, array.shape, array.dtype.name)

    def exchange_api(self, kind: type) -> object:
        """DLPack's C functions for that array type, if any. They replace `view` and `stream`.

        A framework that has them also has `needs_view(array)`, for arrays that they misread.
        """
        return None

    def is_writable(self, array: Array) -> bool:
        return True

    def stream(self, array: Array) -> int:
        """The address of the current stream on the array's GPU."""
        return 0


class Torch(Framework):
    def __init__(self) -> None:
        import torch

        self._torch = torch
        self.needs_view = torch.Tensor.is_neg
        self.empty_like = torch.empty_like  # type: ignore[method-assign]
        # Unlike `Tensor.__dlpack__`, this takes tensors that require grad and touches no stream.
        self._export = torch.utils.dlpack.to_dlpack

    def view(self, array: Array) -> _core.Tensor:
        if array.is_neg():
            raise ValueError("its negation is pending, so call resolve_neg() on it")
        return _core.Tensor(self._export(array))

    def empty(self, beside: Array, shape: tuple[int, ...], dtype: str) -> Array:
        # Passed by position, a tuple takes PyTorch a microsecond longer to parse.
        return beside.new_empty(size=shape, dtype=getattr(self._torch, dtype))

    def exchange_api(self, kind: type) -> object:
        return getattr(kind, "__dlpack_c_exchange_api__", None)

    def stream(self, array: Array) -> int:
        return int(self._torch.cuda.current_stream(array.device).cuda_stream)


class NumPy(Framework):
    def __init__(self) -> None:
        import numpy

        self._numpy = numpy

    def view(self, array: Array) -> _core.Tensor:
        if hasattr(array, "mask"):
            raise TypeError("it is masked")
        if array.dtype.type.__module__ == "ml_dtypes":  # NumPy cannot export these.
            return _core.Tensor(array.view(f"u{array.itemsize}"), array.dtype.name)
        return _core.Tensor(array)

    def empty(self, beside: Array, shape: tuple[int, ...], dtype: str) -> Array:
        if dtype in ("float8_e4m3fn", "bfloat16"):
            try:
                import ml_dtypes  # noqa: F401 (it teaches NumPy the names)
            except ImportError:
                dtype = dtype.replace("float8_e4m3fn", "uint8")
        return self._numpy.empty(shape, dtype)

    def is_writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)


class Jax(Framework):
    shares_stream = False

    def __init__(self) -> None:
        import jax

        self._jax = jax

    def view(self, array: Array) -> _core.Tensor:
        return _core.Tensor(array.block_until_ready().__dlpack__())

    def empty(self, beside: Array, shape: tuple[int, ...], dtype: str) -> Array:
        # JAX arrays are immutable, but nobody sees this one before it is written.
        with self._jax.enable_x64(True):
            return self._jax.numpy.zeros(shape, dtype, device=beside.device)

    def is_writable(self, array: Array) -> bool:
        return False


def framework_of(kind: type) -> Framework | None:
    """The framework that has `kind` as its array type, if there is one."""
    for module, name, framework in (
        ("torch", "Tensor", Torch),
        ("numpy", "ndarray", NumPy),
        ("jax", "Array", Jax),
    ):
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return framework()
    return None
