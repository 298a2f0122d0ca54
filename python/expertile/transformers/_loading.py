"""Loading a model whose experts never exist in 16 bits.

transformers builds the model and loads everything else. Its hook for quantisers takes the experts'
modules out before that, and ours go in afterwards.
"""

import re
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from expertile import CheckpointError, Experts, _core, default_device
from expertile._arguments import wrong_type
from expertile.distributed import ExpertParallel, WidthParallel
from expertile.torch import Module
from expertile.transformers._llama4 import reroute_llama4

_OPERATION = "from_pretrained"
_SPLITS = {"experts": ExpertParallel, "width": WidthParallel}


def from_pretrained(
    name_or_folder: str | PathLike[str],
    quantize: str | None = None,
    *,
    device: object = None,
    experts_device: object = None,
    activations: str = "exact",
    split: str | None = None,
    group: Any = None,
    revision: str | None = None,
    **options: Any,
) -> Any:
    """A causal language model whose routed experts stay in their stored format.

    Its other quantised modules, such as attention, are decoded to the model's dtype.

    Args:
        name_or_folder: A folder, or a model of the Hugging Face Hub.
        quantize: A format, such as "nvfp4", to which 16-bit experts are rounded as they are read.
        device: Where the model runs; by default, `default_device()`.
        experts_device: Where its experts are kept and run; by default, `device`.
        activations: As for `Experts`.
        split: "experts" or "width" shares the experts out among the ranks of `group`, as
            `ExpertParallel` and `WidthParallel` do.
        group: A process group; by default, the world.
        revision: Of a model of the Hub.
        options: For transformers, such as `dtype` or `attn_implementation`.

    Raises:
        CheckpointError: A file or tensor is missing, damaged or not supported.
    """
    if split not in (None, *_SPLITS):
        raise ValueError(f'{_OPERATION}: split is {split!r}, expected "experts" or "width"')
    if "device_map" in options:
        raise TypeError(f"{_OPERATION}: device_map is given, expected device and experts_device")
    folder = _folder_of(name_or_folder, revision)
    layers = _core.moe_layers(folder)
    model = _load_without_experts(folder, layers, options)
    model.to(default_device() if device is None else device)

    place = model.device if experts_device is None else torch.device(experts_device)
    offload = place.type != model.device.type or place.index not in (None, model.device.index)
    building: dict[str, Any] = {"quantize": quantize, "activations": activations}
    for layer, name in zip(layers, model.hf_quantizer.removed, strict=True):
        where = (folder, layer, place if offload else model.device)
        if split is None:
            module = Module(Experts.from_checkpoint(*where, **building), offload=offload)
        else:
            module = _SPLITS[split].from_checkpoint(*where, group, offload=offload, **building)
        model.set_submodule(name, module.eval())
    return model


def _folder_of(name: str | PathLike[str], revision: str | None) -> Path:
    if not isinstance(name, str | PathLike):
        raise wrong_type(_OPERATION, "name_or_folder", name, "a name or a path")
    folder = Path(name).expanduser()
    if isinstance(name, str) and not folder.exists() and re.fullmatch(r"\w[^/]*(/[^/]+)?", name):
        wanted = {"allow_patterns": ["*.json", "*.safetensors"]}
        # Some publishers add a second copy of the weights, in a format of their own.
        unwanted = {"ignore_patterns": ["*/*", "consolidated*"]}
        return Path(snapshot_download(name, revision=revision, **wanted, **unwanted))
    return folder


@dataclass
class _LazyTensor:
    """transformers reads a tensor, by `[...]`, only if the model has a place for it."""

    checkpoint: _core.Checkpoint
    name: str

    def __getitem__(self, index: Any) -> Any:
        return self.checkpoint.read(self.name)[index]


def _config_and_class(folder: Path) -> tuple[Any, Any]:
    settings, _ = PreTrainedConfig.get_config_dict(folder)
    if settings.get("model_type") == "kimi_k2":  # It brings code of its own, which is never run.
        settings["model_type"] = "deepseek_v3"
    name = settings.get("model_type")
    if name in CONFIG_MAPPING:
        config = CONFIG_MAPPING[name].from_dict(settings)
        for classes in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
            if type(config) in classes:
                return config, classes[type(config)]
    raise CheckpointError(f"{folder}: transformers has no language model {name}")


def _load_without_experts(folder: Path, layers: list[int], options: dict[str, Any]) -> Any:
    config, kind = _config_and_class(folder)
    dtype = options.pop("dtype", "auto")
    if dtype == "auto":
        dtype = config.dtype or torch.bfloat16
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    if not isinstance(config, kind.config_class):  # The language model within a larger one.
        config = config.get_text_config()
    if (folder / "generation_config.json").exists():
        options.setdefault("generation_config", GenerationConfig.from_pretrained(folder))

    checkpoint = _core.Checkpoint(folder)
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict={name: _LazyTensor(checkpoint, name) for name in checkpoint.names()},
        quantization_config=_Settings("expertile", layers),
        dtype=dtype,
        output_loading_info=True,
        **options,
    )
    if report["missing_keys"]:  # transformers has filled them with random numbers.
        raise CheckpointError(f"{folder}: tensor {min(report['missing_keys'])} is missing")
    model.name_or_path = model.config.name_or_path = str(folder)
    return model


@register_quantization_config("expertile")
@dataclass
class _Settings(QuantizationConfigMixin):
    quant_method: str
    layers: list[int]


@register_quantizer("expertile")
class _Quantizer(HfQuantizer):
    is_trainable = False
    is_compileable = True

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: object) -> None:
        # Those that transformers itself runs through `experts_implementation`.
        found = [name for name, each in model.named_modules() if hasattr(each, "is_concatenated")]
        found += reroute_llama4(model)
        numbers = [re.findall(r"layers\.(\d+)\.", name) for name in found]
        if numbers != [[str(layer)] for layer in self.quantization_config.layers]:
            raise CheckpointError(
                f"{_OPERATION}: {type(model).__name__} has replaceable experts in {found}, "
                f"expected them in layers {self.quantization_config.layers}"
            )
        self.removed = found
        for name in found:
            model.set_submodule(name, torch.nn.Identity())
        ignored = {re.escape(f"{name}.") for name in found}
        model._keys_to_ignore_on_load_unexpected = ignored.union(
            model._keys_to_ignore_on_load_unexpected or ()
        )
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        # With a quantiser, transformers does not compare shapes.
        for name, tensor in model.state_dict().items():
            if tensor.shape != self._shapes[name]:
                raise CheckpointError(
                    f"{_OPERATION}: tensor {name} has shape {list(tensor.shape)}, "
                    f"expected {list(self._shapes[name])} as config.json describes it"
                )
