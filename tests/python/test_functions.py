"""Activations and scores, built in and written by users, against float64."""

import pickle
import runpy
from pathlib import Path

import pytest
import torch
from torch.nn.functional import gelu, relu, silu

import expertile as et
import expertile.tile as tl
import reference
from samples import choices, normal, projections

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_functions.py"))


def gpt_oss(gate, up):
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


@tl.jit
def softsign(x):
    return x / (1 + tl.abs(x))


@tl.jit
def nan_at_zero(gate, up):
    return softsign(gate) * up / tl.abs(up) * tl.abs(up)


@tl.jit
def of_other_types(up, POWER: tl.constexpr = 2):
    sign = 1 - 2 * (up.to(tl.uint32, bitcast=True) >> 31).to(tl.int64)
    power = tl.libdevice.atan(up.to(tl.float64))
    for _ in tl.static_range(POWER - 1):
        power *= power
    return sign * power


ACTIVATIONS = {
    "geglu": ("geglu", lambda g, u: gelu(g) * u),
    "geglu_tanh": ("geglu_tanh", lambda g, u: gelu(g, approximate="tanh") * u),
    "relu2": ("relu2", lambda u: relu(u) ** 2),
    "clamped": (et.clamped_swiglu(2), lambda g, u: silu(g.clamp(max=2)) * u.clamp(-2, 2)),
    "clamped_as_gpt_oss": (et.clamped_swiglu(7, 1.702, 1), gpt_oss),
    "gpt_oss": (EXAMPLE["gpt_oss"], gpt_oss),
    "kimi_k3": (
        EXAMPLE["kimi_k3"],
        lambda g, u: 100 * (g / 4).tanh() * g.sigmoid() * (u / 25).tanh(),
    ),
    "nan_at_zero": (nan_at_zero, lambda g, u: g / (1 + g.abs()) * u),
    "of_other_types": (of_other_types, lambda u: u.sign() * u.atan() ** 2),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(device, name):
    activation, exact = ACTIVATIONS[name]
    dtype = torch.float32 if device == "cpu" else torch.float16
    gate, up, down = projections(3, device, dtype, intermediate=75)
    weights = (gate if exact.__code__.co_argcount == 2 else None, up, down)
    experts = et.Experts(*weights, activation)
    for tokens in (2, 130):
        x = normal(tokens, 128, device=device, dtype=dtype, deviation=4)
        chosen = choices(tokens, 3, 2, device)
        expected = reference.experts(weights, x, *chosen, activation=exact)
        reference.assert_rows_close(experts(x, *chosen), expected)


@tl.jit
def swiglu(gate, up):
    return gate * tl.sigmoid(gate) * up


def test_built_in_activation_is_the_same_as_a_users(device):
    weights = projections(4, device, torch.bfloat16)
    arguments = (normal(40, 128, device=device), *choices(40, 4, 2, device))
    assert torch.equal(et.Experts(*weights, swiglu)(*arguments), et.Experts(*weights)(*arguments))


@tl.jit
def exponential(x):
    return tl.libdevice.exp(x)


@tl.jit
def logarithm(x):
    return tl.log(x)


@tl.jit
def log1p(x):
    return tl.libdevice.log1p(x)


@tl.jit
def tanh(x):
    return tl.libdevice.tanh(x)


@tl.jit
def bounded(x):
    return tl.maximum(tl.minimum(x, 3.0), -x)


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (exponential, torch.exp),
        (logarithm, torch.log),
        (log1p, torch.log1p),
        (tanh, torch.tanh),
        (bounded, lambda x: x.fmin(torch.tensor(3.0)).fmax(-x)),
    ],
    ids=["exp", "log", "log1p", "tanh", "bounded"],
)
def test_functions_hold_over_the_whole_range(device, function, exact):
    sizes = torch.tensor([0, 1e-42, 1, 88.5, 89, 103, 105, torch.inf, torch.nan])
    sizes = torch.cat([sizes, torch.logspace(-37, 38, 400), torch.linspace(0, 100, 400)])
    x = torch.cat([sizes, -sizes])[:, None]
    _, y = et.route(x.to(device), et.Routing(1, function))
    torch.testing.assert_close(
        y.cpu(), exact(x.double()).float(), rtol=6e-7, atol=3e-45, equal_nan=True
    )


@tl.jit
def above_lowest(logits):
    return logits - tl.min(logits, axis=0)


@tl.jit
def falling(logits):
    return -logits


@tl.jit
def near_the_best(logits):
    distance = tl.abs(tl.arange(0, logits.shape[0]) - tl.argmax(logits, 0))
    return tl.sigmoid(logits) / (1 + distance)


@tl.jit
def merge_moments(count, mean, other_count, other_mean):
    total = count + other_count
    return total, mean + (other_mean - mean) * other_count / total


@tl.jit
def above_mean(logits):
    _, mean = tl.reduce((tl.full(logits.shape, 1, tl.int64), logits), 0, merge_moments)
    return tl.exp(logits - mean)


def distances(x):
    return (torch.arange(x.shape[1]) - x.argmax(1, keepdim=True)).abs()


SCORES = {
    "standardized": (
        EXAMPLE["standardized_softmax"],
        lambda x: torch.layer_norm(x, x.shape[1:], eps=1e-6).softmax(1),
    ),
    "above_lowest": (above_lowest, lambda x: x - x.amin(1, keepdim=True)),
    "falling": (falling, torch.neg),
    "near_the_best": (near_the_best, lambda x: x.sigmoid() / (1 + distances(x))),
    "above_mean": (above_mean, lambda x: (x - x.mean(1, keepdim=True)).exp()),
}


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize(("count", "top_k"), [(5, 5), (60, 4), (256, 8), (1000, 22)])
def test_score(device, name, count, top_k):
    score, exact = SCORES[name]
    logits = normal(1100, count, device=device, dtype=torch.float32) + 5
    routing = et.Routing(top_k, score, renormalize=True, scale=2)
    ids, weights = et.route(logits, routing)

    scores = exact(reference.values(logits))
    best = scores.topk(top_k).values
    torch.testing.assert_close(scores.gather(1, ids.cpu().long()), best, rtol=1e-5, atol=0)
    expected = 2 * best / best.sum(1, keepdim=True)
    torch.testing.assert_close(reference.values(weights), expected, rtol=2e-5, atol=0)
    # A GPU gives few tokens larger teams.
    few = et.route(logits[:9], routing)
    assert torch.equal(few[0], ids[:9])
    assert torch.equal(few[1], weights[:9])


@tl.jit
def sigmoid(logits):
    return tl.sigmoid(logits)


def test_score_in_a_layer_with_groups_and_a_bias(device):
    weights = projections(24, device, torch.bfloat16)
    router = normal(24, 128, device=device, deviation=0.1)
    bias = normal(24, device=device, deviation=0.1)
    x = normal(50, 128, device=device)
    options = {"top_k": 3, "renormalize": True, "groups": 4, "top_groups": 2}
    layer = et.MoE(router, et.Routing(score=sigmoid, **options), et.Experts(*weights), None, bias)
    y, aux = layer(x, return_aux=True)

    built_in = et.Routing(score="sigmoid", **options)
    reference.assert_rows_close(y, reference.moe(x, router, built_in, weights, None, bias))
    loss = reference.balance_loss(reference.logits(router, x), built_in, aux.ids.cpu())
    assert aux.balance_loss.item() == pytest.approx(loss.item(), rel=1e-5)


@tl.jit
def positive_part(logits):
    return tl.maximum(logits, 0.0)


def test_scores_that_sum_to_zero_stay_as_they_are(device):
    logits = torch.tensor([[-1.0, -2, -3], [1e-20, -1, 3e-20]], device=device)
    ids, weights = et.route(logits, et.Routing(2, positive_part, renormalize=True))
    assert ids.tolist() == [[0, 1], [2, 0]]
    torch.testing.assert_close(weights.cpu(), torch.tensor([[0, 0], [0.75, 0.25]]))


def test_routing_with_a_function_is_a_value():
    routing = et.Routing(2, positive_part)
    assert pickle.loads(pickle.dumps(routing)) == routing
    assert routing != et.Routing(2, sigmoid)


@tl.jit
def misbehaves(x, HOW: tl.constexpr):
    result = x
    if HOW == "sum":
        result = x / tl.sum(x)
    elif HOW == "program_id":
        result = x + tl.program_id(0)
    elif HOW == "load":
        result = tl.load(x.to(tl.int64).to(tl.pointer_type(tl.float32)))
    elif HOW == "print":
        tl.device_print("x", x)
    elif HOW == "branch":
        if tl.sum(x) > 0:
            result = -x
    elif HOW == "loop":
        for _ in range(3):
            result *= x
    elif HOW == "cumsum":
        result = tl.cumsum(x)
    elif HOW == "flip":
        result = tl.flip(x)
    elif HOW == "halves":
        halves = tl.reshape(x, (2, x.shape[0] // 2))
        result = tl.reshape(halves / tl.sum(halves, 0, keep_dims=True), x.shape)
    elif HOW == "scalar":
        result = tl.max(x)
    elif HOW == "bool":
        result = x > 0
    elif HOW == "pair":
        result = (x, x)
    return result


def misbehaving(how):
    @tl.jit
    def function(x):
        return misbehaves(x, how)

    return function


LINE = r"test_functions\.py:\d+: "
EITHER = [
    ("program_id", LINE + ".* cannot use program_id"),
    ("load", LINE + ".* cannot use load"),
    ("print", LINE + ".* cannot use print"),
    ("loop", LINE + ".* cannot loop as it runs: use static_range"),
    ("bool", r"function gives int1.*, expected fp32"),
    ("pair", "function returns tuple, expected one tile"),
]


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        *EITHER,
        ("sum", LINE + "the activation function must be elementwise, so it cannot use a red"),
    ],
)
def test_activation_is_refused_with_the_reason(how, reason):
    _, up, down = projections(2)
    with pytest.raises((ValueError, TypeError), match=reason):
        et.Experts(None, up, down, misbehaving(how))


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        *EITHER,
        ("branch", LINE + ".* cannot branch on a value: use where"),
        ("cumsum", LINE + ".* cannot use scan"),
        ("flip", LINE + ".* cannot move values between experts"),
        ("scalar", r"the score function gives fp32, expected fp32\[\d+\]"),
    ],
)
def test_score_is_refused_with_the_reason(how, reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        et.Routing(score=misbehaving(how))


def test_score_cannot_reduce_a_part_of_the_logits():
    with pytest.raises(ValueError, match=LINE + ".* cannot reduce a part of them"):
        et.route(torch.ones(1, 8), et.Routing(2, misbehaving("halves")))


@tl.jit
def centered(logits):
    return logits - tl.sum(logits) / logits.shape[0]


@tl.jit
def for_eight(logits):
    return logits + tl.arange(0, 8)


def test_score_cannot_take_the_padding_for_experts():
    logits = torch.tensor([[1.0, 2, 3, 6]])
    assert et.route(logits, et.Routing(1, centered))[1].item() == 3
    with pytest.raises(
        ValueError, match=r"3 experts.* tile of 4 logits, and depends on that length"
    ):
        et.route(logits[:, :3], et.Routing(1, centered))
    assert et.route(torch.zeros(1, 7), et.Routing(1, for_eight))[0].item() == 6
    with pytest.raises(ValueError, match=r"(?s)tile of 4 logits.*do not broadcast"):
        et.route(logits, et.Routing(1, for_eight))


def test_other_arguments_are_refused():
    gate, up, down = projections(2)
    with pytest.raises(TypeError, match="activation is of type function, expected str, or a func"):
        et.Experts(gate, up, down, gpt_oss)
    with pytest.raises(TypeError, match="score has 4 parameters with no default"):
        et.Routing(score=merge_moments)
    with pytest.raises(
        ValueError, match="there is a gate, but the activation relu2 takes up alone"
    ):
        et.Experts(gate, up, down, "relu2")
    with pytest.raises(ValueError, match="there is no gate, but the activation swiglu takes one"):
        et.Experts(None, up, down)
    with pytest.raises(ValueError, match="expected a positive limit"):
        et.clamped_swiglu(0)


def test_example(capsys):
    EXAMPLE["main"]()
    assert "kimi_k3: |y| = " in capsys.readouterr().out
