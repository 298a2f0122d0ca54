from collections.abc import Callable
from os import PathLike
from typing import Any, TypeAlias

_Array: TypeAlias = Any
_Shape: TypeAlias = tuple[int, ...]
_Projection: TypeAlias = Tensor | QuantizedTensor | list[Tensor | QuantizedTensor]

class Tensor:
    def __init__(self, exporter: object, stored_as: str = "") -> None: ...

class Call:
    """One call of an operation. Its leading array decides the framework, device and stream."""

    lead: Tensor
    def __init__(self, operation: str, name: str, array: _Array) -> None: ...
    def view(self, name: str, array: _Array) -> Tensor: ...
    def destination(self, name: str, array: _Array) -> Tensor: ...
    def output(self, shape: _Shape, dtype: str, /) -> tuple[_Array, Tensor]: ...
    def run(self, function: Callable[..., None], /, *arguments: object) -> None:
        """Calls `function` with the stream as its last argument."""
    def wait(self) -> None: ...

class BackendStatus:
    name: str
    device: str
    available: bool
    detail: str

def backends() -> list[BackendStatus]: ...
def default_device() -> str: ...
def version() -> str: ...

class QuantizedTensor:
    shape: _Shape
    device: str
    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        global_scale: float | Tensor,
        format: str,
        scale_layout: str,
        /,
    ) -> None: ...
    def dequantize(self, out: Tensor, stream: int, /) -> None: ...
    def scales_shape(self, layout: str, /) -> _Shape: ...
    def copy_scales(self, layout: str, out: Tensor, stream: int, /) -> None: ...

def quantized_shapes(weight: Tensor, format: str, /) -> tuple[tuple[_Shape, str], ...]: ...
def quantize(weight: Tensor, out: QuantizedTensor, stream: int, /) -> None: ...

class PackedTensor:
    shape: _Shape
    device: str
    bytes: int

def pack(weight: Tensor | QuantizedTensor, /) -> PackedTensor: ...

class GroupedGemm:
    def add(
        self,
        a: Tensor | QuantizedTensor,
        b: Tensor | QuantizedTensor | PackedTensor,
        out: Tensor,
        /,
    ) -> None: ...
    def run(self, call: Call, /) -> None: ...
    def run_stack(self, call: Call, offsets: Tensor, /) -> None: ...

class Score: ...

def parse_score(name: str, /) -> Score: ...

class Routing:
    def __init__(
        self,
        top_k: int,
        score: Score,
        renormalize: bool,
        scale: float,
        groups: int,
        top_groups: int,
        group_rank: str,
        precision: str,
        /,
    ) -> None: ...
    def fields(self) -> tuple[int, str, bool, float, int, int, str, str]: ...

def route(logits: _Array, routing: Routing, bias: _Array | None, /) -> tuple[_Array, _Array]: ...
def topk(x: _Array, k: int, dim: int, largest: bool, sorted: bool, /) -> tuple[_Array, _Array]: ...

class Activation:
    name: str

def parse_activation(name: str, /) -> Activation: ...
def clamped_swiglu(limit: float, alpha: float, beta: float, /) -> Activation: ...

class Checkpoint:
    def __init__(self, folder: PathLike[str], /) -> None: ...
    def names(self) -> list[str]: ...
    def read(self, name: str, /) -> _Array: ...

def moe_layers(folder: PathLike[str], /) -> list[int]: ...

class Part:
    def __init__(self, index: int, count: int, /) -> None: ...

class Experts:
    activation: Activation
    count: int
    hidden_size: int
    intermediate_size: int
    weight_bytes: int
    device: str
    def __init__(
        self,
        gate: _Projection | None,
        up: _Projection,
        down: _Projection,
        activation: Activation,
        gate_bias: Tensor | None,
        up_bias: Tensor | None,
        down_bias: Tensor | None,
        weights_on_input: bool,
        batch_invariant: bool,
        device: str | None,
        activations: str,
        /,
    ) -> None: ...
    @staticmethod
    def from_checkpoint(
        folder: PathLike[str],
        layer: int | None,
        device: str,
        experts: Part,
        width: Part,
        quantize: str | None,
        activations: str,
        batch_invariant: bool,
        /,
    ) -> Experts: ...
    def run(self, x: _Array, ids: _Array, weights: _Array, /) -> _Array: ...

class RouterExtras:
    def __init__(
        self,
        logit_bias: Tensor | None,
        expert_scales: Tensor | None,
        shared_gate: Tensor | None,
        expert_table: Tensor | None,
        /,
    ) -> None: ...

class Latent:
    def __init__(
        self,
        to_experts: Tensor | QuantizedTensor,
        from_experts: Tensor | QuantizedTensor,
        norm: Tensor | None,
        epsilon: float,
        /,
    ) -> None: ...

class MoE:
    hidden_size: int
    needs_token_ids: bool
    routing: Routing
    experts: Experts
    shared: Experts | None
    def __init__(
        self,
        router_weight: Tensor,
        routing: Routing,
        experts: Experts,
        shared: Experts | None,
        router_bias: Tensor | None,
        extras: RouterExtras,
        latent: Latent | None,
        /,
    ) -> None: ...
    @staticmethod
    def from_checkpoint(
        folder: PathLike[str],
        layer: int | None,
        device: str,
        activations: str,
        batch_invariant: bool,
        /,
    ) -> MoE: ...
    def run(self, x: _Array, token_ids: _Array | None, /) -> _Array: ...
    def run_with_aux(self, x: _Array, token_ids: _Array | None, /) -> tuple[_Array, ...]: ...
