"""Mixture-of-Experts layers from 4-bit weights, on NVIDIA GPUs and on the CPU.

Every function takes PyTorch, NumPy or JAX arrays, and returns arrays of the same kind.
"""

from expertile import _core
from expertile._devices import Backend, backends, default_device
from expertile._errors import CheckpointError, DeviceError
from expertile._experts import Experts
from expertile._functions import clamped_swiglu
from expertile._grouped_gemm import PackedTensor, grouped_gemm, pack
from expertile._moe import Aux, Latent, MoE
from expertile._quantize import QuantizedTensor, quantize
from expertile._routing import Routing, route
from expertile._topk import TopK, topk

__version__ = _core.version()

__all__ = [
    "Aux",
    "Backend",
    "CheckpointError",
    "DeviceError",
    "Experts",
    "Latent",
    "MoE",
    "PackedTensor",
    "QuantizedTensor",
    "Routing",
    "TopK",
    "backends",
    "clamped_swiglu",
    "default_device",
    "grouped_gemm",
    "pack",
    "quantize",
    "route",
    "topk",
]
