"""One record for each operation. test_records.py runs them all in the same hard ways."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import expertile as et
import expertile.tile as tl
import samples
from samples import HIDDEN, Layer, normal


@dataclass
class Record:
    run: Callable
    """From the arrays of a call to its results."""
    draw: Callable
    """From a number of rows to new random arrays for such a call."""


RECORDS = {}


def record(make):
    RECORDS[make.__name__] = make
    return make


def of_tokens(run, device, width=HIDDEN):
    return Record(run, lambda rows: [normal(rows, width, device=device)])


def parts_of(weight):
    return [weight.codes, weight.scales.view(torch.uint8), weight.global_scale]


def quantized(rows, device):
    return [part[0] for part in parts_of(samples.weight(1, rows, HIDDEN, device, "nvfp4"))]


def ends(rows, device):
    """Three groups, of which one is empty, and rows that none of them takes."""
    first, last = sorted(torch.randint(rows * 7 // 8 + 1, (2,)).tolist())
    return torch.tensor([first, first, last], dtype=torch.int32, device=device)


@record
def topk(device):
    return of_tokens(lambda x: et.topk(x, 5), device)


@record
def topk_of_long_rows(device):
    return of_tokens(lambda x: et.topk(x, 300), device, width=70_000)


@record
def quantize(device):
    return of_tokens(lambda x: parts_of(et.quantize(x)), device)


@record
def dequantize(device):
    return Record(
        lambda *parts: [et.QuantizedTensor(*parts).dequantize()],
        lambda rows: quantized(rows, device),
    )


@record
def swizzle(device):
    return Record(
        lambda *parts: [et.QuantizedTensor(*parts).with_scale_layout("swizzled").scales],
        lambda rows: quantized(rows, device),
    )


@record
def gemm_of_lists(device):
    return of_tokens(
        lambda x: et.grouped_gemm([x[:5], x[5:, :64]] * 20, [x, x[:9, 64:]] * 20), device
    )


@record
def gemm_of_quantized_sides(device):
    def run(*parts):
        a, b = et.QuantizedTensor(*parts[:3]), et.QuantizedTensor(*parts[3:])
        return [et.grouped_gemm(a, b)]

    return Record(run, lambda rows: quantized(rows, device) + quantized(72, device))


@record
def gemm_of_a_stack(device):
    def draw(rows):
        stack = samples.weight(3, 40, HIDDEN, device, "nvfp4")
        return [normal(rows, HIDDEN, device=device), ends(rows, device), *parts_of(stack)]

    return Record(
        lambda x, offsets, *b: [et.grouped_gemm(x, et.QuantizedTensor(*b), offsets=offsets)], draw
    )


@record
def gemm_of_a_packed_stack(device):
    stack = et.pack(samples.weight(3, 40, HIDDEN, device, "nvfp4"))
    return Record(
        lambda x, offsets: [et.grouped_gemm(x, stack, offsets=offsets)],
        lambda rows: [normal(rows, HIDDEN, device=device), ends(rows, device)],
    )


@record
def route(device):
    return Record(
        lambda logits, bias: et.route(logits, samples.DEEPSEEK_ROUTING, bias),
        lambda rows: [normal(rows, 16, device=device), normal(16, device=device)],
    )


@record
def experts(device):
    built = et.Experts(*samples.projections(16, device))
    return Record(
        lambda *arrays: [built(*arrays)],
        lambda rows: [normal(rows, HIDDEN, device=device), *samples.choices(rows, 16, 2, device)],
    )


@record
def layer(device):
    built = Layer.random(device).build()
    return of_tokens(lambda x: [built(x)], device)


@record
def layer_with_aux(device):
    built = Layer.random(device).build()

    def run(x):
        y, aux = built(x, return_aux=True)
        return [y, *aux]

    return of_tokens(run, device)


@tl.jit
def row_sums(x, sums, row_stride, column_stride, COLUMNS: tl.constexpr):
    row = tl.program_id(0)
    values = tl.load(x + row * row_stride + tl.arange(0, COLUMNS) * column_stride)
    tl.store(sums + row, tl.sum((values * 64).to(tl.int32)))


@record
def tile_kernel(device):
    def run(x):
        sums = x.new_empty(size=(len(x),), dtype=torch.int32)
        row_sums[(len(x),)](x, sums, *x.stride(), HIDDEN)
        return [sums]

    return of_tokens(run, device)
