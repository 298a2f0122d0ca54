from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import TypeAlias

from expertile import _core
from expertile._arguments import instance
from expertile._call import Call, finished_view
from expertile._frameworks import Array, dtype_name
from expertile._tracing import is_traced, operators


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """Matrices [..., N, K] worth code * scale * global scale. It copies nothing.

    format   codes                     scales
    "nvfp4"  e2m1 [..., N, K/2]        float8_e4m3fn [..., N, K/16]
    "mxfp4"  e2m1 [..., N, K/2]        float8_e8m0fnu [..., N, K/32]
    "int4"   nibble - 8 [..., N, K/2]  bfloat16, float16 or float32 [..., N, K/G]; 32 divides G
    "fp8"    float8_e4m3fn [..., N, K] float32 [..., ceil(N/128), ceil(K/128)]

    Attributes:
        codes: Those of four bits are uint8 or float4_e2m1fn_x2, with even k in the low nibble.
        scales: Those of one byte may be uint8, as may the codes of "fp8".
        global_scale: A number, or float32 [...] with one for each matrix. It multiplies.
        format: One of the above.
        scale_layout: "row_major", or for e2m1 "swizzled", Blackwell's padded order. Swizzled scales
            may have any shape, and are read in its row-major order, except that CuTe's view of
            them, [32, 4, rows/128, 4, columns/4, batch], is recognised.
    """

    codes: Array
    scales: Array
    global_scale: float | Array = 1.0
    format: str = "nvfp4"
    scale_layout: str = "row_major"

    def __post_init__(self) -> None:
        instance("QuantizedTensor", "format", self.format, str)
        instance("QuantizedTensor", "scale_layout", self.scale_layout, str)
        if not is_traced(self.codes):  # Else the operator that takes it makes this check.
            self._native()

    @property
    def shape(self) -> tuple[int, ...]:
        """[..., N, K]"""
        return self._native().shape

    @property
    def device(self) -> str:
        return self._native().device

    def dequantize(self) -> Array:
        """The values, as float32 [..., N, K]."""
        call = Call("dequantize", "codes", self.codes)
        native = self._native()
        values, out = call.output(native.shape, "float32")
        call.run(native.dequantize, out)
        return values

    def with_scale_layout(self, scale_layout: str) -> "QuantizedTensor":
        """The same codes and global scale, with a copy of the scales in that layout.

        Swizzled scales have their rows and columns padded with zeros, to 128 and to 4.
        """
        call = Call("with_scale_layout", "codes", self.codes)
        native = self._native()
        instance("with_scale_layout", "scale_layout", scale_layout, str)
        scales, out = call.output(native.scales_shape(scale_layout), dtype_name(self.scales.dtype))
        call.run(native.copy_scales, scale_layout, out)
        return replace(self, scales=scales, scale_layout=scale_layout)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(shape={self.shape}, format={self.format!r}, "
            f"scale_layout={self.scale_layout!r}, device={self.device!r})"
        )

    def _native(
        self, view: Callable[[str, Array], _core.Tensor] | None = None, prefix: str = ""
    ) -> _core.QuantizedTensor:
        # Views are not kept, since PyTorch can give a parameter other memory at any time.
        view = view or Call("QuantizedTensor", "codes", self.codes).view
        scale = self.global_scale
        return _core.QuantizedTensor(
            view(prefix + "codes", self.codes),
            view(prefix + "scales", self.scales),
            # A float is a Real too, but that takes ten times as long to find out.
            float(scale)
            if isinstance(scale, (float, Real))
            else view(prefix + "global_scale", scale),
            self.format,
            self.scale_layout,
        )


Weight: TypeAlias = Array | QuantizedTensor
WeightView: TypeAlias = _core.Tensor | _core.QuantizedTensor


def finished_weight(operation: str, name: str, weight: Weight) -> WeightView:
    """As `finished_view`, for dense or quantised values."""
    if isinstance(weight, QuantizedTensor):
        return weight._native(partial(finished_view, operation), f"{name}.")
    return finished_view(operation, name, weight)


def quantize(weight: Array, format: str = "nvfp4") -> QuantizedTensor:
    """Rounds `weight`, [..., N, K] of float16, bfloat16 or float32, on its own device.

    K is a multiple of 16, and for "mxfp4" and "int4" of 32. With "nvfp4", each matrix gets its own
    global scale; with the others, that is 1.
    """
    instance("quantize", "format", format, str)
    traced = is_traced(weight)
    codes, scales, global_scale = (
        operators().quantize(weight.detach(), format) if traced else rounded(weight, format)
    )
    return QuantizedTensor(codes, scales, global_scale, format)


def rounded(weight: Array, format: str) -> tuple[Array, Array, Array]:
    call = Call("quantize", "weight", weight)
    shapes = _core.quantized_shapes(call.lead, format)
    codes, scales, global_scale = (call.output(shape, dtype)[0] for shape, dtype in shapes)
    result = QuantizedTensor(codes, scales, global_scale, format)
    call.run(_core.quantize, call.lead, result._native())
    return codes, scales, global_scale
