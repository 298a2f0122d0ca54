from collections.abc import Sequence
from typing import Any, TypeAlias

from expertile import _core
from expertile._arguments import wrong_type
from expertile._call import Call
from expertile._frameworks import Array, dtype_name
from expertile._quantize import QuantizedTensor, Weight, WeightView, finished_weight
from expertile._tracing import Immutable, is_traced, mark_written, operators

_OUT_DTYPES = ("float16", "bfloat16", "float32")


class PackedTensor(Immutable):
    """Matrices in the layout that their device multiplies fastest. It is immutable.

    Attributes:
        shape: [N, K] or [G, N, K].
        device: Such as "cuda:0".
        nbytes: The memory that it takes.
    """

    def __init__(self, native: _core.PackedTensor, dense_dtype: str | None) -> None:
        self._native = native
        self._dense_dtype = dense_dtype
        self.shape = native.shape
        self.device = native.device
        self.nbytes = native.bytes

    def __repr__(self) -> str:
        return f"PackedTensor(shape={self.shape}, device={self.device!r})"


Operand: TypeAlias = Weight | PackedTensor


def pack(weight: Weight) -> PackedTensor:
    """A copy of `weight`, [N, K] or [G, N, K], to be `b` in many calls of `grouped_gemm`.

    It waits for the current stream. Scales must be finite.
    """
    return PackedTensor(_core.pack(finished_weight("pack", "weight", weight)), _dense_dtype(weight))


def grouped_gemm(
    a: Weight | Sequence[Weight],
    b: Operand | Sequence[Operand],
    out: Array | Sequence[Array] | None = None,
    out_dtype: object = None,
    *,
    offsets: Array | None = None,
) -> Any:
    """Many products `a @ b.T` of unequal size in one launch, summed in float32.

    With lists, it returns the list of `a[i] @ b[i].T`, whose M, N and K may all differ. With
    `offsets`, it multiplies each group of the rows of `a` by its own matrix of `b`.

    Args:
        a: [M, K], dense or a `QuantizedTensor`; or a list of them, all of one type.
        b: [N, K], likewise, or from `pack`. With `offsets`, it is [G, N, K]. Without them, `a` and
            `b` may both have a batch axis in front.
        out: Where to write, with any strides: [M, N], or a list of them. It is returned.
        out_dtype: float16, bfloat16 or float32. By default that of `out`, or else of the first
            dense side, or else float16.
        offsets: int32 [G], on the device of `a`: the row at which each group ends. Rows past the
            last are set to zero.
    """
    if not isinstance(a, (list, tuple)):
        return _dispatch([a], [b], None if out is None else [out], out_dtype, offsets)[0]
    if offsets is not None:
        raise wrong_type("grouped_gemm", "a", a, "one matrix [M, K] with offsets")
    outs = None if out is None else _one_for_each(a, "out", out)
    return _dispatch(a, _one_for_each(a, "b", b), outs, out_dtype, None)


def _one_for_each(a: Sequence[Weight], name: str, given: object) -> Sequence[Any]:
    if not isinstance(given, (list, tuple)):
        raise wrong_type("grouped_gemm", name, given, "a list like a")
    if len(given) != len(a):
        raise ValueError(f"grouped_gemm: {name} has {len(given)} groups, expected {len(a)} like a")
    return given


def _dispatch(
    lefts: Sequence[Weight],
    rights: Sequence[Operand],
    outs: Sequence[Array] | None,
    out_dtype: object,
    offsets: Array | None,
) -> list[Array]:
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    if dtype is not None and dtype not in _OUT_DTYPES:
        expected = " or ".join(_OUT_DTYPES)
        raise TypeError(f"grouped_gemm: out_dtype is {dtype}, expected {expected}")
    if not lefts:
        return []
    arrays = [_main_array(each) for each in (*lefts, *rights) if not isinstance(each, PackedTensor)]
    if not is_traced(*arrays, *(outs or ())):
        return multiply(lefts, rights, outs, dtype, offsets)

    shapes = [_product_shape(a, b) for a, b in zip(lefts, rights, strict=True)]
    if dtype is None:
        dtype = _default_dtype(lefts[0], rights[0]) if outs is None else dtype_name(outs[0].dtype)
    results: list[Array] = operators().products([*lefts, *rights], offsets, shapes, dtype)
    if outs is None:
        return results
    return [out.copy_(result) for out, result in zip(outs, results, strict=True)]


def multiply(
    lefts: Sequence[Weight],
    rights: Sequence[Operand],
    outs: Sequence[Array] | None,
    dtype: str | None,
    offsets: Array | None,
) -> list[Array]:
    group = "group 0: " if offsets is None else ""
    call = Call("grouped_gemm", group + "a", _main_array(lefts[0]))
    native = _core.GroupedGemm()
    results = []
    for index, (a, b) in enumerate(zip(lefts, rights, strict=True)):
        group = group and f"group {index}: "
        a_view = _view(call, group + "a", a)
        b_view = b._native if isinstance(b, PackedTensor) else _view(call, group + "b", b)
        if outs is None:
            dtype = dtype or _default_dtype(a, b)
            out, out_view = call.output(_product_shape(a, b), dtype)
        else:
            out = outs[index]
            out_view = call.destination(group + "out", out)
            if dtype is not None and (found := dtype_name(out.dtype)) != dtype:
                raise TypeError(f"grouped_gemm: {group}out is {found}, expected out_dtype, {dtype}")
        native.add(a_view, b_view, out_view)
        results.append(out)
    if offsets is None:
        native.run(call)
    else:
        native.run_stack(call, call.view("offsets", offsets))
    mark_written(outs or ())
    return results


def _main_array(operand: Operand) -> Any:
    """What has the operand's shape, but for its last axis."""
    return operand.codes if isinstance(operand, QuantizedTensor) else operand


def _product_shape(a: Weight, b: Operand) -> tuple[int, ...]:
    # Slices take any rank, so it is the library that reports a wrong one.
    return (*_main_array(a).shape[:-1], *_main_array(b).shape[-2:-1])


def _view(call: Call, name: str, weight: Weight) -> WeightView:
    if isinstance(weight, QuantizedTensor):
        return weight._native(call.view, name + ".")
    return call.view(name, weight)


def _dense_dtype(operand: Operand) -> str | None:
    if isinstance(operand, PackedTensor):
        return operand._dense_dtype
    return None if isinstance(operand, QuantizedTensor) else dtype_name(operand.dtype)


def _default_dtype(a: Weight, b: Operand) -> str:
    dtype = _dense_dtype(a) or _dense_dtype(b)
    return dtype if dtype in _OUT_DTYPES else "float16"
