"""NumPy and JAX get the bits that PyTorch gets, in their own array type."""

import gc
import os
import weakref

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16 and float8_e4m3fn)
import numpy as np
import pytest
import torch

import expertile as et
import samples
from samples import HIDDEN, Layer

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def to_numpy(tensor):
    """Read-only, as arrays from a mapped file are."""
    name = str(tensor.dtype).removeprefix("torch.")
    data = tensor.cpu().flatten().view(torch.uint8).numpy().tobytes()
    return np.frombuffer(data, name).reshape(tensor.shape)


def to_jax(tensor):
    jax = pytest.importorskip("jax")
    try:
        place = jax.devices(tensor.device.type)[0]
    except RuntimeError as error:
        pytest.skip(str(error))
    return jax.device_put(to_numpy(tensor), place)


@pytest.fixture(params=["numpy-cpu", "jax-cpu", pytest.param("jax-cuda", marks=pytest.mark.gpu)])
def framework(request):
    """A conversion from PyTorch, and the device of the tensors to give it."""
    name, device = request.param.split("-")
    if device == "cuda":
        request.getfixturevalue("cuda")
    return {"numpy": to_numpy, "jax": to_jax}[name], device


def assert_same(arrays, tensors, like):
    for array, tensor in zip(arrays, tensors, strict=True):
        assert (type(array), array.device) == (type(like), like.device)
        np.testing.assert_array_equal(np.asarray(array), to_numpy(tensor), strict=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_layer(framework, dtype):
    convert, device = framework
    parts = Layer.random(device, dtype)
    layers = parts.build(convert), parts.build()
    batches = [samples.normal(tokens, HIDDEN, device=device, dtype=dtype) for tokens in (7, 7, 0)]
    # All results are held at once, so two that shared memory would show.
    results = [layers[0](convert(x), return_aux=True) for x in batches]
    for x, (y, aux) in zip(batches, results, strict=True):
        expected_y, expected_aux = layers[1](x, return_aux=True)
        assert_same([y, *aux], [expected_y, *expected_aux], like=convert(x))


def test_route_then_experts(framework):
    convert, device = framework
    experts = et.Experts(*samples.projections(8, device))
    x, logits = samples.normal(7, HIDDEN, device=device), samples.normal(7, 8, device=device)
    chosen, expected = (et.route(array, et.Routing(2)) for array in (convert(logits), logits))
    y = experts(convert(x), *chosen)
    assert_same([y, *chosen], [experts(x, *expected), *expected], like=convert(x))


@pytest.mark.parametrize("shape", [(3, 8, 32), (8, 32)], ids=str)
def test_quantize(framework, shape):
    convert, device = framework
    weight = samples.normal(*shape, device=device)
    actual, expected = (
        [w.codes, w.scales, w.global_scale, w.dequantize()]
        for w in (et.quantize(convert(weight)), et.quantize(weight))
    )
    assert_same(actual, expected, like=convert(weight))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_numpy_negative_strides(dtype):
    layer = Layer.random(dtype=dtype).build()
    x = samples.normal(7, HIDDEN, dtype=dtype)
    assert_same([layer(to_numpy(x)[::-1, ::-1])], [layer(x.flip(0, 1))], like=to_numpy(x))


def test_numpy_scalars_serve_as_numbers():
    assert et.Routing(np.int64(2), renormalize=np.True_, scale=np.float32(2.5)) == et.Routing(
        2, renormalize=True, scale=2.5
    )
    given = samples.weight(1, 8, 32, "cpu", "nvfp4")
    weight = et.QuantizedTensor(given.codes, given.scales, given.global_scale.numpy()[0])
    assert torch.equal(weight.dequantize(), given.dequantize())


def test_parameters_and_tensors_that_require_grad(device):
    parts = Layer.random(device)
    layer = parts.build(lambda w: torch.nn.Parameter(w, requires_grad=w.is_floating_point()))
    x = samples.normal(7, HIDDEN, device=device)
    y = layer(x.clone().requires_grad_() * 1)
    assert type(y) is torch.Tensor
    assert torch.equal(y, parts.build()(x))


def test_pytorch_without_the_exchange_api(device):
    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    layer = Layer.random(device).build()
    x = samples.normal(7, HIDDEN, device=device)
    assert torch.equal(layer(x.as_subclass(Older)), layer(x))
    assert torch.equal(et.topk(x.as_subclass(Older), 3).indices, et.topk(x, 3).indices)


@pytest.mark.parametrize("k", [1, 3, 70])
def test_results_are_aligned_and_outlive_the_call(k):
    x = samples.normal(5, HIDDEN, dtype=torch.float32)
    results = [et.topk(x + shift, k).values[1:] for shift in range(20)]
    for shift, values in enumerate(results):
        assert values.untyped_storage().data_ptr() % 64 == 0
        assert torch.equal(values, torch.topk(x + shift, k).values[1:])


def test_a_result_too_large_for_memory_is_refused():
    with pytest.raises(MemoryError):
        et.topk(torch.zeros(1, 1).expand(2**60, 2), 2)


def test_inference_mode_and_another_default_device(device):
    layer = Layer.random(device).build()
    x = samples.normal(7, HIDDEN, device=device)
    with torch.inference_mode(), torch.device("meta"):
        y = layer(x.clone())
    assert torch.equal(y, layer(x))


def test_arguments_are_let_go():
    arrays = []

    def watched(tensor):
        array = to_numpy(tensor).copy()
        arrays.append(weakref.ref(array))
        return array

    layer = Layer.random().build(watched)
    layer(watched(samples.normal(7, HIDDEN)))
    gc.collect()
    assert arrays
    assert all(array() is None for array in arrays)
