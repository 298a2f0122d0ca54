"""Times quantised experts on a GPU, beside their floor and their peers, and checks every row.

A row is the median replay of a CUDA graph whose calls have other tokens and routing each. Its
error is the worst relative error of an output row of the last replay, against float64.
"""

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import expertile as et
from harness import inputs, reference, timing
from harness.inputs import Batch, Projections
from harness.models import MODELS
from harness.timing import Call, Contender

DEVICE = "cuda"
FORMATS = ["nvfp4", "mxfp4", "int4", "fp8"]
PEERS = ["torch", "humming"]
FP8_TOLERANCE = 0.1


class Cell(NamedTuple):
    """The calls of one graph, what they should give, and the least time that one can take."""

    model: str
    batches: list[Batch]
    expected: Sequence[Tensor]
    floor: float


class Table:
    """Prints rows as they finish, and keeps the JSON file up to date."""

    LINE = "{:<18}{:>7}  {:<24}{:>10}{:>10}{:>9}{:>10}{:>7}"

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.rows: list[dict[str, Any]] = []
        self.setting = {
            "gpu": torch.cuda.get_device_name(),
            "backend": et.backends()[1].name,
            "format": options.format + ("" if options.group == 32 else f" by {options.group}"),
            "dtype": options.dtype,
            "activations": options.activations,
            "routing": "skewed" if options.skewed else "uniform",
        }
        print(*self.setting.values(), "microseconds a call", sep=", ")
        self.print("model", "tokens", "", "time", "floor", "x floor", "error", "host")

    def print(self, *cells: object) -> None:
        print(self.LINE.format(*cells).rstrip(), flush=True)

    def measure(self, name: str, contender: Contender, cell: Cell, *, host: bool = False) -> float:
        """Adds a row, and returns its error."""
        calls = [contender(batch) for batch in cell.batches]
        microseconds, outputs = timing.time_graph(calls, self.options.rest)
        error = reference.worst_row_error(outputs, cell.expected)
        row = {"model": cell.model, "tokens": len(cell.batches[0].x), "name": name}
        figures = [
            f"{microseconds:.1f}",
            f"{cell.floor:.1f}",
            f"{microseconds / cell.floor:.2f}",
            f"{error:.1e}",
        ]
        host_time = timing.host_microseconds(calls[0].run) if host else None
        self.print(*row.values(), *figures, f"{host_time:.1f}" if host else "")
        row |= {"time": microseconds, "floor": cell.floor, "error": error, "host_time": host_time}
        self.rows.append(row)
        if self.options.json:
            self.options.json.write_text(json.dumps(self.setting | {"rows": self.rows}, indent=1))
        return error


def make_cells(
    name: str,
    projections: Projections,
    graphs: list[list[Batch]],
    shared: Projections | None = None,
    *,
    whole_layer: bool = False,
) -> Iterator[Cell]:
    expected = iter(reference.expected_outputs(projections, list(chain(*graphs)), shared))
    assert isinstance(projections.down, et.QuantizedTensor)
    down = projections.down
    weight_bytes = (down.codes.nbytes + down.scales.nbytes) / math.prod(down.shape)
    floor_of = partial(MODELS[name].floor, whole_layer=whole_layer, weight_bytes=weight_bytes)
    for batches in graphs:
        floor = statistics.mean(floor_of(len(one.x), len(one.ids.unique())) for one in batches)
        yield Cell(name, batches, list(islice(expected, len(batches))), floor)


def measure_layer(
    table: Table, name: str, projections: Projections, cells: list[Cell], *, invariant: bool
) -> list[float]:
    """The reference takes the routing that the layer reports, so near ties cannot upset it."""
    model = MODELS[name]
    dtype = cells[0].batches[0].x.dtype
    router = inputs.normal_matrix(model.experts, model.hidden, dtype, DEVICE)
    has_bias = model.routing.score != "softmax"
    bias = 1e-3 * torch.randn(model.experts, device=DEVICE) if has_bias else None
    shared = None
    if model.shared_width:
        shared = inputs.random_projections(
            1, model.hidden, model.shared_width, DEVICE, table.options.format, table.options.group
        )
    build = partial(et.Experts, activations=table.options.activations, batch_invariant=invariant)
    started = time.perf_counter()
    experts = build(*projections)
    torch.cuda.synchronize()
    print(f"Packed in {1e12 * (time.perf_counter() - started) / experts.weight_bytes:.1f} ms a GB.")
    layer = et.MoE(router, model.routing, experts, build(*shared) if shared else None, bias)
    label = "expertile MoE, invariant" if invariant else "expertile MoE"

    def routed(batch: Batch) -> Batch:
        x = inputs.steered_tokens(batch, router)
        _, aux = layer(x, return_aux=True)
        return Batch(x, aux.ids, aux.weights)

    graphs = [[routed(batch) for batch in cell.batches] for cell in cells]
    return [
        table.measure(label, lambda batch: Call(partial(layer, batch.x)), cell, host=True)
        for cell in make_cells(name, projections, graphs, shared, whole_layer=True)
    ]


@contextmanager
def reporting_failure(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"{what} failed: {error!r}", flush=True)


def measure_peer(table: Table, peer: str, projections: Projections, cells: list[Cell]) -> None:
    module = import_module(f"harness.peer_{peer}")
    print(module.DESCRIPTION, flush=True)
    batches = [cell.batches[0] for cell in cells]
    slot_counts = [batch.ids.numel() for batch in batches]
    for name, contender in module.contenders(projections, batches[0].x.dtype, slot_counts).items():
        for cell in cells:
            with reporting_failure(f"{name} at {len(cell.batches[0].x)} tokens"):
                table.measure(name, contender, cell)


def measure_model(table: Table, name: str, options: argparse.Namespace) -> bool:
    """Returns whether all our rows were right."""
    model = MODELS[name]
    dtype = getattr(torch, options.dtype)
    torch.manual_seed(0)
    projections = inputs.random_projections(
        model.experts, model.hidden, model.intermediate, DEVICE, options.format, options.group
    )
    torch.cuda.empty_cache()  # The packed weights need memory that PyTorch does not hold.
    experts = et.Experts(*projections, activations=options.activations)
    if experts.weight_bytes < 2 * torch.cuda.get_device_properties().L2_cache_size:
        print(f"{name} is so small that L2 keeps some of its weights from call to call.")
    graphs = [
        inputs.random_batches(model, tokens, options.skewed, dtype, DEVICE)
        for tokens in options.tokens
    ]
    cells = list(make_cells(name, projections, graphs))
    errors = [
        table.measure(
            "expertile", lambda batch: Call(partial(experts, *batch)), cell, host=options.layer
        )
        for cell in cells
    ]
    if options.layer:
        for invariant in (False, True):
            errors += measure_layer(table, name, projections, cells, invariant=invariant)
    for peer in options.peers:
        with reporting_failure(peer):
            measure_peer(table, peer, projections, cells)
    tolerance = FP8_TOLERANCE if options.activations == "fp8" else reference.TOLERANCE[dtype]
    return all(error <= tolerance for error in errors)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--models",
        nargs="+",
        choices=MODELS,
        default=["qwen3-30b", "deepseek-v3"],
        metavar="MODEL",
        help=", ".join(MODELS),
    )
    add("--tokens", nargs="+", type=int, default=[1, 16, 128, 1024, 8192])
    add("--skewed", action="store_true", help="some experts get ten times the mean, half none")
    add("--layer", action="store_true", help="also time the whole MoE, and eager calls on the host")
    add("--format", choices=FORMATS, default="nvfp4", help="of the weights")
    add("--group", type=int, choices=[32, 64, 128], default=32, help="of int4's scales")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="of the tokens")
    add("--activations", choices=["exact", "fp8"], default="exact")
    add("--rest", type=float, default=0.5, help="seconds before each row (default: %(default)s)")
    add("--peers", nargs="+", choices=PEERS, default=[])
    add("--json", type=Path, metavar="FILE", help="write the rows there too, for plot.py")
    options = parser.parse_args()
    if min(options.tokens) < 1 or options.rest < 0:
        parser.error("--tokens must be positive, and --rest must not be negative")
    if "humming" in options.peers and options.format != "nvfp4":
        parser.error("--peers humming needs --format nvfp4")
    if options.group != 32 and options.format != "int4":
        parser.error("--group needs --format int4")
    return options


def main() -> None:
    options = parse_options()
    timing.require_gpu()
    table = Table(options)
    if wrong := [name for name in options.models if not measure_model(table, name, options)]:
        sys.exit(f"expertile's error is over its tolerance for {', '.join(wrong)}")


if __name__ == "__main__":
    main()
