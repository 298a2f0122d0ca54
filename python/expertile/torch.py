"""Layers as `torch.nn.Module`s. Importing this registers `torch.ops.expertile`."""

import warnings
from typing import Any

import torch
from torch.fx.experimental.sym_node import DynamicInt

from expertile import _operators  # noqa: F401
from expertile._arguments import flag, wrong_type
from expertile._experts import Experts
from expertile._moe import MoE

__all__ = ["Module"]


class Module(torch.nn.Module):
    """A module that is called as `layer` is.

    The packed weights are neither parameters nor buffers: `to` leaves them where they are, and
    `state_dict` lacks them.

    Args:
        layer: The `MoE` or `Experts` to run.
        offload: Copies the inputs to the layer's device, and the result back. It is for experts
            that stay in host memory while the rest of a model runs on a GPU.
    """

    def __init__(self, layer: MoE | Experts, *, offload: bool = False) -> None:
        super().__init__()
        if not isinstance(layer, MoE | Experts):
            raise wrong_type("Module", "layer", layer, "MoE or Experts")
        self.layer = layer
        # `torch.compile` takes a module's plain integers for constants, and would compile the
        # blocks of a model again for each of its layers.
        layer._handle = DynamicInt(layer._handle)
        self._offload_to = layer.device if flag("Module", "offload", offload) else None

    def forward(self, x: torch.Tensor, *choices: torch.Tensor, **options: Any) -> Any:
        if self._offload_to is None:
            return self.layer(x, *choices, **options)
        inputs, options = _moved(((x, *choices), options), self._offload_to)
        return _moved(self.layer(*inputs, **options), x.device)

    def extra_repr(self) -> str:
        return repr(self.layer)

    def _save_to_state_dict(self, *arguments: object) -> None:
        warnings.warn("state_dict() lacks the packed weights of expertile's layers", stacklevel=1)


def _moved(values: object, device: object) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.to(device), values)
