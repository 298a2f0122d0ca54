"""The operations as `torch.ops.expertile`, for `torch.compile` and autograd.

Every extent of a result is an argument, or an argument's extent. PyTorch's caches are keyed by
those, and the same handle means another layer in another process.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from expertile import _core
from expertile._frameworks import dtype_name
from expertile._grouped_gemm import Operand, PackedTensor, multiply
from expertile._quantize import QuantizedTensor, rounded
from expertile._tracing import object_of


@torch.library.custom_op("expertile::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor, shape: Sequence[int], operation: str) -> Tensor:
    """`torch.compile` traces the backward pass with the forward one, so only running it fails."""
    raise NotImplementedError(
        f"{operation}: expertile is for inference, and has no backward pass. Detach its inputs to "
        "train only what follows it"
    )


_refuse_backward.register_fake(lambda gradient, shape, operation: gradient.new_empty(shape))


def _operator(fake: Callable[..., object]) -> Callable[[Callable[..., object]], Any]:
    """Registers a function under its own name. `fake` makes empty results of the right shapes."""

    def register(function: Callable[..., object]) -> Any:
        name = function.__name__

        def remember(ctx: Any, inputs: tuple[object, ...], output: object) -> None:
            ctx.shapes = list(map(_shapes, inputs))

        def backward(ctx: Any, *gradients: Any) -> tuple[object, ...]:
            gradient = next(each for each in _leaves(gradients) if each is not None)

            def refused(shape: Any, needed: Any) -> object:
                if isinstance(shape, list):
                    return list(map(refused, shape, needed or []))
                return _refuse_backward(gradient, shape, name) if needed else None

            return tuple(map(refused, ctx.shapes, ctx.needs_input_grad))

        operator = torch.library.custom_op(f"expertile::{name}", function, mutates_args=())
        operator.register_fake(fake)
        operator.register_autograd(backward, setup_context=remember)
        return operator

    return register


def _shapes(value: object) -> object:
    if isinstance(value, list) and all(isinstance(each, Tensor) for each in value):
        return [tensor.shape for tensor in value]
    return getattr(value, "shape", None)


def _leaves(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list) else [value]


def _empty_topk(x: Tensor, k: int, dim: int, *_: bool) -> tuple[Tensor, Tensor]:
    shape = list(x.shape)
    if shape:
        shape[dim] = k
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def _empty_choices(rows: Tensor, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = (math.prod(rows.shape[:-1]), top_k)
    return rows.new_empty(shape, dtype=torch.int32), rows.new_empty(shape, dtype=torch.float32)


def _empty_tokens(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _empty_with_aux(x: Tensor, top_k: int, count: int, *_: object) -> tuple[Tensor, ...]:
    loads, loss = x.new_empty(count, dtype=torch.int64), x.new_empty((), dtype=torch.float32)
    return _empty_tokens(x), *_empty_choices(x, top_k), loads, loss


@_operator(_empty_topk)
def topk(x: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    return _core.topk(x, k, dim, largest, sorted)


@_operator(_empty_choices)
def route(logits: Tensor, top_k: int, bias: Tensor | None, routing: int) -> tuple[Tensor, Tensor]:
    return _core.route(logits, object_of(routing)._native, bias)


@_operator(_empty_tokens)
def experts(x: Tensor, ids: Tensor, weights: Tensor, layer: int) -> Tensor:
    return object_of(layer)._native.run(x, ids, weights)


@_operator(_empty_tokens)
def moe(x: Tensor, layer: int, token_ids: Tensor | None = None) -> Tensor:
    return object_of(layer)._native.run(x, token_ids)


@_operator(_empty_with_aux)
def moe_with_aux(
    x: Tensor, top_k: int, count: int, layer: int, token_ids: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return object_of(layer)._native.run_with_aux(x, token_ids)  # type: ignore[no-any-return]


def _empty_quantized(weight: Tensor, format: str) -> tuple[Tensor, ...]:
    """The library takes no symbolic extents, so they are scaled from those of a square."""
    side = 128  # Every format's block divides it.
    square = _core.Tensor(memoryview(bytes(side * side)).cast("B", (side, side)))

    def empty(shape: tuple[int, ...], dtype: str) -> Tensor:
        steps = [side // extent for extent in shape]
        own = [
            (extent + step - 1) // step
            for extent, step in zip(weight.shape[-2:], steps, strict=False)
        ]
        return weight.new_empty([*weight.shape[:-2], *own], dtype=getattr(torch, dtype))

    return tuple(empty(*each) for each in _core.quantized_shapes(square, format))


@_operator(_empty_quantized)
def quantize(weight: Tensor, format: str) -> tuple[Tensor, Tensor, Tensor]:
    return rounded(weight, format)


def _empty_products(
    arrays: Sequence[Tensor], kinds: str, handles: Sequence[int], offsets: Tensor | None,
    ranks: Sequence[int], extents: Sequence[int], dtype: torch.dtype,
) -> list[Tensor]:  # fmt: skip
    left = iter(extents)
    return [arrays[0].new_empty([next(left) for _ in range(rank)], dtype=dtype) for rank in ranks]


@_operator(_empty_products)
def grouped_gemm(
    arrays: Sequence[Tensor],
    kinds: str,
    handles: Sequence[int],
    offsets: Tensor | None,
    ranks: Sequence[int],
    extents: Sequence[int],
    dtype: torch.dtype,
) -> list[Tensor]:
    """The first three arguments hold every `a` and then every `b`, as `products` lays them out.

    The last three describe the results, with their shapes end to end in `extents`.
    """
    tensors, packed = iter(arrays), iter(handles)

    def operand(kind: str) -> Operand:
        if kind == "dense":
            return next(tensors)
        if kind == "packed":
            return object_of(next(packed))
        return QuantizedTensor(next(tensors), next(tensors), next(tensors), *kind.split(":"))

    operands = list(map(operand, kinds.split()))
    return multiply(
        operands[: len(ranks)], operands[len(ranks) :], None, dtype_name(dtype), offsets
    )


def products(
    operands: Sequence[Operand], offsets: Tensor | None, shapes: Sequence[Sequence[int]], dtype: str
) -> Any:
    """Calls `grouped_gemm` with every `a` and then every `b`."""
    arrays, kinds, handles = [], [], []
    for operand in operands:
        if isinstance(operand, PackedTensor):
            kinds.append("packed")
            handles.append(operand._handle)
        elif isinstance(operand, QuantizedTensor):
            kinds.append(f"{operand.format}:{operand.scale_layout}")
            scale = operand.global_scale
            if not isinstance(scale, Tensor):
                scale = operand.codes.new_full((), scale, dtype=torch.float32)
            arrays += [operand.codes, operand.scales, scale]
        else:
            kinds.append("dense")
            arrays.append(operand)
    ranks = [len(shape) for shape in shapes]
    extents = [extent for shape in shapes for extent in shape]
    return grouped_gemm(
        arrays, " ".join(kinds), handles, offsets, ranks, extents, getattr(torch, dtype)
    )
