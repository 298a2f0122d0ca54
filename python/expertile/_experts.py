from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from expertile import _core
from expertile._arguments import flag, instance, integer, wrong_type
from expertile._call import optional_view
from expertile._devices import default_device, device_name
from expertile._frameworks import Array
from expertile._functions import TileFunction, activation_of
from expertile._quantize import Weight, WeightView, finished_weight
from expertile._tracing import Immutable, is_traced, operators

Projection: TypeAlias = Weight | Sequence[Weight]


class Experts(Immutable):
    """E feed-forward networks, down(activation(gate x, up x)).

    Building packs a private copy of the weights and compiles every kernel that a call can need.
    The result is immutable, and any number of threads and streams may call it at once.

    Args:
        gate: [E, I, H], dense or a `QuantizedTensor`; or a list of E such matrices [I, H]. None if
            the activation takes up alone.
        up: Like `gate`, and of the same type.
        down: [E, H, I], likewise.
        activation: "swiglu", "geglu", "geglu_tanh", "relu2" (with no gate), `clamped_swiglu(...)`,
            or an elementwise function of (gate, up) or of (up) under `expertile.tile.jit`.
        batch_invariant: Makes the bits of a token's result independent of the rest of its batch.
        device: Where the experts run; by default, where their weights are.
        activations: "fp8" rounds tokens, activations and NVFP4 weights to e4m3, on a Hopper GPU.
            It is lossy, and faster for large batches.
        gate_bias: [E, I], added to the gate's result.
        up_bias: [E, I], likewise.
        down_bias: [E, H], likewise, before the token's weight is applied.
        weights_on_input: A token's weight scales the expert's input instead of its result.

    Attributes:
        count: E.
        hidden_size: H.
        intermediate_size: I.
        activation: Its name.
        weight_bytes: The memory that the packed weights take.
        device: Such as "cuda:0".
    """

    def __init__(
        self,
        gate: Projection | None,
        up: Projection,
        down: Projection,
        activation: str | _core.Activation | TileFunction = "swiglu",
        batch_invariant: bool = False,
        *,
        device: object = None,
        activations: str = "exact",
        gate_bias: Array | None = None,
        up_bias: Array | None = None,
        down_bias: Array | None = None,
        weights_on_input: bool = False,
    ) -> None:
        native = _core.Experts(
            None if gate is None else _projection("gate", gate),
            _projection("up", up),
            _projection("down", down),
            activation_of(activation),
            optional_view("Experts", "gate_bias", gate_bias),
            optional_view("Experts", "up_bias", up_bias),
            optional_view("Experts", "down_bias", down_bias),
            flag("Experts", "weights_on_input", weights_on_input),
            flag("Experts", "batch_invariant", batch_invariant),
            None if device is None else device_name(device),
            instance("Experts", "activations", activations, str),
        )
        self._hold(native)

    @classmethod
    def from_checkpoint(
        cls,
        folder: str | PathLike[str],
        layer: int | None = None,
        device: object = None,
        *,
        quantize: str | None = None,
        experts_part: tuple[int, int] = (0, 1),
        width_part: tuple[int, int] = (0, 1),
        activations: str = "exact",
        batch_invariant: bool = False,
    ) -> "Experts":
        """The routed experts of one layer. The other arguments are those of `MoE.from_checkpoint`.

        Args:
            quantize: A format, such as "nvfp4", to which dense weights are rounded on `device`.
            experts_part: (i, n) reads only part i of n consecutive parts of the experts.
            width_part: Likewise, of every expert's channels. The results of all parts add up.
        """
        operation = "Experts.from_checkpoint"
        native = _core.Experts.from_checkpoint(
            *checkpoint_place(operation, folder, layer, device),
            _part(operation, "experts_part", experts_part),
            _part(operation, "width_part", width_part),
            None if quantize is None else instance(operation, "quantize", quantize, str),
            instance(operation, "activations", activations, str),
            flag(operation, "batch_invariant", batch_invariant),
        )
        return cls._wrap(native)

    def _hold(self, native: _core.Experts) -> None:
        # Copies, since `torch.compile` cannot trace the native object's properties.
        self._native = native
        self.count = native.count
        self.hidden_size = native.hidden_size
        self.intermediate_size = native.intermediate_size
        self.activation = native.activation.name
        self.weight_bytes = native.weight_bytes
        self.device = native.device

    @classmethod
    def _wrap(cls, native: _core.Experts) -> "Experts":
        experts = cls.__new__(cls)
        experts._hold(native)
        return experts

    def __call__(self, x: Array, ids: Array, weights: Array) -> Array:
        """y[t] = sum over j of weights[t, j] * expert ids[t, j] of x[t].

        `x` is [..., H] of float16 or bfloat16, or on the CPU float32, and the result is like it.
        `ids` (int32 or int64) and `weights` are [..., k]. An id outside [0, E) is skipped.
        """
        if is_traced(x, ids, weights):
            return operators().experts(x, ids, weights, self._handle)
        return self._native.run(x, ids, weights)

    def __repr__(self) -> str:
        return (
            f"Experts(count={self.count}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, device={self.device!r})"
        )


def checkpoint_place(
    operation: str, folder: object, layer: object, device: object
) -> tuple[Path, int | None, str]:
    if not isinstance(folder, str | PathLike):
        raise wrong_type(operation, "folder", folder, "a path")
    return (
        Path(folder).expanduser(),
        None if layer is None else integer(operation, "layer", layer),
        default_device() if device is None else device_name(device),
    )


def _part(operation: str, name: str, part: object) -> _core.Part:
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise wrong_type(operation, name, part, "a pair (index, count)")
    return _core.Part(*(integer(operation, name, each) for each in part))


def _projection(name: str, projection: Projection) -> WeightView | list[WeightView]:
    if isinstance(projection, list | tuple):
        return [
            finished_weight("Experts", f"{name}[{expert}]", weight)
            for expert, weight in enumerate(projection)
        ]
    return finished_weight("Experts", name, projection)
