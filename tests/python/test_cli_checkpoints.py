"""`expertile quantize`, `inspect` and `precompile`, run as a user runs them."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from compressed_tensors.entrypoints.convert import convert_checkpoint
from compressed_tensors.entrypoints.convert.converters.ct_dequantizer import (
    CompressedTensorsDequantizer,
)
from safetensors.torch import load_file, save_file

import expertile as et
from checkpoints import EXPERTS, FAMILIES, HIDDEN, block_of, small_model, tokens
from test_cli import BAD_USAGE, FAILURE, PROGRAM, expertile, report

FILE = "model.safetensors"
WIDTHS = {"intermediate_size": 96, "moe_intermediate_size": 96}
UP = "model.layers.1.mlp.experts.3.up_proj"


def tensors_in(folder):
    files = folder.glob("*.safetensors")
    return {name: one.clone() for file in files for name, one in load_file(file).items()}


def distance(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def edit_tensors(folder, edit):
    tensors = tensors_in(folder)
    edit(tensors)
    save_file(tensors, folder / FILE)


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Threads that wait for each other are slow beside other tests."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def plain(tmp_path):
    small_model("qwen2_moe", **WIDTHS).save_pretrained(tmp_path / "plain")
    return tmp_path / "plain"


@pytest.mark.parametrize(("format", "limit"), [("nvfp4", 0.1), ("mxfp4", 0.125)])
def test_compressed_tensors_reads_back_what_quantize_writes(tmp_path, format, limit):
    plain, out, back = (tmp_path / name for name in ("plain", "modèle 4 bits", "back"))
    small_model("qwen2_moe", **WIDTHS).save_pretrained(plain, max_shard_size="200KB")
    (tmp_path / "blob").write_text("a tokenizer")
    (plain / "tokenizer.json").symlink_to(tmp_path / "blob")
    (plain / "pytorch_model.bin").write_text("the same weights again")
    layers = report("quantize", plain, out, "--format", format)["layers"]
    assert (out / "tokenizer.json").read_text() == "a tokenizer"
    assert not (out / "tokenizer.json").is_symlink()
    assert not (out / "pytorch_model.bin").exists()
    assert len(list(out.glob("model-*-of-*.safetensors"))) > 1

    convert_checkpoint(out, back, CompressedTensorsDequantizer(out), device="cpu")
    before, after = tensors_in(plain), tensors_in(back)
    assert before.keys() == after.keys()
    rounded = {name for name in before if re.search(r"experts?\..*_proj", name)}
    assert all(torch.equal(before[name], after[name]) for name in before.keys() - rounded)
    for layer in layers:
        own = [name for name in rounded if f"layers.{layer['layer']}." in name]
        flat = [torch.cat([one[name].flatten() for name in own]) for one in (after, before)]
        assert layer["error"] == pytest.approx(distance(*flat), rel=1e-2)
        worst = layer["worst"] + ".weight"
        assert layer["worst_error"] == pytest.approx(
            distance(after[worst], before[worst]), rel=1e-2
        )
        assert layer["error"] < layer["worst_error"] < limit
    assert [layer["layer"] for layer in layers] == [0, 1]
    assert all(not layer["suspect"] for layer in report("inspect", out)["layers"])


def test_transformers_loads_what_quantize_writes(tmp_path):
    model = small_model("qwen3_moe", **WIDTHS)
    model.save_pretrained(tmp_path / "plain")
    expertile("quantize", tmp_path / "plain", tmp_path / "out", "--format", "mxfp4")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    before, after = (one.model.layers[1].mlp.experts.down_proj for one in (model, loaded))
    assert torch.equal(after.float(), et.quantize(before, "mxfp4").dequantize())


@pytest.mark.parametrize("family", FAMILIES)
def test_quantize_takes_every_family_with_its_experts_stacked(tmp_path, family):
    small_model(family).save_pretrained(tmp_path / "plain", save_original_format=False)
    expertile("quantize", tmp_path / "plain", tmp_path / "out")
    x = tokens(dtype=torch.float32)
    before, after = (
        et.MoE.from_checkpoint(tmp_path / name, layer=1, device="cpu")(x)
        for name in ("plain", "out")
    )
    assert 0.02 < distance(after, before) < 0.25


def test_small_float16_weights_keep_their_precision(tmp_path):
    small_model("olmoe", torch.float16, initializer_range=1e-3).save_pretrained(tmp_path / "plain")
    layers = report("quantize", tmp_path / "plain", tmp_path / "out")["layers"]
    assert all(layer["worst_error"] < 0.1 for layer in layers)


def test_quantize_never_overwrites(plain, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    before = sorted(tmp_path.rglob("*"))
    for taken in (plain, f"{plain}/", plain / FILE, tmp_path / "empty", tmp_path / "link"):
        assert "never overwritten" in expertile("quantize", plain, taken, code=FAILURE).stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_quantize_names_what_it_refuses_and_leaves_nothing(plain, tmp_path):
    def refusal(source, *options, code=FAILURE):
        before = sorted(tmp_path.iterdir())
        done = expertile("quantize", source, tmp_path / "out", *options, code=code)
        assert sorted(tmp_path.iterdir()) == before
        return done.stderr

    assert "int4" in refusal(plain, "--format", "int4", code=BAD_USAGE)
    expertile("quantize", plain, tmp_path / "once")
    assert "is nvfp4 already" in refusal(tmp_path / "once")
    small_model("olmoe").save_pretrained(tmp_path / "narrow")
    assert "80 columns, expected a multiple of 32" in refusal(tmp_path / "narrow", "--format=mxfp4")
    edit_tensors(plain, lambda tensors: tensors[UP + ".weight"][5, 6].fill_(torch.inf))
    assert f"{UP}.weight holds a NaN or an infinity" in refusal(plain)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """24 layers in 24 shards of 12 MB."""
    folder = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 24}
    config = {"model_type": "olmoe", "num_experts": 8, "num_experts_per_tok": 2, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"gate.weight": (8, 512), "experts.gate_up_proj": (8, 1024, 512)}
    shapes["experts.down_proj"] = (8, 512, 512)
    tensors = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    for layer in range(24):
        named = {f"model.layers.{layer}.mlp.{name}": one for name, one in tensors.items()}
        save_file(named, folder / f"{layer}.safetensors")
    return folder


def test_quantize_holds_about_one_shard(large, tmp_path):
    # A child's peak starts as its parent's, so the parent must be small.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-S", "-c", measure, PROGRAM, "quantize", large, tmp_path / "out"]
    kib = int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])
    assert kib < 64 * 1024


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_killed_quantize_leaves_no_result(large, tmp_path, how):
    out = tmp_path / "out"
    command = [PROGRAM, "quantize", large, out]
    # A shell's background job inherits an ignored SIGINT, which the program respects.
    heeding = ["env", "--default-signal", *command]
    with subprocess.Popen(heeding, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        assert "another process" in expertile(*command[1:], code=FAILURE).stderr
        process.send_signal(how)
        process.send_signal(signal.SIGCONT)
        process.communicate()  # Closing the pipe first would add a SIGPIPE.
    assert process.returncode == -how
    left = [path.name for path in tmp_path.iterdir()]
    assert left == ([".out.partial"] if how == signal.SIGKILL else [])
    if left:
        expertile(*command[1:])
        assert list(tmp_path.iterdir()) == [out]
        assert all(path.name.startswith(("model", "config")) for path in out.iterdir())


def test_inspect_lists_layers_formats_and_sizes(plain, tmp_path):
    expertile("quantize", plain, tmp_path / "out", "--format", "mxfp4")
    weights = 3 * HIDDEN * 96
    one = {
        "count": 1,
        "hidden": HIDDEN,
        "width": 96,
        "format": "mxfp4",
        "bytes": weights * 17 // 32,
    }
    routed = one | {"count": EXPERTS, "bytes": EXPERTS * one["bytes"]}
    assert report("inspect", tmp_path / "out")["layers"] == [
        {"layer": layer, "experts": routed, "shared": one, "faults": [], "suspect": []}
        for layer in (0, 1)
    ]
    assert (
        "2 layers with 1.99 MB of experts; 0 faults, 0 suspect"
        in expertile("inspect", plain).stdout
    )


def set_first(name, value):
    return lambda tensors: tensors[name].view(-1)[:1].fill_(value)


@pytest.mark.parametrize(
    ("format", "edit", "kind", "text"),
    [
        (None, set_first(UP + ".weight", torch.nan), "faults", "up of expert 3 holds a NaN"),
        (None, set_first("model.layers.1.mlp.gate.weight", torch.inf), "faults", "the router"),
        (None, lambda tensors: tensors.pop(UP + ".weight"), "faults", UP + ".weight is missing"),
        (None, lambda tensors: tensors[UP + ".weight"].zero_(), "suspect", "expert 3 is zero"),
        ("nvfp4", set_first(UP + ".weight_global_scale", 9e3), "suspect", "another global scale"),
        ("nvfp4", set_first(UP + ".weight_global_scale", 1e-4), "suspect", "is a scale inverted"),
        ("mxfp4", set_first(UP + ".weight_scale", 255), "faults", "weight_scale holds NaN"),
        ("mxfp4", set_first(UP + ".weight_scale", 60), "suspect", "too far apart for float16"),
    ],
)
def test_inspect_finds_what_is_amiss_and_goes_on(plain, tmp_path, format, edit, kind, text):
    folder = tmp_path / "out" if format else plain
    if format:
        expertile("quantize", plain, folder, "--format", format)
    edit_tensors(folder, edit)
    code = FAILURE if kind == "faults" else 0
    healthy, damaged = report("inspect", folder, code=code)["layers"]
    assert not healthy["faults"] + healthy["suspect"]
    assert any(text in finding for finding in damaged[kind])
    assert text in expertile("inspect", folder, "--layer", 1, code=code).stdout


@pytest.mark.parametrize(
    ("family", "tensor", "text"),
    [
        ("gemma4_text", "router.per_expert_scale", "the experts' scales holds a NaN"),
        ("nemotron_h latent", "fc2_latent_proj.weight", "from the experts holds a NaN"),
    ],
)
def test_inspect_reads_what_only_some_families_have(tmp_path, family, tensor, text):
    model = small_model(family)
    block_of(model, 1).state_dict()[tensor].view(-1)[3] = torch.nan
    model.save_pretrained(tmp_path)
    (fault,) = report("inspect", tmp_path, "--layer", 1, code=FAILURE)["layers"][0]["faults"]
    assert text in fault


def with_cache(folder):
    return {"env": os.environ | {"EXPERTILE_CACHE_DIR": str(folder)}}


def test_precompile_fills_the_cache_once(tmp_path):
    small_model("olmoe").save_pretrained(tmp_path / "plain")
    arguments = ("precompile", tmp_path / "plain", "--arch")
    assert "sm_80, sm_86" in expertile(*arguments, "sm_75", code=FAILURE).stderr
    cache = tmp_path / "cache"
    first, second, total = expertile(*arguments, "sm_86", **with_cache(cache)).stdout.splitlines()
    count = len(list(cache.iterdir()))
    assert first == f"layer 0 for sm_86: {count} kernels, of which {count} are new"
    assert second == f"layer 1 for sm_86: {count} kernels, of which 0 are new"
    assert total == f"compiled {count} kernels into the cache"
    unwritable = with_cache(tmp_path / "plain" / FILE / "cache")
    assert "cannot be written" in expertile(*arguments, "sm_86", code=FAILURE, **unwritable).stderr


def test_a_precompiled_layer_compiles_nothing(plain, tmp_path, cuda):
    architecture = re.search(r"for (sm_\w+)", et.backends()[1].detail)[1]
    expertile("quantize", plain, tmp_path / "out", "--format", "mxfp4")
    cache = with_cache(tmp_path / "cache")
    expertile("precompile", tmp_path / "out", "--arch", architecture, **cache)
    before = sorted((tmp_path / "cache").iterdir())
    expertile("run", tmp_path / "out", "--device", cuda, **cache)
    assert sorted((tmp_path / "cache").iterdir()) == before


@pytest.mark.parametrize("format", ["mxfp4", "int4", "fp8"])
def test_a_random_layer_may_have_any_format(device, format):
    run = report("run", "--shape", "256,128,16,2", "--format", format, "--device", device)
    assert run["layer"]["experts"]["format"] == format
    assert run["results"][0]["check"]["passed"]
