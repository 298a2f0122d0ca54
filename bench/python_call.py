"""The host time of an eager PyTorch call, on a layer so small that its own work hardly counts."""

import argparse
import time
from collections.abc import Callable

import torch

import expertile as et

EXPERTS, WIDTH, TOP_K = 8, 128, 2
CALLS = 50  # Few enough that the GPU's queue of launches never fills.
ROUNDS = 200


def microseconds(device: str, function: Callable[..., object], *arguments: object) -> float:
    """The median over rounds."""
    rounds = []
    for _ in range(ROUNDS):
        if device != "cpu":
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(CALLS):
            function(*arguments)
        rounds.append((time.perf_counter() - start) / CALLS)
    return 1e6 * sorted(rounds)[ROUNDS // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=et.default_device())
    device = parser.parse_args().device

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    experts = et.Experts(*(et.quantize(normal(EXPERTS, WIDTH, WIDTH)) for _ in range(3)))
    layer = et.MoE(normal(EXPERTS, WIDTH), et.Routing(TOP_K), experts)
    print(f"Microseconds a call on {device}. With no tokens no kernel runs, which leaves the glue.")
    print(f"{'tokens':>6} {'MoE':>8} {'Experts':>8} {'route':>8}")
    for tokens in (0, 1):
        x, logits = normal(tokens, WIDTH), normal(tokens, EXPERTS)
        times = (
            microseconds(device, layer, x),
            microseconds(device, experts, x, *et.route(logits, layer.routing)),
            microseconds(device, et.route, logits, layer.routing),
        )
        print(f"{tokens:6}", *(f"{each:8.1f}" for each in times))

    row = torch.randn(1, 256, device=device)
    ours, theirs = (microseconds(device, topk, row, 8) for topk in (et.topk, torch.topk))
    print(f"\ntopk, 8 of 1 x 256: {ours:.1f}; torch.topk: {theirs:.1f}")

    print(f"\ngrouped_gemm, with no rows\n{'groups':>6} {'dense':>8} {'NVFP4':>8}")
    weight = et.quantize(normal(WIDTH, WIDTH))
    no_rows = et.QuantizedTensor(weight.codes[:0], weight.scales[:0])
    operands = [(normal(0, WIDTH), normal(WIDTH, WIDTH)), (no_rows, weight)]
    for groups in (1, 8):
        times = [
            microseconds(device, et.grouped_gemm, [a] * groups, [b] * groups) for a, b in operands
        ]
        print(f"{groups:6}", *(f"{each:8.1f}" for each in times))


if __name__ == "__main__":
    main()
