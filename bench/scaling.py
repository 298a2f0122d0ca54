"""Time and memory on the CPU for a job of the usual size, and for one ten times as large."""

import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import expertile as et
import expertile.tile as tl

Job = Callable[[], object]

# The fastest counts. A virtual machine's host may have to supply the pages that a run touches, and
# that can take several times as long as the job.
RUNS = 5


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, "float32")


def save_mixtral(folder: Path, experts: int, width: int, other_tensors: int = 0) -> Job:
    block = "model.layers.0.block_sparse_moe"
    matrix = normal(width, width).astype("float16")
    tensors = {f"{block}.experts.{e}.w{n}.weight": matrix for e in range(experts) for n in "123"}
    tensors[f"{block}.gate.weight"] = normal(experts, width)
    save_file(tensors, folder / "a.safetensors")
    others = (f"model.layers.{1 + i % 60}.mlp.experts.{i}.w1.weight" for i in range(other_tensors))
    shards = dict.fromkeys(tensors, "a.safetensors") | dict.fromkeys(others, "b.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    sizes = {"num_local_experts": experts, "hidden_size": width, "intermediate_size": width}
    config = {"model_type": "mixtral", "num_hidden_layers": 1, "num_experts_per_tok": 2, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return lambda: et.MoE.from_checkpoint(folder, device="cpu")


def tensors_in_an_index(size: int, folder: Path) -> Job:
    return save_mixtral(folder, 8, 16, other_tensors=size)


def experts_in_a_checkpoint(size: int, folder: Path) -> Job:
    return save_mixtral(folder, size, 256)


def tokens_of_a_layer(size: int, folder: Path) -> Job:
    experts = et.Experts(*[et.quantize(normal(64, 256, 256))] * 3)
    layer, x = et.MoE(normal(64, 256), et.Routing(4), experts), normal(size, 256)
    return lambda: layer(x)


def groups_of_a_gemm(size: int, folder: Path) -> Job:
    a, b = normal(16, 256), normal(256, 256)
    return lambda: et.grouped_gemm([a] * size, [b] * size)


def length_of_a_topk(size: int, folder: Path) -> Job:
    x = normal(16, size)
    return lambda: et.topk(x, size // 100)


@tl.jit
def unrolled(x, STEPS: tl.constexpr):
    total = tl.zeros((128,), tl.float32)
    for step in tl.static_range(STEPS):
        total += tl.load(x + step + tl.arange(0, 128))
    tl.store(x + tl.arange(0, 128), total)


def steps_of_a_tile_kernel(size: int, folder: Path) -> Job:
    x = normal(size + 128)

    def trace_run_and_emit() -> str:
        unrolled[(1,)](x, size)
        return unrolled.trace(x, size).cuda_source()

    return trace_run_and_emit


USUAL_SIZES = {
    tensors_in_an_index: 300_000,
    experts_in_a_checkpoint: 100,
    tokens_of_a_layer: 8192,
    groups_of_a_gemm: 1000,
    length_of_a_topk: 150_000,
    steps_of_a_tile_kernel: 1000,
}


def kibibytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(prepare: Callable[[int, Path], Job], size: int) -> tuple[float, float]:
    """Processor seconds, and the megabytes by which the resident set rose."""
    with tempfile.TemporaryDirectory() as folder:
        job = prepare(size, Path(folder))
        Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
        before, started = kibibytes("VmRSS"), time.process_time()
        job()
        return time.process_time() - started, (kibibytes("VmHWM") - before) * 1024 / 1e6


def measure_afresh(prepare: Callable[[int, Path], Job], size: int) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(measure, prepare, size).result()


def main() -> None:
    print("| Job | Size | Seconds | MB | Ten times: seconds | MB |\n|---|---|---|---|---|---|")
    for prepare, usual in USUAL_SIZES.items():
        row = f"| {prepare.__name__.replace('_', ' ').capitalize()} | {usual:,} |"
        for size in (usual, 10 * usual):
            seconds, megabytes = min(measure_afresh(prepare, size) for _ in range(RUNS))
            row += f" {seconds:.3f} | {megabytes:.0f} |"
        print(row, flush=True)


if __name__ == "__main__":
    main()
