"""Modules, operators, torch.compile and autograd."""

import copy
import gc

import pytest
import torch

import expertile as et
import expertile.torch
import samples
from samples import DEEPSEEK_ROUTING, HIDDEN, Layer

OPERATIONS = ["topk", "route", "experts", "moe", "moe_with_aux", "grouped_gemm"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, device, **options):
    """Inductor takes many seconds to build its first program for a CPU, so only a GPU gets it."""
    backend = "aot_eager" if device == "cpu" else "inductor"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def operation(name, device):
    """A function of tokens [T, HIDDEN], which gives a tuple of tensors."""
    layer = Layer.random(device).build()
    bias = samples.normal(HIDDEN, device=device)
    ids, weights = samples.choices(64, 16, 3, device)
    quantized = et.quantize(samples.normal(48, HIDDEN, device=device))
    scaled = et.QuantizedTensor(quantized.codes, quantized.scales, 0.25)
    packed = et.pack(samples.weight(2, 32, HIDDEN, device, "nvfp4"))
    ends = torch.tensor([2, 5], dtype=torch.int32, device=device)

    def with_aux(x):
        y, aux = layer(x, return_aux=True)
        return y, *aux

    return {
        "topk": lambda x: tuple(et.topk(x, 3, dim=0, largest=False)),
        "route": lambda x: et.route(x, DEEPSEEK_ROUTING, bias)[::-1],
        "experts": lambda x: (layer.experts(x, ids[: len(x)], weights[: len(x)]),),
        "moe": lambda x: (layer(x),),
        "moe_with_aux": with_aux,
        "grouped_gemm": lambda x: (
            *et.grouped_gemm([x, x[1:]], [quantized, scaled], out_dtype=torch.float32),
            et.grouped_gemm(x, packed, offsets=ends),
        ),
    }[name]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", OPERATIONS)
def test_opcheck(name, device):
    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments, options=None):
            if operator.namespace == "expertile":
                calls.append((operator, arguments))
            return operator(*arguments, **(options or {}))

    def comparable(tensor):  # opcheck cannot compare float8.
        return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()

    function = operation(name, device)
    x = samples.normal(7, HIDDEN, device=device).requires_grad_()
    with Recorder():
        function(x)
    assert {operator for operator, _ in calls} == {getattr(torch.ops.expertile, name).default}
    for operator, arguments in calls:
        torch.library.opcheck(operator, arguments, test_utils="test_autograd_registration")
        detached = torch.utils._pytree.tree_map_only(torch.Tensor, comparable, arguments)
        torch.library.opcheck(operator, detached)


@pytest.mark.parametrize("name", OPERATIONS)
def test_one_graph_serves_every_token_count(name, device):
    function = operation(name, device)
    fast = compiled(function, device)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (7, 33):
            x = samples.normal(tokens, HIDDEN, device=device)
            torch._dynamo.mark_dynamic(x, 0, min=6, max=63)
            assert_same(fast(x), function(x))


@pytest.mark.parametrize(
    ("name", "compiles"),
    [*((name, False) for name in OPERATIONS), ("moe", True), ("grouped_gemm", True)],
)
def test_only_a_backward_pass_raises(name, compiles):
    function = operation(name, "cpu")
    x = samples.normal(7, HIDDEN)
    results = (compiled(function, "cpu") if compiles else function)(x.clone().requires_grad_())
    assert_same(results, function(x))
    with pytest.raises(NotImplementedError, match=f"{name}: expertile is for inference"):
        results[0].sum().backward()


def test_a_backward_pass_to_routing_weights_or_a_matrix_raises():
    experts, x = Layer.random().build().experts, samples.normal(7, HIDDEN)
    ids, weights = samples.choices(7, 16, 3)
    matrix = torch.nn.Parameter(samples.normal(8, HIDDEN))
    for y in (experts(x, ids, weights.requires_grad_()), et.grouped_gemm(x, matrix)):
        with pytest.raises(NotImplementedError, match="no backward pass"):
            y.sum().backward()


def test_what_follows_a_layer_can_be_trained():
    model = torch.nn.Sequential(
        expertile.torch.Module(Layer.random().build()),
        torch.nn.Linear(HIDDEN, 1, dtype=torch.bfloat16),
    )
    model(samples.normal(7, HIDDEN)).sum().backward()
    assert model[1].weight.grad.abs().sum() > 0


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4", "fp8"])
def test_quantising_within_a_graph(format):
    weight = torch.nn.Parameter(samples.normal(3, 130, 160))
    torch.library.opcheck(torch.ops.expertile.quantize, (weight.detach(), format))
    found, expected = (f(weight, format) for f in (compiled(et.quantize, "cpu"), et.quantize))
    assert not expected.global_scale.requires_grad
    assert_same(found.dequantize(), expected.dequantize())


def test_a_compiled_product_writes_to_out():
    a, b, out = samples.normal(7, HIDDEN), samples.normal(8, HIDDEN), torch.zeros(8, 7).T
    compiled(et.grouped_gemm, "cpu")(a, b, out)
    assert_same(out, et.grouped_gemm(a, b, out_dtype=torch.float32))


def test_autograd_learns_that_out_was_overwritten():
    a, b = samples.normal(7, HIDDEN), samples.normal(8, HIDDEN)
    saved, trained = torch.zeros(7, 8), torch.ones(7, 8, requires_grad=True)
    loss = (saved * trained).sum()
    et.grouped_gemm(a, b, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    et.grouped_gemm(a, b, 2 * trained).sum().backward()
    assert not trained.grad.any()
    with torch.inference_mode():
        assert_same(et.grouped_gemm(a, b, torch.zeros(7, 8)), saved)


def test_modules_compiled_one_by_one_keep_their_own_layers():
    layers = [Layer.random().build() for _ in range(12)]  # More than PyTorch would recompile for.
    x = samples.normal(7, HIDDEN)
    for layer in layers:
        assert_same(compiled(expertile.torch.Module(layer), "cpu")(x), layer(x))


def test_a_module_is_copied_and_printed_and_warns_of_its_state():
    module = expertile.torch.Module(Layer.random().build())
    assert copy.deepcopy(module).layer is module.layer
    assert copy.copy(module.layer) is module.layer  # Another would outlive its number in graphs.
    assert "Module(MoE(routing=" in repr(module)
    with pytest.warns(UserWarning, match="lacks the packed weights"):
        assert not module.state_dict()
    with pytest.raises(TypeError, match="layer is of type str, expected MoE or Experts"):
        expertile.torch.Module("layer")


def test_an_exported_program_needs_its_layer():
    module, x = expertile.torch.Module(Layer.random().build()), samples.normal(7, HIDDEN)
    program = torch.export.export(module, (x,)).module()
    assert_same(program(x), module(x))
    del module.layer
    gc.collect()
    with pytest.raises(RuntimeError, match="must outlive the graphs"):
        program(x)


def test_offloading(device):
    layer, x = Layer.random().build(), samples.normal(7, HIDDEN)
    y, aux = expertile.torch.Module(layer, offload=True)(x.to(device), return_aux=True)
    assert y.device.type == aux.ids.device.type == device
    assert_same(y.cpu(), layer(x))


def test_cuda_graphs_made_by_the_compiler(cuda):
    layer = Layer.random(cuda).build()
    fast = compiled(lambda x: layer(x) * 2, cuda, mode="reduce-overhead")
    for _ in range(4):
        x = samples.normal(7, HIDDEN, device=cuda)
        assert_same(fast(x), layer(x) * 2)
