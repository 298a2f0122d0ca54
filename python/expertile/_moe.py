from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple, overload

from expertile import _core
from expertile._arguments import instance, integer, wrong_type
from expertile._call import finished_view
from expertile._devices import default_device, device_name
from expertile._experts import Experts
from expertile._frameworks import Array
from expertile._routing import Routing
from expertile._tracing import Immutable, is_traced, operators


class Aux(NamedTuple):
    """How a layer routed its T tokens, with T the product of the leading axes of x."""

    ids: Array
    """int32 [T, k], best first."""
    weights: Array
    """float32 [T, k]."""
    tokens_per_expert: Array
    """int64 [E]."""
    balance_loss: Array
    """float32 []: E times the sum over experts of (share of the choices) * (mean score), with each
    token's scores scaled to sum to one. It is 1 under an even load, and 0 with no tokens."""


class MoE(Immutable):
    """A whole layer: router, routed experts and shared expert. Immutable, as `Experts` is.

    Args:
        router_weight: [E, H]. It is copied to the experts' device.
        routing: How logits become experts and weights.
        experts: The E routed experts.
        shared: One expert, of any width and format, that every token passes through.
        router_bias: [E], added to the scores that select the experts, but not to their weights.
    """

    def __init__(
        self,
        router_weight: Array,
        routing: Routing,
        experts: Experts,
        shared: Experts | None = None,
        router_bias: Array | None = None,
    ) -> None:
        self._native = _core.MoE(
            finished_view("MoE", "router_weight", router_weight),
            instance("MoE", "routing", routing, Routing)._native,
            instance("MoE", "experts", experts, Experts)._native,
            None if shared is None else instance("MoE", "shared", shared, Experts)._native,
            None if router_bias is None else finished_view("MoE", "router_bias", router_bias),
        )
        self._routing = routing
        self._experts = experts
        self._shared = shared

    @classmethod
    def from_checkpoint(
        cls,
        folder: str | PathLike[str],
        layer: int | None = None,
        device: object = None,
        *,
        activations: str = "exact",
    ) -> "MoE":
        """One layer of a Hugging Face checkpoint, in NVFP4 or 16 bits.

        Args:
            folder: It holds config.json and the safetensors files.
            layer: By default, the first that has experts.
            device: "cpu", "cuda", "cuda:N" or a `torch.device`; by default, `default_device()`.
            activations: As for `Experts`.

        Raises:
            CheckpointError: A file or tensor is missing, damaged or not supported.
        """
        operation = "MoE.from_checkpoint"
        if not isinstance(folder, str | PathLike):
            raise wrong_type(operation, "folder", folder, "a path")
        native = _core.MoE.from_checkpoint(
            Path(folder).expanduser(),
            None if layer is None else integer(operation, "layer", layer),
            default_device() if device is None else device_name(device),
            instance(operation, "activations", activations, str),
        )
        moe = cls.__new__(cls)
        moe._native = native
        moe._routing = Routing(*native.routing.fields())
        moe._experts = Experts._wrap(native.experts)
        moe._shared = None if native.shared is None else Experts._wrap(native.shared)
        return moe

    @overload
    def __call__(self, x: Array, return_aux: Literal[False] = False) -> Array: ...
    @overload
    def __call__(self, x: Array, return_aux: Literal[True]) -> tuple[Array, Aux]: ...
    def __call__(self, x: Array, return_aux: bool = False) -> Array | tuple[Array, Aux]:
        """Runs the layer on `x`, [..., H] of float16 or bfloat16, or on the CPU float32.

        Returns an array like `x`, and with `return_aux` an `Aux` as well.
        """
        traced = is_traced(x)
        if not return_aux:
            return operators().moe(x, self._handle) if traced else self._native.run(x)
        if traced:
            sizes = (self._routing.top_k, self._experts.count)
            y, *aux = operators().moe_with_aux(x, *sizes, self._handle)
        else:
            y, *aux = self._native.run_with_aux(x)
        return y, Aux(*aux)

    @property
    def routing(self) -> Routing:
        return self._routing

    @property
    def experts(self) -> Experts:
        return self._experts

    @property
    def shared(self) -> Experts | None:
        return self._shared

    @property
    def hidden_size(self) -> int:
        """H"""
        return self._experts.hidden_size

    @property
    def device(self) -> str:
        return self._experts.device

    def __repr__(self) -> str:
        return f"MoE(routing={self.routing}, experts={self.experts}, shared={self.shared})"
