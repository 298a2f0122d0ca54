"""The `expertile` command, run as a user runs it."""

import json
import resource
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import expertile as et
from checkpoints import HIDDEN, block_of, row_errors, save_nvfp4, small_model, tokens

PROGRAM = Path(et.__file__).parent / "bin" / "expertile"
SMALL = ("--shape", "256,128,16,2")
FAILURE, BAD_USAGE, WRONG_RESULT = 1, 2, 3


def expertile(*arguments, code=0, **options):
    done = subprocess.run(
        [PROGRAM, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def report(*arguments, code=0):
    return json.loads(expertile(*arguments, "--json", code=code).stdout)


def saved(file, **tensors):
    save_file(tensors, file)
    return file


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modèle de test")
    model = small_model("deepseek_v2")
    return folder, save_nvfp4(model, folder, 1, ignore=["re:.*shared_experts"])


def test_info_agrees_with_the_library():
    listed = report("info")["backends"]
    assert [(one["name"], one["available"], one["detail"]) for one in listed] == [
        (one.name, one.available, one.detail) for one in et.backends()
    ]
    text = expertile("info").stdout
    assert all(one["detail"] in text for one in listed)


def test_the_default_layer_has_the_shape_of_qwen3(device):
    run = report("run", "--tokens", 2, "--device", device)
    assert run["layer"]["hidden"] == 2048
    assert run["layer"]["experts"] == {"count": 128, "width": 768, "format": "nvfp4"}
    (result,) = run["results"]
    assert sum(result["tokens_per_expert"]) == 2 * 8
    assert result["calls_per_round"] > 1
    assert not result["may_fit_cache"]
    assert result["check"]["rows"] == 2
    assert 0 < result["check"]["worst_error"] < 8e-3


def test_run_prints_time_floor_load_and_error(device):
    text = expertile("run", *SMALL, "--tokens", 33, "--device", device).stdout
    lines = dict(line.split(maxsplit=1) for line in text.splitlines() if line)
    assert "for 33 tokens" in lines["time"]
    assert "bound by" in lines["floor"]
    assert "of 16 experts used" in lines["load"]
    assert "33 of 33 rows checked" in lines["error"]
    assert lines["result"] == "ok"
    assert "may fit in a cache" in text


def test_the_floor_counts_only_the_experts_in_use(device):
    run = report("run", *SMALL, "--tokens", 1, "--device", device)
    floor, ceilings = run["results"][0]["floor"], run["ceilings"]
    weights = 2 * 3 * 256 * 128
    assert floor["bytes"] == weights * 9 / 16 + 16 * 256 * 2 + 2 * 256 * 2
    assert floor["flops"] == 2 * (weights + 16 * 256)
    memory = floor["bytes"] / ceilings["bytes_per_second"]
    assert floor["seconds"] == max(memory, floor["flops"] / ceilings["flops_per_second"])


def test_bench_sweeps_token_counts(deepseek, device):
    arguments = ("bench", "--tokens", "1,17,300", deepseek[0], "--device", device, "--check", 20)
    results = report(*arguments)["results"]
    assert [(one["tokens"], one["check"]["rows"]) for one in results] == [
        (1, 1),
        (17, 17),
        (300, 20),
    ]
    assert all(one["check"]["passed"] for one in results)
    table = expertile(*arguments).stdout.splitlines()[-4:]
    assert [line.split()[0] for line in table] == ["tokens", "1", "17", "300"]


def test_tokens_go_in_and_out_as_safetensors(tmp_path, deepseek, device):
    folder, block = deepseek
    x = tokens(66).reshape(2, 33, HIDDEN)
    given, output = saved(tmp_path / "in.safetensors", states=x), tmp_path / "out.safetensors"
    run = report("run", folder, "--input", given, "--output", output, "--device", device)
    y = load_file(output)["y"]
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    assert run["layer"]["shared"]["format"] == "bfloat16"
    error = row_errors(y, block, x).max().item()
    assert error < 8e-3
    assert run["results"][0]["check"]["worst_error"] == pytest.approx(error, rel=1e-3)


def test_dtype_rounds_the_input(tmp_path, deepseek):
    folder, _ = deepseek
    x = tokens(5, torch.float32)
    given = saved(tmp_path / "in", mask=torch.ones(5, dtype=torch.bool), h=x)
    arguments = ("--input", given, "--tensor", "h", "--output", tmp_path / "out")
    expertile("run", folder, *arguments, "--dtype", "float16", "--device", "cpu")
    expected = et.MoE.from_checkpoint(folder, device="cpu")(x.half())
    assert torch.equal(load_file(tmp_path / "out")["y"], expected)


def test_the_seed_alone_decides_the_result(tmp_path):
    def output(name, seed):
        expertile("run", *SMALL, "--seed", seed, "--output", tmp_path / name, "--device", "cpu")
        return (tmp_path / name).read_bytes()

    assert output("a", 7) == output("b", 7) != output("c", 8)


@pytest.mark.parametrize(("scale", "code"), [(1, 0), (2**30, WRONG_RESULT)])
@torch.no_grad()
def test_only_a_near_tie_excuses_another_choice_of_expert(tmp_path, device, scale, code):
    """Expert 1 leads expert 0 by 2^-30 of its logit, which float32 cannot see."""
    model = small_model("mixtral", num_experts_per_tok=1)
    router = block_of(model, 0).gate.weight.zero_()
    router[:2, 0] = scale
    router[1, 1] = scale * 2**-30
    model.save_pretrained(tmp_path)
    given = saved(tmp_path / "in", x=torch.ones(1, HIDDEN, dtype=torch.bfloat16))
    run = report("run", tmp_path, "--input", given, "--device", device, code=code)
    check = run["results"][0]["check"]
    assert (check["near_ties"], check["misrouted"]) == ((1, 0) if code == 0 else (0, 1))


def test_a_wrong_result_fails_and_is_not_written(tmp_path):
    overflowing = saved(tmp_path / "in", x=torch.full((2, 256), 6e4, dtype=torch.float16))
    arguments = ("--input", overflowing, "--output", tmp_path / "out", "--device", "cpu")
    assert "WRONG" in expertile("run", *SMALL, *arguments, code=WRONG_RESULT).stdout
    assert not (tmp_path / "out").exists()


def test_a_token_with_a_nan_is_left_out_of_the_check(tmp_path, deepseek, device):
    x = tokens(9)
    x[4, 7] = torch.nan
    run = report("run", deepseek[0], "--input", saved(tmp_path / "in", x=x), "--device", device)
    check = run["results"][0]["check"]
    assert (check["rows"], check["not_finite"]) == (8, 1)


def test_nothing_is_overwritten_unasked_and_no_input_ever(tmp_path, deepseek):
    folder, _ = deepseek
    given = saved(tmp_path / "in", x=tokens(3))
    (tmp_path / "link").symlink_to(given)
    (tmp_path / "old").write_text("precious")
    run = ("run", folder, "--device", "cpu", "--input", given, "--output")
    for target in (given, tmp_path / "link", folder / "model.safetensors", folder / "config.json"):
        before = target.read_bytes()
        assert "one of the inputs" in expertile(*run, target, "--force", code=FAILURE).stderr
        assert target.read_bytes() == before
    assert "--force" in expertile(*run, tmp_path / "old", code=FAILURE).stderr
    assert (tmp_path / "old").read_text() == "precious"
    expertile(*run, tmp_path / "old", "--force")
    assert load_file(tmp_path / "old")["y"].shape == (3, HIDDEN)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    def with_little_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    output = tmp_path / "out"
    output.write_text("old")
    arguments = ("run", *SMALL, "--device", "cpu", "--output", output, "--force")
    done = expertile(*arguments, code=FAILURE, preexec_fn=with_little_room)
    assert f"{output}: cannot be written" in done.stderr
    assert list(tmp_path.iterdir()) == [output]
    assert output.read_text() == "old"


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"x": torch.zeros(2, 255)}, "has shape [2, 255], expected [..., 256]"),
        ({"x": torch.zeros(0, 256)}, "not empty"),
        ({"x": torch.zeros(2, 256, dtype=torch.int64)}, "tensor x is int64"),
        ({"a": torch.zeros(256), "b": torch.zeros(256)}, "choose one with --tensor: a, b"),
    ],
)
def test_a_bad_input_file_is_explained(tmp_path, tensors, cause):
    given = saved(tmp_path / "in", **tensors)
    message = expertile("run", *SMALL, "--device", "cpu", "--input", given, code=FAILURE).stderr
    assert str(given) in message
    assert cause in message


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("", BAD_USAGE, "Usage"),
        ("frobnicate", BAD_USAGE, "frobnicate"),
        ("run --tokens 0", BAD_USAGE, '--tokens is "0", expected an integer from 1'),
        ("run --tokens 1e3", BAD_USAGE, '--tokens is "1e3"'),
        ("bench --tokens 1,x", BAD_USAGE, '--tokens is "x"'),
        ("run --device tpu", BAD_USAGE, "tpu"),
        ("run --dtype int8", BAD_USAGE, "int8"),
        ("run --layer 1", BAD_USAGE, "CHECKPOINT"),
        ("run --tokens 4 --input x", BAD_USAGE, "--input"),
        ("run --shape 256,128,16", BAD_USAGE, "--shape"),
        ("run --shape 250,128,16,2", BAD_USAGE, "multiples of 16"),
        ("run --device cuda:99", FAILURE, "expertile: "),
        ("run nowhere --device cpu", FAILURE, "nowhere: there is no such folder"),
        ("run --output nowhere/y", FAILURE, "no existing folder"),
        ("run --output .", FAILURE, "is a folder"),
    ],
)
def test_bad_arguments_are_explained(tmp_path, arguments, code, cause):
    done = expertile(*arguments.split(), code=code, cwd=tmp_path)
    assert cause in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize(
    "family", ["deepseek_v4", "gpt_oss", "llama4_text", "nemotron_h", "qwen2_moe"]
)
def test_run_checks_every_kind_of_layer(tmp_path, family):
    small_model(family).save_pretrained(tmp_path)
    expertile("run", tmp_path, "--device", "cpu", "--tokens", 9)
