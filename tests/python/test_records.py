"""Every operation gives the bits of a plain call, however its arrays lie and it is queued."""

import math
from typing import ClassVar

import pytest
import torch

import samples
from records import RECORDS
from samples import bytes_of, capture, delay

ROWS = 33
POISON = 0xFF  # NaN in every floating-point type, and -1 as an integer.
GUARD_BYTES = 512


@pytest.fixture(params=RECORDS)
def make(request):
    return RECORDS[request.param]


def assert_same_bits(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(bytes_of(ours), bytes_of(theirs))


def fill(arrays, sources):
    for array, source in zip(arrays, sources, strict=True):
        array.copy_(source)


class Guarded(torch.Tensor):
    """A call on such arrays gets results and workspace that are poisoned, between guard bytes."""

    __dlpack_c_exchange_api__ = None  # With it, a call would allocate without asking Python.
    blocks: ClassVar = []

    @classmethod
    def allocate(cls, shape, dtype, device):
        size = math.prod(shape) * dtype.itemsize + 2 * GUARD_BYTES
        cls.blocks.append(torch.full((size,), POISON, dtype=torch.uint8, device=device))
        return cls.blocks[-1][GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape).as_subclass(cls)

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        if function not in (torch.Tensor.new_empty, torch.empty_like):
            return super().__torch_function__(function, types, arguments, options)
        like = super().__torch_function__(function, types, arguments, options)
        return cls.allocate(like.shape, like.dtype, like.device)


@pytest.mark.parametrize("layout", samples.LAYOUTS)
def test_strides_and_alignment(device, make, layout):
    record = make(device)
    arrays = record.draw(ROWS)
    assert_same_bits(record.run(*map(layout, arrays)), record.run(*arrays))


def test_zero_strides(device, make):
    record = make(device)
    arrays = [each[:1].expand_as(each) if each.dim() else each for each in record.draw(ROWS)]
    assert_same_bits(record.run(*arrays), record.run(*(each.contiguous() for each in arrays)))


def test_no_rows_and_then_some(device, make):
    record = make(device)
    arrays = record.draw(ROWS)
    expected = record.run(*arrays)
    empty = record.run(*record.draw(0))
    assert empty[0].numel() == 0
    assert [(each.dtype, each.dim()) for each in empty] == [(e.dtype, e.dim()) for e in expected]
    assert_same_bits(record.run(*arrays), expected)


def copied(array):
    return torch.empty_like(array).copy_(array)


@pytest.mark.parametrize("layout", [copied, samples.spaced])
@pytest.mark.parametrize("rows", [1, 150])
def test_poisoned_memory_between_guards(device, make, rows, layout):
    """The inputs lie in poison too, which would spoil a result if it were read."""
    record = make(device)
    arrays = record.draw(rows)
    expected = record.run(*arrays)
    guarded = [layout(each.as_subclass(Guarded)) for each in arrays]
    Guarded.blocks.clear()
    assert_same_bits(record.run(*guarded), expected)
    assert len(Guarded.blocks) >= len(expected)
    edges = [torch.cat([block[:GUARD_BYTES], block[-GUARD_BYTES:]]) for block in Guarded.blocks]
    assert (torch.cat(edges) == POISON).all()
    assert_same_bits(guarded, arrays)


def test_side_stream(cuda, make):
    record = make(cuda)
    arrays = record.draw(ROWS)
    expected = record.run(*arrays)
    late = record.draw(ROWS)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        record.run(*late)  # The allocator may wait when it first takes memory for a stream.
        delay()
        delayed = torch.cuda.current_stream().record_event()
        fill(late, arrays)
        actual = record.run(*late)
        assert not delayed.query(), "the call waited for its stream"
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


def test_graph_replay_follows_its_input(cuda, make):
    record = make(cuda)
    arrays = record.draw(ROWS)
    record.run(*arrays)  # A stand-alone operation compiles on its first use.
    graph, actual = capture(lambda: record.run(*arrays))
    for _ in range(3):
        fill(arrays, record.draw(ROWS))
        for result in actual:
            result.flatten().view(torch.uint8).fill_(POISON)
        graph.replay()
        assert_same_bits(actual, record.run(*arrays))
