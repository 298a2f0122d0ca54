"""A call runs on PyTorch's current stream, never waits for it, and can be captured in a graph."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import expertile as et
import samples
from samples import HIDDEN, Layer, capture, delay


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_first_call_of_a_layer_can_be_captured(cuda):
    layer = Layer.random(cuda).build()
    x = samples.normal(5, HIDDEN, device=cuda)
    graph, y = capture(lambda: layer(x))
    graph.replay()
    assert torch.equal(y, layer(x))


def test_building_waits_for_weights_on_a_side_stream(cuda):
    parts = Layer.random(cuda)
    x = samples.normal(5, HIDDEN, device=cuda)
    expected = parts.build()(x)
    pairs = []

    def zeroed(array):
        pairs.append((torch.zeros_like(array), array))
        return pairs[-1][0]

    late = [samples.map_arrays(zeroed, weight) for weight in parts.routed]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay()
        for target, source in pairs:
            target.copy_(source)
        parts.routed = late
        layer = parts.build()
    assert torch.equal(layer(x), expected)


def test_two_streams_share_a_layer(cuda):
    layer = Layer.random(cuda).build()
    batches = [samples.normal(tokens, HIDDEN, device=cuda) for tokens in (3, 500)]
    expected = [layer(x) for x in batches]
    streams = [torch.cuda.Stream() for _ in batches]
    torch.cuda.synchronize()
    actual = []
    for _ in range(50):
        for stream, x in zip(streams, batches, strict=True):
            with torch.cuda.stream(stream):
                actual.append(layer(x))
    torch.cuda.synchronize()
    assert_equal(actual, expected * 50)


def test_queued_calls_keep_their_own_arguments(cuda):
    """These share kernels, and so the graphs that their launches are merged into."""
    layers = [Layer.random(cuda).build() for _ in range(2)]
    batches = [samples.normal(tokens, HIDDEN, device=cuda) for tokens in (1, 1, 2, 300, 40)]
    calls = [partial(layer, x) for x in batches for layer in layers]
    expected = []
    for call in calls:
        graph, y = capture(call)
        graph.replay()
        expected.append(y.clone())
    actual = [call() for call in calls * 5]  # The allocator may wait when it first takes memory.
    actual.clear()
    delay()
    delayed = torch.cuda.current_stream().record_event()
    actual = [call() for call in calls * 5]
    assert not delayed.query(), "a call waited for its stream"
    assert_equal(actual, expected * 5)


def test_threads_share_a_layer_and_a_stream(cuda):
    layer = Layer.random(cuda).build()
    batches = [samples.normal(3, HIDDEN, device=cuda) for _ in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(layer, batches)), list(map(layer, batches)))


def test_larger_call_leaves_the_workspace_of_a_graph_alone(cuda):
    experts = samples.exact_experts(cuda)
    x = samples.exact_tokens(1, cuda)
    ids, weights = samples.first_expert(1, cuda)
    graph, y = capture(lambda: experts(x, ids, weights))

    experts(samples.exact_tokens(4096, cuda), *samples.first_expert(4096, cuda))
    canaries = [torch.full((2**power,), 7, device=cuda) for power in range(6, 21) for _ in range(4)]
    ids.fill_(3)
    graph.replay()
    assert torch.equal(y, samples.first_column([576], cuda))
    assert all((canary == 7).all() for canary in canaries)


@pytest.mark.parametrize("routed_by", ["caller", "layer"])
def test_padding_rows_in_a_graph_leave_real_rows_alone(cuda, routed_by):
    experts = samples.exact_experts(cuda)
    x = samples.exact_tokens(8, cuda)
    chosen = samples.first_expert(8, cuda)
    router_weight = torch.zeros(4, HIDDEN, dtype=torch.bfloat16)
    layer = et.MoE(router_weight, et.Routing(1, "sigmoid", renormalize=True), experts)
    graph, y = capture(lambda: layer(x) if routed_by == "layer" else experts(x, *chosen))
    for padding in (torch.nan, torch.inf, 1e30):
        x[3:] = padding
        y.zero_()
        graph.replay()
        assert torch.equal(y[:3], samples.first_column([144] * 3, cuda))


def test_a_layer_may_be_freed_during_a_capture(cuda):
    layers = [Layer.random(cuda).build() for _ in range(2)]
    x = samples.normal(5, HIDDEN, device=cuda)

    def free_one_and_run():
        layers.pop()
        gc.collect()
        return layers[0](x)

    graph, y = capture(free_one_and_run)
    graph.replay()
    assert torch.equal(y, layers[0](x))


def test_only_the_result_stays_allocated(cuda):
    layer = Layer.random(cuda).build()
    x = samples.normal(64, HIDDEN, device=cuda)
    gc.collect()
    before = torch.cuda.memory_allocated()
    y = layer(x)
    assert torch.cuda.memory_allocated() - before == y.nbytes


def test_a_result_can_be_recorded_on_another_stream(cuda):
    layer = Layer.random(cuda).build()
    x = samples.normal(64, HIDDEN, device=cuda)
    y = layer(x)
    address, side = y.data_ptr(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        delay()
    y.record_stream(side)
    del y
    later = [layer(x) for _ in range(8)]
    assert address not in [each.data_ptr() for each in later]


def test_runs_on_the_device_of_its_tensors(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    experts = samples.exact_experts("cuda:1")
    y = experts(samples.exact_tokens(1, "cuda:1"), *samples.first_expert(1, "cuda:1"))
    assert torch.equal(y, samples.first_column([144], "cuda:1"))
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="ids is on cuda:0, expected cuda:1"):
        experts(samples.exact_tokens(1, "cuda:1"), *samples.first_expert(1, "cuda:0"))
