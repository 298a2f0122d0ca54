"""Writes the fuzzers' first inputs, a folder for each, in the forms that parsers.cpp describes."""

import json
import math
import re
import sys
from pathlib import Path

import numpy as np

import expertile.tile as tl
from checkpoints import FAMILIES, small_model

BLOCK = "model.layers.0.block_sparse_moe"
MIXTRAL = {
    "model_type": "mixtral",
    "num_hidden_layers": 1,
    "num_local_experts": 1,
    "num_experts_per_tok": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
}
# A quantization_config, and the tensors of a matrix.
DIALECTS = [
    (None, {"weight": ("BF16", 32, 32)}),
    (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {"weight": ("U8", 32, 16), "weight_scale": ("F8_E4M3", 32, 2), "weight_scale_2": ("F32",)},
    ),
    (
        {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"},
        {"weight_packed": ("U8", 32, 16), "weight_scale": ("U8", 32, 1)},
    ),
    (
        {"quant_method": "compressed-tensors", "format": "pack-quantized"},
        {
            "weight_packed": ("I32", 32, 4),
            "weight_scale": ("BF16", 32, 1),
            "weight_shape": ("I64", 2),
        },
    ),
    (
        {"quant_method": "compressed-tensors", "format": "pack-quantized"},
        {"weight_packed": ("I32", 32, 4), "weight_scale": ("F16", 32, 1)},
    ),
    (
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        {"weight": ("F8_E4M3", 32, 32), "weight_scale_inv": ("F32", 1, 1)},
    ),
]


def text(value):
    return json.dumps(value, separators=(",", ":"))


def header(tensors):
    entries, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, *shape) in tensors.items():
        bits = int(re.search(r"\d+", dtype)[0])
        begin, end = end, end + bits // 8 * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    return text(entries)


def safetensors():
    for _, tensors in DIALECTS:
        yield header(tensors)
    yield "\x02\0\0\0\0\0\0\0{}"


def checkpoint():
    for family in FAMILIES:
        yield text(small_model(family).config.to_dict())
    for quantization, matrix in DIALECTS:
        tensors = {f"{BLOCK}.gate.weight": ("BF16", 1, 32)} | {
            f"{BLOCK}.experts.0.w{n}.{name}": facts for n in "123" for name, facts in matrix.items()
        }
        index = text({"weight_map": dict.fromkeys(tensors, "a.safetensors")})
        yield f"{text(MIXTRAL | {'quantization_config': quantization})}\0{header(tensors)}"
        beside = text({"quantization": {"quant_algo": "NVFP4", "group_size": 16}})
        yield f"{text({'text_config': MIXTRAL})}\0{header(tensors)}\0{index}\0{beside}"


@tl.jit
def loops(x, n):
    total = tl.zeros((16,), tl.float32)
    for start in range(0, n, 16):
        i = start + tl.arange(0, 16)
        total += tl.libdevice.erf(tl.load(x + i, mask=i < n, other=0.5))
    while n > 3:
        n //= 2
    if n == 1:
        tl.store(x, tl.sum(total))


@tl.jit
def products(x, n):
    a = tl.load(x + tl.arange(0, 256)).reshape(16, 16).to(tl.float16)
    tl.store(x + tl.arange(0, 256), tl.dot(a, a.trans()).reshape(256), cache_modifier=".cs")


@tl.jit
def collectives(x, n):
    i = tl.multiple_of(tl.arange(0, 4), 4)
    bits = tl.load(x + i).to(tl.int32, bitcast=True)
    tl.atomic_add(x + i, tl.gather(tl.cumsum(bits), i ^ 1, 0) + tl.histogram(bits, 4))
    tl.store(x + tl.argmax(bits, 0), tl.program_id(0) + tl.num_programs(1))


@tl.jit
def effects(x, n):
    tl.device_print("n", n)
    tl.device_assert(n > 0, "positive")
    tl.debug_barrier()
    tl.store(x + tl.arange(0, 4), tl.sort(tl.load(x + tl.arange(0, 4))))


def tile():
    for kernel in (loops, products, collectives, effects):
        yield str(kernel.trace(np.zeros(256, "float32"), 5, debug=kernel is effects))


for seeds in (safetensors, checkpoint, tile):
    folder = Path(sys.argv[1]) / seeds.__name__
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (folder / f"seed-{number}").write_text(seed)
