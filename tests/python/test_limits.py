"""Input beyond a stated limit, or made to waste memory, is refused under a cap on memory."""

import json
import struct

import pytest

from processes import python

CONFIG = {
    "model_type": "mixtral",
    "num_hidden_layers": 1,
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
}
LONG_KEY = "k" * 1_000_000

# The cap counts what is allocated, but not the files that are mapped.
CAPPED = """
import resource, sys, expertile as et, expertile.tile as tl
resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))
{definitions}
try:
    {action}
except ValueError as error:
    print(error)
"""


def refusal(folder, action, definitions=""):
    script = folder / "capped.py"
    script.write_text(CAPPED.format(definitions=definitions, action=action))
    return python(script, folder)


def safetensors(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def tensor(**changes):
    return {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} | changes


INDEX = "model.safetensors.index.json"
FILES = {
    "deep": ("config.json", lambda: b'{"a":' + b"[" * 10**7, "nested more than 64 deep"),
    "wide": (INDEX, lambda: b'{"a":[' + b"{}," * 10**7, "more than 4000000 values"),
    "long_header": ("model.safetensors", lambda: b"\xff" * 9, "expected 1 to 100000000"),
    "long_name_of_a_long_list": (
        "model.safetensors",
        lambda: safetensors({LONG_KEY: tensor(shape=[1] * 100_000)}),
        "expected a list of at most 16 extents",
    ),
    "huge_tensor": (
        "model.safetensors",
        lambda: safetensors({"a": tensor(shape=[2**50], data_offsets=[0, 2**50])}),
        "is truncated",
    ),
    "many_layers": (
        "config.json",
        lambda: json.dumps(CONFIG | {"num_hidden_layers": 2**40}).encode(),
        "num_hidden_layers is 1099511627776, expected",
    ),
    "sizes_that_no_tensor_has": (
        "config.json",
        lambda: json.dumps(CONFIG | {"num_local_experts": 1024, "hidden_size": 2**20}).encode(),
        "is missing",
    ),
}
LOAD = 'et.MoE.from_checkpoint(sys.argv[1], device="cpu")'


@pytest.mark.parametrize("kind", FILES)
def test_files(tmp_path, kind):
    name, content, message = FILES[kind]
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "other.safetensors").write_bytes(safetensors({"a": tensor()}))
    (tmp_path / name).write_bytes(content())
    assert message in refusal(tmp_path, LOAD)


def test_a_missing_shard_is_noticed_without_an_index(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "model-00002-of-00003.safetensors").write_bytes(safetensors({"a": tensor()}))
    assert "is missing, and so are 2 of the 3 shards" in refusal(tmp_path, LOAD)


def test_a_huge_json_file(tmp_path):
    with (tmp_path / "config.json").open("w") as sparse:
        sparse.truncate(2**34)
    assert "expected at most 256000000" in refusal(tmp_path, LOAD)


KERNELS = {
    "huge_tile": ("tl.zeros((2**20, 2**20), tl.int8)", "a tile has at most 1048576 elements"),
    "endless_unrolling": (
        "for _ in tl.static_range(10**12): n = (n + n) * (n - n) + (n ^ n) * (n | n)",
        "a kernel has at most 262144",
    ),
    "endless_unrolling_with_no_values": (
        "for _ in tl.static_range(10**12): tl.debug_barrier()",
        "a kernel has at most 262144",
    ),
    "endless_recursion": ("kernel(n)", "recursion"),
}


@pytest.mark.parametrize("kind", KERNELS)
def test_tile_programs(tmp_path, kind):
    body, message = KERNELS[kind]
    assert message in refusal(tmp_path, "kernel[(1,)](2)", f"@tl.jit\ndef kernel(n):\n    {body}")
