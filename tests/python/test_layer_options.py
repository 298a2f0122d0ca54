"""Biases, weights on the input, and what some routers have besides, against float64."""

import pytest
import torch
from torch.nn.functional import relu

import expertile as et
import reference
from samples import HIDDEN, choices, normal, projections, transposed

COUNT = 6


def biases_for(names, intermediate, device, count=COUNT):
    widths = {"gate_bias": intermediate, "up_bias": intermediate, "down_bias": HIDDEN}
    return {name: transposed(normal(count, widths[name], device=device)) for name in names}


@pytest.mark.parametrize(
    ("gated", "names", "weights_on_input"),
    [
        (True, ["gate_bias", "up_bias", "down_bias"], False),
        (True, ["up_bias"], True),
        (False, ["up_bias", "down_bias"], True),
    ],
)
def test_experts_options(device, gated, names, weights_on_input):
    gate, up, down = projections(COUNT, device, torch.float16, intermediate=208)
    weights = (gate if gated else None, up, down)
    options = {**biases_for(names, 208, device), "weights_on_input": weights_on_input}
    experts = et.Experts(*weights, "swiglu" if gated else "relu2", **options)
    if not gated:
        options["activation"] = lambda up: relu(up) ** 2
    for tokens in (1, 30, 150, 400):
        x = normal(tokens, HIDDEN, device=device, dtype=torch.float16)
        ids, id_weights = choices(tokens, COUNT, 3, device)
        ids[::2, 1], id_weights[::2, 1] = -1, torch.nan  # A skipped slot adds no bias.
        expected = reference.experts(weights, x, ids, id_weights, **options)
        reference.assert_rows_close(experts(x, ids, id_weights), expected)


def test_fp8_takes_every_option(cuda):
    _, up, down = projections(COUNT, cuda, intermediate=208)
    options = {**biases_for(["up_bias", "down_bias"], 208, cuda), "weights_on_input": True}
    experts = et.Experts(None, up, down, "relu2", activations="fp8", **options)
    for tokens in (1, 300):
        arguments = (normal(tokens, HIDDEN, device=cuda), *choices(tokens, COUNT, 3, cuda))
        expected = reference.experts(
            (None, up, down), *arguments, lambda u: relu(u) ** 2, **options
        )
        assert (reference.values(experts(*arguments)) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("shared_width", [128, 96], ids=["merged", "apart"])
def test_router_extras(device, shared_width):
    count = 128  # The shared expert's logit then starts another band.
    routed = projections(count, device, torch.bfloat16)
    shared = projections(1, device, torch.bfloat16, intermediate=shared_width)
    router = normal(count, HIDDEN, device=device, deviation=0.1)
    gate = normal(HIDDEN, device=device, dtype=torch.float32, deviation=0.2)
    bias, scales = normal(count, device=device), normal(count, device=device)
    routing = et.Routing(3, renormalize=True)
    layer = et.MoE(
        router,
        routing,
        et.Experts(*routed, weights_on_input=True),
        et.Experts(*shared),
        logit_bias=bias,
        expert_scales=scales,
        shared_gate=gate,
    )
    for tokens in (1, 1100):
        x = normal(tokens, HIDDEN, device=device)
        ids, weights = reference.route(
            reference.logits(router, x) + reference.values(bias), routing
        )
        weights *= reference.values(scales)[ids]
        expected = reference.experts(routed, x, ids, weights, weights_on_input=True)
        gates = reference.logits(gate[None], x).sigmoid()
        expected += reference.experts(shared, x, torch.zeros(tokens, 1), gates)
        reference.assert_rows_close(layer(x), expected)


def layer_with_table(table, device="cpu"):
    weights, router = (
        projections(COUNT, device, torch.bfloat16),
        normal(COUNT, HIDDEN, deviation=0.1),
    )
    routing = et.Routing(2, "sqrt_softplus", renormalize=True, scale=1.5)
    return weights, router, et.MoE(router, routing, et.Experts(*weights), expert_table=table)


def test_expert_table(device):
    table = torch.randint(COUNT, (40, 2))
    weights, router, layer = layer_with_table(table, device)
    x = normal(5, 7, HIDDEN, device=device)
    token_ids = torch.randint(40, (7, 5)).T
    y, aux = layer(x, return_aux=True, token_ids=token_ids.to(device))

    ids = table[token_ids.flatten()]
    scores = reference.scores(reference.logits(router, x.flatten(0, 1)), layer.routing).gather(
        1, ids
    )
    expected = reference.experts(
        weights, x.flatten(0, 1), ids, 1.5 * scores / scores.sum(1)[:, None]
    )
    assert layer.needs_token_ids
    assert torch.equal(aux.ids.cpu().long(), ids)
    reference.assert_rows_close(y.flatten(0, 1), expected)

    token_ids[0, :2] = torch.tensor([-1, 40])
    spoilt = layer(x, token_ids=token_ids.to(device, torch.int32)).flatten(0, 1)
    assert spoilt[:2].isnan().all()
    assert torch.equal(spoilt[2:], y.flatten(0, 1)[2:])


def latent_layer(device="cpu", **changes):
    """Its router chooses every expert."""
    weights = projections(2, device)
    parts = {
        "to_experts": normal(HIDDEN, 200, device=device, deviation=0.07),
        "from_experts": et.quantize(normal(200, HIDDEN, device=device, deviation=0.1)),
        "norm": normal(HIDDEN, device=device),
    }
    latent = et.Latent(**parts | changes)
    router = torch.zeros(2, 200, device=device)
    return weights, latent, et.MoE(router, et.Routing(2), et.Experts(*weights), latent=latent)


def test_latent(device):
    weights, latent, layer = latent_layer(device)
    x = normal(50, 200, device=device)
    inner = reference.values(x) @ reference.values(latent.to_experts).T
    total = reference.experts(weights, inner, torch.arange(2).expand(50, 2), torch.ones(50, 2) / 2)
    normalized = torch.rms_norm(total, [HIDDEN], reference.values(latent.norm), latent.epsilon)
    expected = normalized @ reference.values(latent.from_experts).T
    reference.assert_rows_close(layer(transposed(x)), expected)
    assert layer(x[:0]).shape == (0, 200)
    if device != "cpu":
        with pytest.raises(TypeError, match=r"expected bfloat16 like latent\.to_experts"):
            layer(x.half())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"to_experts": torch.ones(8, 200)}, r"to_experts has shape \[8, 200\], expected \[128, H"),
        ({"to_experts": torch.ones(8)}, r"to_experts has shape \[8\], expected a matrix"),
        ({"from_experts": torch.ones(8, 8)}, r"from_experts has shape .*, expected \[200, 128\]"),
        ({"from_experts": et.quantize(torch.ones(200, HIDDEN) * torch.nan)}, "experts has the"),
        ({"norm": torch.ones(200)}, r"norm has shape \[200\], expected \[128\]"),
        ({"epsilon": 0.0}, "epsilon is 0, expected a positive number"),
    ],
)
def test_a_bad_latent_is_refused(changes, message):
    with pytest.raises(ValueError, match=rf"MoE: latent\..*{message}"):
        latent_layer(**changes)


def test_beside_a_latent_the_shared_expert_needs_its_own_batch_invariance():
    experts = et.Experts(*projections(2), batch_invariant=True)
    latent = et.Latent(normal(HIDDEN, HIDDEN), normal(HIDDEN, HIDDEN))
    with pytest.raises(ValueError, match="expected a batch_invariant shared"):
        et.MoE(
            normal(2, HIDDEN), et.Routing(2), experts, et.Experts(*projections(1)), latent=latent
        )


def test_bad_options_are_refused():
    gate, up, down = projections(COUNT)
    with pytest.raises(ValueError, match=r"down_bias has shape \[6, 64\], expected \[6, 128\]"):
        et.Experts(gate, up, down, down_bias=normal(COUNT, 64))
    with pytest.raises(ValueError, match="gate_bias is given, but no gate"):
        et.Experts(None, up, down, "relu2", gate_bias=normal(COUNT, 64))
    parts = (normal(COUNT, HIDDEN), et.Routing(2), et.Experts(gate, up, down))
    with pytest.raises(ValueError, match="shared_gate is given, but no shared expert"):
        et.MoE(*parts, shared_gate=normal(HIDDEN))
    with pytest.raises(ValueError, match="shared has weights_on_input"):
        et.MoE(*parts, et.Experts(*projections(1), weights_on_input=True))
    with pytest.raises(ValueError, match="row 1 of expert_table holds 6, expected 0 to 5"):
        layer_with_table(torch.tensor([[0, 1], [2, 6]]))
    layer = layer_with_table(torch.tensor([[0, 1]]))[2]
    with pytest.raises(ValueError, match="token_ids are missing"):
        layer(normal(3, HIDDEN))
    with pytest.raises(ValueError, match="expected one for each of the 3 tokens"):
        layer(normal(3, HIDDEN), token_ids=torch.zeros(2, dtype=torch.int64))
