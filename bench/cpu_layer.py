"""Times a whole NVFP4 layer on the CPU beside PyTorch's and llama.cpp's versions of it."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear, silu

import expertile as et
from harness import peer_ggml

Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    experts: int
    top_k: int


SHAPES = {
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "deepseek-v2-lite": Shape(2048, 1408, 64, 6),
    "granite-1b": Shape(1024, 512, 32, 8),
    "gemma-4-26b": Shape(2816, 704, 128, 8),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4),
}


def random_weight(experts: int, rows: int, columns: int) -> et.QuantizedTensor:
    weight = torch.empty(experts, rows, columns, dtype=torch.bfloat16)
    return et.quantize(weight.normal_(std=columns**-0.5))


class TorchLayer:
    """The layer with dense weights. Gate and up are one matrix, as transformers keeps them."""

    def __init__(self, router: Tensor, top_k: int, gate_up: Tensor, down: Tensor) -> None:
        self.router = router.float()
        self.top_k = top_k
        self.gate_up = gate_up
        self.down = down

    def versions(self) -> dict[str, Layer]:
        def packed(weight: Tensor) -> Layer:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight)
            return lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")

        def plain(weight: Tensor) -> Layer:
            return partial(linear, weight=weight)

        def loop_of(product: Callable[[Tensor], Layer]) -> Layer:
            products = [*map(product, self.gate_up)], [*map(product, self.down)]
            return partial(self.loop, *products)

        return {"loop": loop_of(plain), "packed loop": loop_of(packed), "grouped": self.grouped}

    def loop(self, gate_up: list[Layer], down: list[Layer], x: Tensor) -> Tensor:
        tokens, weights, counts = self.route(x)
        rows = x.to(self.down.dtype)[tokens].split(counts.tolist())
        results = [down[e](swiglu(gate_up[e](part))) for e, part in enumerate(rows) if len(part)]
        return combine(x, tokens, weights, torch.cat(results))

    def grouped(self, x: Tensor) -> Tensor:
        tokens, weights, counts = self.route(x)
        ends = counts.cumsum(0, dtype=torch.int32)
        inner = swiglu(grouped_mm(x.to(self.down.dtype)[tokens], self.gate_up.mT, offs=ends))
        return combine(x, tokens, weights, grouped_mm(inner, self.down.mT, offs=ends))

    def route(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The token and weight of each choice, sorted by expert, and each expert's load."""
        logits, ids = linear(x.float(), self.router).topk(self.top_k)
        order = ids.flatten().argsort()
        counts = ids.flatten().bincount(minlength=len(self.router))
        return order // self.top_k, logits.softmax(-1).flatten()[order], counts


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return silu(gate) * up


def combine(x: Tensor, tokens: Tensor, weights: Tensor, results: Tensor) -> Tensor:
    results *= weights[:, None].to(results.dtype)
    return results.new_zeros(x.shape).index_add_(0, tokens, results)


def time_calls(layer: Layer, batches: Tensor, seconds: float) -> list[float]:
    """Milliseconds for each call. Batches take turns, so that no cache holds the weights."""
    layer(batches[-1])
    times: list[float] = []
    while len(times) < 5 or sum(times) < 1e3 * seconds:
        x = batches[len(times) % len(batches)]
        start = time.perf_counter()
        layer(x)
        times.append(1e3 * (time.perf_counter() - start))
    return times


def row_error(y: Tensor, expected: Tensor) -> float:
    return float(((y.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def compare(shape: Shape, options: argparse.Namespace) -> None:
    gate, up = (random_weight(shape.experts, shape.intermediate, shape.hidden) for _ in range(2))
    down = random_weight(shape.experts, shape.hidden, shape.intermediate)
    router = (torch.randn(shape.experts, shape.hidden) * shape.hidden**-0.5).bfloat16()
    routing = et.Routing(shape.top_k, renormalize=True)
    layers: dict[str, Layer] = {
        name: et.MoE(router, routing, et.Experts(gate, up, down, batch_invariant=invariant))
        for name, invariant in (("expertile", False), ("expertile, batch-invariant", True))
    }

    dense = torch.cat([gate.dequantize(), up.dequantize()], dim=1), down.dequantize()
    exact = TorchLayer(router, shape.top_k, *dense)
    if not options.no_torch:
        narrow = TorchLayer(router, shape.top_k, *(weight.bfloat16() for weight in dense))
        for dtype, layer in (("bf16", narrow), ("fp32", exact)):
            layers |= {f"torch {dtype} {name}": call for name, call in layer.versions().items()}
    if options.ggml:
        ggml = peer_ggml.Ggml(options.ggml)
        for kind in peer_ggml.TYPES:
            layers[f"ggml {kind}"] = peer_ggml.GgmlLayer(ggml, kind, router, shape.top_k, *dense)

    summary = {"median": statistics.median, "best": min}[options.summary]
    dtype = getattr(torch, options.dtype)
    batches = [torch.randn(32, tokens, shape.hidden).to(dtype) for tokens in options.tokens]
    expected = exact.grouped(batches[-1][0])
    print("| Tokens | " + " | ".join(map(str, options.tokens)) + " | Row error |")
    print("|---" * (len(batches) + 2) + "|")
    for threads in options.threads:
        torch.set_num_threads(threads)  # OpenMP's, which all three libraries use.
        for name, layer in layers.items():
            times = [summary(time_calls(layer, batch, options.seconds)) for batch in batches]
            cells = " | ".join(f"{milliseconds:.2f}" for milliseconds in times)
            error = row_error(layer(batches[-1][0]), expected)
            print(f"| {name}, {threads} threads | {cells} | {error:.1e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen3-30b"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 512])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--seconds", type=float, default=1.0, help="spent on each figure")
    parser.add_argument("--summary", choices=["median", "best"], default="median")
    parser.add_argument("--threads", nargs="+", type=int, default=[torch.get_num_threads()])
    parser.add_argument("--no-torch", action="store_true", help="leave out PyTorch's six versions")
    parser.add_argument(
        "--ggml", type=Path, help="a folder with libggml-cpu.so, built for this CPU"
    )
    options = parser.parse_args()

    torch.manual_seed(0)
    print(f"{et.backends()[0].detail}; PyTorch {torch.__version__}; {options.summary} ms")
    for name in options.shapes:
        print(f"\n{name}, {options.dtype} tokens\n")
        with torch.inference_mode():
            compare(SHAPES[name], options)


if __name__ == "__main__":
    main()
