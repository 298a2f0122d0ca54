from os import PathLike
from typing import Literal, NamedTuple, overload

from expertile import _core
from expertile._arguments import flag, instance, number
from expertile._call import finished_view, optional_view
from expertile._experts import Experts, checkpoint_place
from expertile._frameworks import Array
from expertile._quantize import Weight, finished_weight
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


class Latent(NamedTuple):
    """For routed experts that work at a width L of their own, as in Nemotron-3 Super and Kimi K3.

    The router and the shared expert still read the layer's tokens.
    """

    to_experts: Weight
    """[L, H], dense or quantised."""
    from_experts: Weight
    """[H, L], likewise."""
    norm: Array | None = None
    """[L]: the weights of an RMS norm, which the experts' weighted sum passes through first."""
    epsilon: float = 1e-5
    """Of that norm."""


def _native_latent(latent: Latent) -> _core.Latent:
    return _core.Latent(
        finished_weight("MoE", "latent.to_experts", latent.to_experts),
        finished_weight("MoE", "latent.from_experts", latent.from_experts),
        optional_view("MoE", "latent.norm", latent.norm),
        number("MoE", "latent.epsilon", latent.epsilon),
    )


class MoE(Immutable):
    """A whole layer: router, routed experts and shared expert. Immutable, as `Experts` is.

    Args:
        router_weight: [E, H]. It is copied to the experts' device.
        routing: How logits become experts and weights.
        experts: The E routed experts.
        shared: One expert, of any width and format, that every token passes through.
        router_bias: [E], added to the scores that select the experts, but not to their weights.
        logit_bias: [E], added to the logits.
        expert_scales: [E], which multiply the weights.
        shared_gate: [H]. The shared expert's result is multiplied by sigmoid(shared_gate . x).
        expert_table: [V, k] of int32 or int64: the experts of each token id, in place of the
            router's choice. Calls then need `token_ids`.
        latent: The projections around routed experts that have a width of their own.
    """

    def __init__(
        self,
        router_weight: Array,
        routing: Routing,
        experts: Experts,
        shared: Experts | None = None,
        router_bias: Array | None = None,
        *,
        logit_bias: Array | None = None,
        expert_scales: Array | None = None,
        shared_gate: Array | None = None,
        expert_table: Array | None = None,
        latent: Latent | None = None,
    ) -> None:
        self._native = _core.MoE(
            finished_view("MoE", "router_weight", router_weight),
            instance("MoE", "routing", routing, Routing)._native,
            instance("MoE", "experts", experts, Experts)._native,
            None if shared is None else instance("MoE", "shared", shared, Experts)._native,
            optional_view("MoE", "router_bias", router_bias),
            _core.RouterExtras(
                optional_view("MoE", "logit_bias", logit_bias),
                optional_view("MoE", "expert_scales", expert_scales),
                optional_view("MoE", "shared_gate", shared_gate),
                optional_view("MoE", "expert_table", expert_table),
            ),
            None if latent is None else _native_latent(instance("MoE", "latent", latent, Latent)),
        )
        self._routing = routing
        self._experts = experts
        self._shared = shared
        self._hidden_size = self._native.hidden_size

    @classmethod
    def from_checkpoint(
        cls,
        folder: str | PathLike[str],
        layer: int | None = None,
        device: object = None,
        *,
        activations: str = "exact",
        batch_invariant: bool = False,
    ) -> "MoE":
        """One layer of a Hugging Face checkpoint, quantised or not.

        Args:
            folder: It holds config.json and the safetensors files.
            layer: By default, the first that has experts.
            device: "cpu", "cuda", "cuda:N" or a `torch.device`; by default, `default_device()`.
            activations: As for `Experts`.
            batch_invariant: As for `Experts`.

        Raises:
            CheckpointError: A file or tensor is missing, damaged or not supported.
        """
        operation = "MoE.from_checkpoint"
        native = _core.MoE.from_checkpoint(
            *checkpoint_place(operation, folder, layer, device),
            instance(operation, "activations", activations, str),
            flag(operation, "batch_invariant", batch_invariant),
        )
        moe = cls.__new__(cls)
        moe._native = native
        moe._routing = Routing(*native.routing.fields())
        moe._experts = Experts._wrap(native.experts)
        moe._shared = None if native.shared is None else Experts._wrap(native.shared)
        moe._hidden_size = native.hidden_size
        return moe

    @overload
    def __call__(
        self, x: Array, return_aux: Literal[False] = False, *, token_ids: Array | None = None
    ) -> Array: ...
    @overload
    def __call__(
        self, x: Array, return_aux: Literal[True], *, token_ids: Array | None = None
    ) -> tuple[Array, Aux]: ...
    def __call__(
        self, x: Array, return_aux: bool = False, *, token_ids: Array | None = None
    ) -> Array | tuple[Array, Aux]:
        """Runs the layer on `x`, [..., H] of float16 or bfloat16, or on the CPU float32.

        Returns an array like `x`, and with `return_aux` an `Aux` as well. `token_ids`, int32 or
        int64 with one for each token, are read only if the layer `needs_token_ids`. One that is not
        in its table makes that token's result NaN.
        """
        traced = is_traced(x)
        if not return_aux:
            return (
                operators().moe(x, self._handle, token_ids)
                if traced
                else self._native.run(x, token_ids)
            )
        if traced:
            sizes = (self._routing.top_k, self._experts.count)
            y, *aux = operators().moe_with_aux(x, *sizes, self._handle, token_ids)
        else:
            y, *aux = self._native.run_with_aux(x, token_ids)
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
    def needs_token_ids(self) -> bool:
        """Whether it has an expert table."""
        return self._native.needs_token_ids

    @property
    def hidden_size(self) -> int:
        """H"""
        return self._hidden_size

    @property
    def device(self) -> str:
        return self._experts.device

    def __repr__(self) -> str:
        return f"MoE(routing={self.routing}, experts={self.experts}, shared={self.shared})"
