"""Runs the Python examples of the README and the manual, each page as one script.

A block that is fenced as `py` needs a real model or several processes, and is not run.
"""

import re
import runpy
from pathlib import Path

import pytest
import torch

import expertile as et
from checkpoints import save_nvfp4, small_model
from samples import normal

ROOT = Path(__file__).parents[2]
BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Small ones, under the names that the examples load."""
    folder = tmp_path_factory.mktemp("models")
    model = small_model("qwen3_moe", num_hidden_layers=4)
    save_nvfp4(model, folder / "Qwen3-30B-A3B-NVFP4", layer=3)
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


@pytest.mark.parametrize("page", BLOCKS)
def test_examples(page, models, tmp_path, monkeypatch):
    device = et.default_device()
    blocks = [b for b in BLOCKS[page] if device != "cpu" or not re.search("^[^#]*cuda", b, re.M)]
    if not blocks:
        pytest.skip("its examples need a GPU")
    monkeypatch.chdir(models)
    script = tmp_path / "page.py"  # `tl.jit` reads a function from its file.
    script.write_text("\n".join(blocks))
    runpy.run_path(script, given_names(device))
