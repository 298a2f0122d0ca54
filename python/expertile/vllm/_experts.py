"""vLLM's own methods still create, shard and load the weights. We pack them, and run them."""

from typing import Any, NamedTuple

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)

from expertile import Experts, QuantizedTensor, clamped_swiglu

logger = init_logger(f"vllm.{__name__}")


class Storage(NamedTuple):
    """The endings of the parameters `w13_*` (gate and up) and `w2_*` (down)."""

    format: str
    codes: str
    global_scale: str | None = None
    global_scale_divides: bool = False


# By name, since importing some of these needs a GPU.
STORAGES = {
    "ModelOptNvFp4FusedMoE": Storage("nvfp4", "weight", "weight_scale_2"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": Storage(
        "nvfp4", "weight_packed", "weight_global_scale", global_scale_divides=True
    ),
    "CompressedTensorsW4A4Mxfp4MoEMethod": Storage("mxfp4", "weight_packed"),
    "PackedMxfp4MoEMethod": Storage("mxfp4", "weight_packed"),
    "Mxfp4MoEMethod": Storage("mxfp4", "weight"),
    "GptOssMxfp4MoEMethod": Storage("mxfp4", "weight"),
}


stock_method = RoutedExperts._get_quant_method


def choose_method(layer: Any, *arguments: object) -> Any:
    """Takes the place of `stock_method`."""
    config = get_current_vllm_config_or_none()
    if config is None or not _is_asked_for(config.additional_config):
        return stock_method(layer, *arguments)
    with skip_checkpoint_backend_selection():
        method = stock_method(layer, *arguments)
    name = type(method).__name__
    if name not in STORAGES:
        logger.warning_once("expertile leaves to vLLM the experts that use %s.", name)
        return stock_method(layer, *arguments)
    if config.lora_config is not None:
        raise ValueError("expertile: LoRA is enabled, which is not implemented for its experts")
    _activation(layer)  # An unknown one is refused before any weight is read.
    logger.info_once("expertile runs the %s experts.", STORAGES[name].format.upper())
    # vLLM's loader branches on the method's class, and on its name.
    kind = type(name, (Kernels, type(method)), {"storage": STORAGES[name]})
    ours: Any = object.__new__(kind)
    vars(ours).update(vars(method))
    return ours


def _is_asked_for(additional_config: object) -> bool:
    asked = isinstance(additional_config, dict) and additional_config.get("expertile", False)
    if not isinstance(asked, bool):
        raise TypeError(f'additional_config: "expertile" is {asked!r}, expected true or false')
    return asked


class Kernels:
    """What replaces the kernels of one of vLLM's methods."""

    storage: Storage
    moe: Any

    accepts_quantized_input = False
    has_unpadded_output = False
    is_monolithic = False
    skip_forward_padding = False
    supports_eplb = False
    supports_expert_substitution = False
    supports_pre_processed_weights = False
    topk_indices_dtype = torch.int32

    def maybe_roundup_sizes(self, hidden_size: int, width: int, *_: object) -> tuple[int, int]:
        # Only gpt-oss has a loader that cuts the width in whole blocks, and pads the last rank's.
        pads = self.storage.format == "mxfp4" and self.moe.activation.value == "swigluoai"
        block = 32 if self.storage.format == "mxfp4" else 16
        if width % block and not pads:
            raise ValueError(
                f"expertile: each rank has experts of width {width}, expected a multiple of "
                f"{block}. Use fewer ranks, or --enable-expert-parallel"
            )
        return hidden_size, width + -width % block

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        self.experts = _build(layer, self.storage)
        # Whatever is clamped to either end of this table finds -1.
        self.local_ids = layer.expert_map
        if self.local_ids is not None:
            self.local_ids = torch.nn.functional.pad(self.local_ids, (0, 1), value=-1)
        for name, _ in list(layer.named_parameters(recurse=False)):
            if name.startswith(("w13_", "w2_")):
                delattr(layer, name)
        torch.cuda.empty_cache()  # The next layer's copy comes from the driver, not from PyTorch.

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: Any, topk_ids: Any, **_: object
    ) -> Any:
        """vLLM's runner adds the shared experts. Padding has id -1, or a stale one of any size."""
        if self.local_ids is not None:
            topk_ids = self.local_ids[topk_ids.clamp(-1, len(self.local_ids) - 1)]
        return self.experts(x, topk_ids, topk_weights)


def _activation(layer: Any) -> Any:
    name, limit = layer.activation.value, layer.swiglu_limit
    alpha, beta = layer.swiglu_alpha, layer.swiglu_beta
    if name == "swigluoai":  # These defaults are gpt-oss's.
        return clamped_swiglu(limit or 7.0, alpha or 1.702, 1.0 if beta is None else beta)
    if name in ("silu", "swigluoai_uninterleave") and limit is not None:
        return clamped_swiglu(limit, alpha or 1.0, beta or 0.0)
    plain = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu2_no_mul": "relu2"}
    if name not in plain or (limit, alpha, beta) != (None, None, None):
        raise ValueError(
            f"expertile: {layer.layer_name} has activation {name} (limit {limit}, alpha {alpha}, "
            f"beta {beta}), which is not implemented"
        )
    return plain[name]


def _build(layer: Any, storage: Storage) -> Experts:
    def weight(prefix: str, rows: slice, part: int) -> QuantizedTensor:
        codes = getattr(layer, f"{prefix}_{storage.codes}")
        scales = getattr(layer, f"{prefix}_weight_scale")
        scale = 1.0
        if storage.global_scale is not None:
            stored = getattr(layer, f"{prefix}_{storage.global_scale}").view(len(codes), -1)[
                :, part
            ]
            scale = 1 / stored if storage.global_scale_divides else stored
        return QuantizedTensor(codes[:, rows], scales[:, rows], scale, storage.format)

    width, whole = layer.intermediate_size_per_partition, slice(None)
    rows = {"gate": slice(width), "up": slice(width, None)}
    if not layer.activation.is_gated:
        rows = {"up": whole}
    elif layer.activation.value == "swigluoai":
        rows = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    widening = {name: weight("w13", rows[name], part) for part, name in enumerate(rows)}
    biases = {}
    if getattr(layer, "w13_bias", None) is not None:
        biases = {f"{name}_bias": layer.w13_bias[:, rows[name]] for name in rows}
        biases["down_bias"] = layer.w2_bias
    return Experts(
        widening.get("gate"),
        widening["up"],
        weight("w2", whole, 0),
        _activation(layer),
        weights_on_input=layer.apply_router_weight_on_input,
        **biases,
    )
