import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import expertile as et
import reference
import samples
from samples import DEEPSEEK_ROUTING, HIDDEN, Layer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_matches_float64(device, dtype):
    parts = Layer.random(device, dtype)
    layer = parts.build()
    for tokens in (1, 7, 300):
        x = samples.normal(tokens, HIDDEN, device=device, dtype=dtype)
        y = layer(x)
        assert (y.dtype, y.device) == (x.dtype, x.device)
        reference.assert_rows_close(y, parts.expected(x))


def test_softmax_layer_from_quantize(device):
    projections = [et.quantize(w) for w in samples.projections(8, device, torch.bfloat16)]
    router_weight = samples.normal(8, HIDDEN, device=device, deviation=0.1)
    routing = et.Routing(top_k=2)
    x = samples.normal(40, HIDDEN, device=device)
    y = et.MoE(router_weight, routing, et.Experts(*projections))(x)
    reference.assert_rows_close(y, reference.moe(x, router_weight, routing, projections))


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3), (0,), (2, 0)], ids=str)
def test_any_leading_axes(device, leading):
    layer = Layer.random(device).build()
    x = samples.normal(*leading, HIDDEN, device=device)
    assert torch.equal(layer(x), layer(x.view(-1, HIDDEN)).view(x.shape))


def test_aux(device):
    parts = Layer.random(device)
    layer = parts.build()
    x = samples.normal(2, 25, HIDDEN, device=device)
    y, aux = layer(x, return_aux=True)

    logits = reference.logits(parts.router_weight, x.flatten(0, 1))
    ids, weights = reference.route(logits, DEEPSEEK_ROUTING, parts.router_bias)
    expected = et.Aux(
        ids=ids.int(),
        weights=weights.float(),
        tokens_per_expert=ids.flatten().bincount(minlength=16),
        balance_loss=reference.balance_loss(logits, DEEPSEEK_ROUTING, ids).float(),
    )
    torch.testing.assert_close(aux, [tensor.to(device) for tensor in expected])
    assert torch.equal(y, layer(x))


def test_aux_of_no_tokens(device):
    _, aux = Layer.random(device).build()(samples.normal(0, HIDDEN, device=device), return_aux=True)
    assert aux.ids.shape == aux.weights.shape == (0, 4)
    assert aux.tokens_per_expert.tolist() == [0] * 16
    assert aux.balance_loss.item() == 0


def test_scale_multiplies_the_routed_experts_once(device):
    layer = et.MoE(
        torch.zeros(4, HIDDEN, dtype=torch.bfloat16),
        et.Routing(top_k=1, score="sigmoid", renormalize=True, scale=2.5),
        samples.exact_experts(device),
        shared=samples.exact_experts(device, down=[2]),
    )
    x = samples.exact_tokens(3, device)
    assert torch.equal(layer(x), samples.first_column([648] * 3, device))
    assert torch.equal(x, samples.exact_tokens(3, device))


@pytest.mark.parametrize("layout", samples.LAYOUTS)
def test_strided_weights_and_tokens_give_the_same_bits(device, layout):
    parts = Layer.random(device)
    x = samples.normal(33, HIDDEN, device=device)
    assert torch.equal(parts.build(layout)(layout(x)), parts.build()(x))


def test_weights_may_come_from_the_host(device):
    parts = Layer.random(device)
    layer = parts.build(torch.Tensor.cpu, device=torch.device(device))
    x = samples.normal(5, HIDDEN, device=device)
    assert layer.device == str(x.device)
    assert torch.equal(layer(x), parts.build()(x))


def test_keeps_its_own_copy_of_the_weights(device):
    given = []

    def remember(array):
        given.append(array)
        return array

    layer = Layer.random(device).build(remember)
    x = samples.normal(5, HIDDEN, device=device)
    before = layer(x)
    for array in given:
        array.zero_()
    assert torch.equal(layer(x), before)


def test_nan_stays_in_its_token(device):
    layer = Layer.random(device).build(batch_invariant=True)
    x = samples.normal(9, HIDDEN, device=device)
    clean = layer(x)
    x[4, 7] = torch.nan
    y = layer(x)
    others = [token for token in range(9) if token != 4]
    assert y[4].isnan().all()
    assert torch.equal(y[others], clean[others])


def test_batch_invariant(device):
    layer = Layer.random(device).build(batch_invariant=True)
    x = samples.normal(700, HIDDEN, device=device)
    whole = layer(x)
    for part in (slice(3, 4), slice(100, 117), slice(500, 700)):
        assert torch.equal(layer(x[part]), whole[part])


def test_threads_share_a_layer_and_get_the_same_bits(device):
    layer = Layer.random(device).build()
    batches = [samples.normal(tokens, HIDDEN, device=device) for tokens in (1, 9, 40, 200)] * 5
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(layer, batches))
    for x, y in zip(batches, results, strict=True):
        assert torch.equal(y, layer(x))


def test_a_module_that_holds_a_layer_can_be_copied():
    module = torch.nn.Module()
    module.layer = Layer.random().build()
    module.experts = module.layer.experts
    copied = copy.deepcopy(module)
    assert (copied.layer, copied.experts) == (module.layer, module.experts)


def test_attributes():
    layer = Layer.random().build()
    assert (layer.routing, layer.hidden_size, layer.device) == (DEEPSEEK_ROUTING, HIDDEN, "cpu")
    assert (layer.experts.count, layer.shared.intermediate_size) == (16, 96)
    assert repr(layer) == (
        f"MoE(routing={DEEPSEEK_ROUTING}, experts={layer.experts}, shared={layer.shared})"
    )


@pytest.mark.parametrize("shared_encoding", [None, "nvfp4", torch.bfloat16], ids=str)
def test_a_batch_too_wide_for_the_workspace_gives_the_bits_of_its_slices(cuda, shared_encoding):
    """Its results are made in passes over their columns, of which the last is ragged."""
    hidden, tokens = 4112, 13_000

    def experts(count, encoding):
        return et.Experts(
            *samples.projections(count, cuda, encoding, hidden, 64), batch_invariant=True
        )

    router_weight = samples.normal(32, hidden, device=cuda, deviation=0.02)
    shared = experts(1, shared_encoding) if shared_encoding else None
    layer = et.MoE(router_weight, et.Routing(top_k=16), experts(32, "nvfp4"), shared)
    x = samples.normal(tokens, hidden, device=cuda)
    assert torch.equal(layer(x), torch.cat([layer(part) for part in x.split(1000)]))
