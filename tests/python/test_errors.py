"""A bad argument raises an error that names the operation, the argument and what was expected."""

import re

import numpy as np
import pytest
import torch

import expertile as et
import samples
from samples import HIDDEN, Layer


def raises(kind, message):
    return pytest.raises(kind, match=re.escape(message))


@pytest.mark.parametrize(
    ("field", "value", "kind", "message"),
    [
        ("top_k", 33, ValueError, "top_k is 33, expected 1 to 32"),
        ("top_k", 2**32 + 2, ValueError, "top_k is 4294967298, expected a 32-bit integer"),
        ("top_k", 2.0, TypeError, "top_k is of type float, expected int"),
        ("score", "relu", ValueError, 'score is "relu", expected "softmax" or "sigmoid"'),
        ("score", None, TypeError, "score is of type NoneType, expected str"),
        ("renormalize", "no", TypeError, "renormalize is of type str, expected bool"),
        ("scale", "2", TypeError, "scale is of type str, expected float"),
        ("scale", 1e300, ValueError, "scale is inf, expected a finite number"),
        ("top_groups", 2, ValueError, "top_groups is 2, expected 1 to groups (1)"),
        ("precision", "half", ValueError, 'precision is "half", expected "float32" or "input"'),
    ],
)
def test_routing(field, value, kind, message):
    with raises(kind, f"Routing: {message}"):
        et.Routing(**{field: value})


@pytest.mark.parametrize(
    ("logits", "kind", "message"),
    [
        ([[1.0]], TypeError, "logits is of type list, expected a PyTorch, NumPy or JAX array"),
        (np.zeros((2, 8)), TypeError, "logits is float64, expected float16 or bfloat16 or float32"),
        (torch.zeros(2, 8, dtype=torch.int8), TypeError, "logits (torch.int8 [2, 8]) cannot be"),
        (np.zeros((2, 8), ">f4"), TypeError, "logits (>f4 [2, 8]) cannot be read"),
        (np.zeros((2, 8), "f4, u1")["f0"], TypeError, "logits (float32 [2, 8]) cannot be read"),
        (
            np.ma.zeros((2, 8), "f4"),
            TypeError,
            "logits (float32 [2, 8]) cannot be read: it is mask",
        ),
        (torch.zeros(2, 8, device="meta"), ValueError, "logits (torch.float32 [2, 8]) cannot be"),
        (torch.zeros(2, 8).to_sparse(), ValueError, "logits (torch.float32 [2, 8]) cannot be"),
        (torch.zeros(2, 8, dtype=torch.cfloat).conj().imag, ValueError, "logits (torch.float32"),
        (torch.zeros(()), ValueError, "logits has shape [], expected [T, E]"),
    ],
    ids=[
        "list",
        "float64",
        "int8",
        "swapped",
        "field",
        "masked",
        "meta",
        "sparse",
        "negated",
        "0d",
    ],
)
def test_nothing_is_converted(logits, kind, message):
    with raises(kind, f"route: {message}"):
        et.route(logits, et.Routing(2))


def test_quantized_tensor():
    weight = samples.weight(3, 8, 32, "cpu", "nvfp4")
    codes, scales = weight.codes, weight.scales
    with raises(ValueError, "QuantizedTensor: scales has shape [3, 8, 1], expected [3, 8, 2]"):
        et.QuantizedTensor(codes, scales[..., :1])
    with raises(TypeError, "QuantizedTensor: scales is float32, expected float8_e4m3fn or uint8"):
        et.QuantizedTensor(codes, scales.float())
    with raises(TypeError, "QuantizedTensor: global_scale is float64, expected float32"):
        et.QuantizedTensor(codes, scales, weight.global_scale.double())
    with raises(ValueError, 'format is "int3", expected "nvfp4"'):
        et.QuantizedTensor(codes, scales, format="int3")
    with raises(ValueError, "quantize: weight has shape [8, 24], expected [..., N, K] with K a"):
        et.quantize(torch.zeros(8, 24))


def test_building_experts():
    gate, up, down = samples.projections(4, encoding=torch.bfloat16)
    with raises(ValueError, "Experts: down has shape [4, 64, 128], expected [4, 128, 64]"):
        et.Experts(gate, up, down.mT)
    with raises(TypeError, "Experts: up[1] is of type NoneType, expected"):
        et.Experts(gate, [up[0], None], down)
    with raises(ValueError, 'Experts: activation is "gelu", expected "swiglu"'):
        et.Experts(gate, up, down, activation="gelu")
    with raises(ValueError, 'device is "tpu", expected "cpu", "cuda" or "cuda:N"'):
        et.Experts(gate, up, down, device="tpu")
    with pytest.raises(et.DeviceError, match=r"cuda:99 does not exist|driver|cuInit"):
        et.Experts(gate, up, down, device="cuda:99")


def test_calling_experts(device):
    experts = samples.exact_experts(device)
    x = samples.exact_tokens(3, device)
    ids, weights = samples.first_expert(3, device)
    with raises(ValueError, "Experts: x has shape [3, 64], expected [..., 128]"):
        experts(x[:, :64], ids, weights)
    with raises(ValueError, "Experts: ids has shape [2, 1], expected [3, k]"):
        experts(x, ids[:2], weights[:2])
    with raises(TypeError, "Experts: ids is float32, expected int32 or int64"):
        experts(x, weights, ids)
    with raises(ValueError, "Experts: each token has 33 ids, expected at most 32"):
        experts(x, ids.expand(3, 33), weights.expand(3, 33))
    with raises(TypeError, "Experts: x is float64, expected"):
        experts(x.double(), ids, weights)


def test_building_a_layer():
    experts = samples.exact_experts("cpu")
    router_weight, routing = torch.zeros(4, HIDDEN), et.Routing(2)
    with raises(ValueError, "MoE: router_weight has shape [128, 4], expected [4, 128]"):
        et.MoE(router_weight.T, routing, experts)
    with raises(TypeError, "MoE: routing is of type Experts, expected Routing"):
        et.MoE(router_weight, experts, routing)
    with raises(ValueError, "MoE: top_k is 8, expected at most the 4 experts"):
        et.MoE(router_weight, et.Routing(8), experts)
    with raises(ValueError, "MoE: shared holds 4 experts, expected 1"):
        et.MoE(router_weight, routing, experts, shared=experts)


def test_checkpoint_error_is_a_value_error_and_survives_any_path(tmp_path):
    assert issubclass(et.CheckpointError, ValueError)
    with raises(et.CheckpointError, r"not-utf8-\xff"):
        et.MoE.from_checkpoint(tmp_path / "not-utf8-\udcff", device="cpu")
    with raises(TypeError, "MoE.from_checkpoint: folder is of type NoneType, expected a path"):
        et.MoE.from_checkpoint(None)


def test_devices_are_not_mixed(cuda):
    x = samples.normal(3, HIDDEN)
    with raises(ValueError, "MoE: x is on cpu, expected cuda:0"):
        Layer.random(cuda).build()(x)
    with raises(ValueError, "MoE: x is on cuda:0, expected cpu"):
        Layer.random().build()(x.to(cuda))
    with raises(ValueError, "Experts: ids is on cpu, expected cuda:0"):
        samples.exact_experts(cuda)(x.to(cuda), *samples.first_expert(3, "cpu"))


def test_frameworks_are_not_mixed_on_a_gpu(cuda):
    with raises(TypeError, "route: bias is of type Tensor, expected ndarray like the first array"):
        et.route(np.zeros((2, 8), "f4"), et.Routing(2), torch.zeros(8, device=cuda))
