"""`make test-vllm` runs these, on vLLM's CPU platform, with the package installed beside vLLM."""

import os
from unittest.mock import patch

import pytest

os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    TRITON_INTERPRET="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
)


@pytest.fixture(autouse=True)
def without_the_kernels_of_vllm():
    """Its wheel on PyPI has none for a CPU, so its linear layers use PyTorch's."""
    import torch

    name = "vllm.model_executor.layers.utils.check_cpu_sgl_kernel"
    with patch(name, return_value=False), torch.no_grad():
        yield
