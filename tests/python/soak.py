"""Runs every operation from four threads on two streams. No bit may change, and no memory grow."""

import argparse
import ctypes
import gc
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch

from records import RECORDS
from samples import HIDDEN, Layer, bytes_of, normal

THREADS = 4
MOST_GROWTH = 2**20


class MallocInfo(ctypes.Structure):
    """glibc's mallinfo2. Unlike the resident size, it leaves out what is free."""

    _fields_ = (("counters", ctypes.c_size_t * 10),)
    MAPPED, IN_USE = 4, 7


def bytes_in_use(device):
    """On the host, and on the GPU by all processes, apart from PyTorch's spare blocks."""
    gc.collect()
    on_gpu = 0
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        on_gpu = total - free - torch.cuda.memory_reserved() + torch.cuda.memory_allocated()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    counters = mallinfo().counters
    return counters[MallocInfo.MAPPED] + counters[MallocInfo.IN_USE], on_gpu


class Soak:
    def __init__(self, device, sizes=(1, 40, 700)):
        self.device = device
        self.streams = [torch.cuda.Stream() for _ in range(2)] if device == "cuda" else []
        parts = Layer.random(device)
        calls = [(lambda x: [parts.build()(x)], [normal(5, HIDDEN, device=device)])]
        for make in RECORDS.values():
            record = make(device)
            calls += [(record.run, record.draw(rows)) for rows in sizes]
        self.calls = [(run, arrays, self.result(run, arrays)) for run, arrays in calls]
        if self.streams:
            torch.cuda.synchronize()

    @staticmethod
    def result(run, arrays):
        return torch.cat([bytes_of(each) for each in run(*arrays)])

    def work(self, thread, passes):
        with torch.cuda.stream(self.streams[thread % 2]) if self.streams else nullcontext():
            differing = 0  # It stays on the device, so that the streams run on unhindered.
            for run, arrays, expected in random.sample(
                self.calls * passes, len(self.calls) * passes
            ):
                differing = differing + (self.result(run, arrays) != expected).any()
            return int(differing)

    def spell(self, passes):
        """The count of calls, and of those that differed. Each spell has new threads."""
        with ThreadPoolExecutor(THREADS) as pool:
            differing = sum(pool.map(self.work, range(THREADS), [passes] * THREADS))
        return THREADS * passes * len(self.calls), differing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()

    soak = Soak(options.device)
    spells, memory = [], []
    for share in (0.25, 0.75):  # Caches fill in the first part.
        end = time.monotonic() + share * options.seconds
        while time.monotonic() < end:
            spells.append(soak.spell(passes=4))
        memory.append(bytes_in_use(options.device))
    calls, differing = map(sum, zip(*spells, strict=True))
    host, gpu = (after - before for before, after in zip(*memory, strict=True))
    print(
        f"{calls} calls from {THREADS * len(spells)} threads, of which {differing} differed; "
        f"memory grew by {host} bytes on the host and {gpu} on the GPU"
    )
    return int(differing > 0 or max(host, gpu) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
