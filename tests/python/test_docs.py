"""Runs the examples of the README and the manual: in Python, in C++, and of the command line.

A block that is fenced as `py` needs a real model or several processes, and is not run.
"""

import os
import re
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import expertile as et
from checkpoints import save_nvfp4, small_model, tokens
from processes import PACKAGE
from samples import normal

ROOT = Path(__file__).parents[2]


def examples(language):
    return {
        page.stem: blocks
        for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
        if (blocks := re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))
    }


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Small ones, under the names that the examples load."""
    folder = tmp_path_factory.mktemp("models")
    model = small_model("qwen3_moe", num_hidden_layers=4)
    save_nvfp4(model, folder / "Qwen3-30B-A3B-NVFP4", layer=3)
    small_model("granitemoe").save_pretrained(folder / "granite-3.1-1b-a400m-instruct")
    save_file({"x": tokens()}, folder / "x.safetensors")
    return folder


def given_names(device):
    """What the examples take the reader to have."""
    shapes = {
        "a0": (5, 64),
        "a1": (9, 32),
        "b0": (16, 64),
        "b1": (8, 32),
        "a": (140, 64),
        "b": (3, 32, 64),
        "weight": (3, 32, 64),
        "batch": (3, 7, 64),
        "gate": (8, 64, 128),
        "up": (8, 64, 128),
        "down": (8, 128, 64),
        "logits": (5, 256),
        "bias": (256,),
        "x": (5, 128),
        "next_tokens": (16, 192),
    }
    mxfp4 = et.quantize(normal(32, 64, device=device), "mxfp4")
    return {name: normal(*shape, device=device) for name, shape in shapes.items()} | {
        "et": et,
        "torch": torch,
        "k": 3,
        "codes": mxfp4.codes,
        "scales": mxfp4.scales,
        "norm": torch.nn.RMSNorm(192),
    }


@pytest.mark.parametrize("page", examples("python"))
def test_python(page, models, tmp_path, monkeypatch):
    device = et.default_device()
    blocks = examples("python")[page]
    blocks = [b for b in blocks if device != "cpu" or not re.search("^[^#]*cuda", b, re.M)]
    if not blocks:
        pytest.skip("its examples need a GPU")
    monkeypatch.chdir(models)
    script = tmp_path / "page.py"  # `tl.jit` reads a function from its file.
    script.write_text("\n".join(blocks))
    runpy.run_path(script, given_names(device))


def test_cpp(models, tmp_path):
    """All pages make one program, since its headers take most of the time to compile."""
    includes, scopes = ['#include "given_names.hpp"\n'], []
    for page, blocks in examples("cpp").items():
        lines = "".join(blocks).splitlines(keepends=True)
        includes += [line for line in lines if line.startswith("#")]
        scopes += [f"{{ using namespace {page.replace('-', '_')};\n"]
        scopes += [line for line in lines if not line.startswith("#")]
        scopes += ["et::synchronize(et::default_device()); }\n"]
    (tmp_path / "pages.cpp").write_text("".join([*includes, "int main() {\n", *scopes, "}\n"]))
    flags = ["-std=c++20", f"-I{ROOT / 'include'}", f"-I{Path(__file__).parent}"]
    library = [f"-L{PACKAGE / 'lib'}", "-lexpertile", f"-Wl,-rpath,{PACKAGE / 'lib'}"]
    subprocess.run(["g++", *flags, "pages.cpp", "-o", "pages", *library], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "pages"], cwd=models, check=True)


def test_command_line(models):
    """The commands that take a checkpoint, but for `precompile`, which would take minutes."""
    pattern = r"^(?:\$ )?(expertile (?!precompile)\w+ .+)"
    commands = re.findall(pattern, (ROOT / "docs/command-line.md").read_text(), re.M)
    assert commands
    environment = os.environ | {"PATH": str(PACKAGE / "bin")}
    for command in commands:
        subprocess.run(command, shell=True, cwd=models, env=environment, check=True)
