"""Runs the random cases, a process for each family, and checks that every kernel took part."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from random_cases import CASES_OF_A_SEED, FAMILIES


def run_family(name, seeds, device, log):
    """The counts of the seeds that failed, and of rows. The process is a new one."""
    family = FAMILIES[name]
    os.environ |= {"EXPERTILE_BACKEND": family.backend, "EXPERTILE_KERNEL_LOG": str(log)}
    torch.set_default_device(device)
    torch.set_num_threads(1)
    started = time.monotonic()
    ratios, rows = zip(*(family.check(f"{name} {seed}") for seed in seeds), strict=True)
    ratios = torch.stack(ratios).tolist()
    failed = [seed for seed, ratio in zip(seeds, ratios, strict=True) if not ratio <= 1]
    print(
        f"{name:24} {sum(rows):9} rows, the worst at {max(ratios):.2f} of its bound, "
        f"{time.monotonic() - started:3.0f} s",
        *(["FAILED with seeds", *failed] if failed else []),
        flush=True,
    )
    return len(failed), sum(rows)


def kernels(logs, event):
    lines = [line for log in logs.iterdir() for line in log.read_text().splitlines()]
    return {line.removeprefix(event) for line in lines if line.startswith(event)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--cases", type=int, default=10_000, help="at least so many, in all")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    options = parser.parse_args()

    names = [name for name in options.families if FAMILIES[name].runs_on(options.device)]
    count = -(-options.cases // (CASES_OF_A_SEED * len(names)))
    seeds = range(options.first_seed, options.first_seed + count)
    # Forking spares each the import of PyTorch. This process has started neither CUDA nor OpenMP.
    pools = {name: ProcessPoolExecutor(1, multiprocessing.get_context("fork")) for name in names}
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder)
        runs = [
            pool.submit(run_family, name, seeds, options.device, logs / name)
            for name, pool in pools.items()
        ]
        failures, rows = map(sum, zip(*(run.result() for run in runs), strict=True))
        loaded, launched = kernels(logs, "loaded "), kernels(logs, "launched ")

    for kernel in sorted(loaded - launched):
        print("never launched:", kernel)
    print(
        f"{len(names) * count * CASES_OF_A_SEED} cases, {rows} rows, {failures} seeds failed; "
        f"{len(launched)} of {len(loaded)} kernels ran"
    )
    return int(failures > 0 or loaded != launched)


if __name__ == "__main__":
    sys.exit(main())
