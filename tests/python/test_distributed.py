"""Several ranks against one process. They talk over the loopback interface."""

import subprocess
from datetime import timedelta
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import expertile as et
import processes
import ranks
import samples
from checkpoints import save_nvfp4, small_model
from expertile.distributed import ExpertParallel, WidthParallel
from test_checkpoint_formats import save_compressed, scheme, wide_model

EXPERTS, WIDTH = 7, 160  # Neither two nor four ranks can share them evenly.


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    nvfp4, dense = tmp_path_factory.mktemp("nvfp4"), tmp_path_factory.mktemp("dense")
    model = small_model("qwen3_moe", num_experts=EXPERTS, moe_intermediate_size=WIDTH)
    save_nvfp4(model, nvfp4, 0)
    model.save_pretrained(dense)
    return nvfp4, dense


@pytest.mark.parametrize("count", [2, 4])
def test_ranks_match_one_process(folders, count):
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    assert processes.python(*torchrun, *local, ranks.__file__, *folders).count("agrees") == count


def test_nccl(cuda, folders):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ranks.check_checkpoint(folders[0], cuda)
    finally:
        dist.destroy_process_group()


OTHER_RANK = """
import sys, torch.distributed as dist, expertile as et, samples
from expertile.distributed import ExpertParallel, WidthParallel
dist.init_process_group("gloo", sys.argv[1], rank=1, world_size=2)
for kind in (ExpertParallel, WidthParallel) * 2:
    kept = kind(et.Experts(*samples.projections(2)), dist.new_group())
sys.stdin.read()
"""


def test_a_lost_rank_is_an_error(tmp_path):
    store = (tmp_path / "store").as_uri()
    inputs = samples.normal(3, samples.HIDDEN), *samples.choices(3, 2, 2)
    with processes.start("-c", OTHER_RANK, store, stdin=subprocess.PIPE) as other:
        dist.init_process_group("gloo", store, timedelta(minutes=2), rank=0, world_size=2)
        try:
            impatient, patient = (
                [
                    kind(et.Experts(*samples.projections(2)), dist.new_group(timeout=timeout))
                    for kind in (ExpertParallel, WidthParallel)
                ]
                for timeout in (timedelta(seconds=1.5), timedelta(days=1))
            )
            for layer in impatient:
                with pytest.raises(dist.DistError, match=r"rank 0 of 2 could not .*Timed out"):
                    layer(*inputs)
            other.kill()
            for layer in patient:
                with pytest.raises(dist.DistError, match=r"rank 0 of 2 could not .*Connection"):
                    layer(*inputs)
        finally:
            dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["gpt_oss", "nemotron_h", "MXFP4A16", "W4A16", "FP8_BLOCK"])
def test_parts_add_up_with_biases_and_in_every_format(tmp_path, kind, device):
    if kind.islower():
        small_model(kind).save_pretrained(tmp_path)
    else:
        save_compressed(wide_model("qwen3_moe", width=384), tmp_path, scheme(kind))
    read = partial(et.Experts.from_checkpoint, tmp_path, device=device)
    whole = read()
    x, ids, weights = ranks.batch(whole, 9, 0, torch.float32 if device == "cpu" else torch.bfloat16)
    total = sum(
        read(experts_part=(i, 2), width_part=(j, 2))(x, ids - 4 * i, weights).float()
        for i, j in product(range(2), repeat=2)
    )
    ranks.assert_close(total.to(x.dtype), whole(x, ids, weights))


def test_a_part_reads_nothing_of_the_others(folders, tmp_path):
    tensors = load_file(folders[0] / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("experts.6.up_proj.weight_scale"):
            tensor.view(torch.uint8)[-1] = 0x7F  # NaN, in the last channel of the last expert.
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folders[0] / "config.json").read_bytes())
    for part in ("experts_part", "width_part"):
        et.Experts.from_checkpoint(tmp_path, device="cpu", **{part: (0, 2)})
        with pytest.raises(ValueError, match="finite"):
            et.Experts.from_checkpoint(tmp_path, device="cpu", **{part: (1, 2)})


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"experts_part": (0, 8)}, ValueError, "experts_part is one of 8, expected one of 1 to 7"),
        ({"width_part": (0, 6)}, ValueError, "one of 1 to 5: there are 160, in steps of 32"),
        ({"width_part": (0, 0)}, ValueError, "width_part is one of 0"),
        ({"width_part": (2, 2)}, ValueError, "width_part has index 2, expected 0 to 1"),
        ({"experts_part": 1}, TypeError, "experts_part is of type int, expected a pair"),
        ({"quantize": "mxfp4"}, ValueError, "expected none for experts that are stored as nvfp4"),
    ],
)
def test_bad_parts(folders, options, kind, message):
    with pytest.raises(kind, match=message):
        et.Experts.from_checkpoint(folders[0], device="cpu", **options)
