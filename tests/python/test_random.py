"""A slice of `make test-random` and of `make test-soak`, on the CPU."""

import pytest
import torch

import expertile as et
from random_cases import FAMILIES
from soak import Soak


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].runs_on("cpu")])
def test_random_cases(name):
    for seed in range(3):
        ratio, rows = FAMILIES[name].check(f"{name} {seed}")
        assert rows > 0
        assert ratio <= 1, f"seed {seed}"


@pytest.mark.parametrize("fault", [1.02, torch.nan])
def test_one_wrong_row_is_noticed(monkeypatch, fault):
    def spoiled(function):
        def call(*arguments, **options):
            result = function(*arguments, **options)
            for each in result if isinstance(result, list) else [result]:
                each[..., :1, :] *= fault
            return result

        return call

    monkeypatch.setattr(et, "grouped_gemm", spoiled(et.grouped_gemm))
    monkeypatch.setattr(et.Experts, "__call__", spoiled(et.Experts.__call__))
    for name in ("bf16", "bf16_by_bf16"):
        assert FAMILIES[name].check(0)[0] > 1


def test_threads_get_the_same_bits_from_every_operation():
    calls, differing = Soak("cpu", sizes=[3]).spell(passes=1)
    assert calls > 0
    assert differing == 0
