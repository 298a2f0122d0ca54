"""vLLM finds the plugin, builds a model and loads a checkpoint, and its MoE block is run."""

from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from unittest.mock import patch

import pytest
import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.model_loader import get_model

import expertile as et
import stored_models
from stored_models import EXPERTS, HIDDEN, TOP_K

ASKED = {"expertile": True}
MODELS = [
    ("qwen3_moe", "modelopt"),
    ("qwen3_moe", "nvfp4"),
    ("qwen3_moe", "nvfp4a16"),
    ("qwen3_moe", "mxfp4"),
    ("qwen3_moe", "mxfp4a16"),
    ("qwen2_moe", "nvfp4a16"),
    ("gpt_oss", "gpt_oss"),
]


@contextmanager
def loaded(folder, additional_config=ASKED):
    """The MoE block of vLLM's model."""
    config = EngineArgs(
        str(folder), additional_config=additional_config, **stored_models.ENGINE_OPTIONS
    ).create_engine_config()
    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, (folder / "store").as_uri(), 0, "gloo")
            distributed.initialize_model_parallel()
        model = get_model(vllm_config=config)
        with set_forward_context(None, config):
            yield model.model.layers[0].mlp


def routed_of(block):
    return next(each for each in block.modules() if isinstance(each, RoutedExperts))


def batch(tokens=33):
    ids = torch.rand(tokens, EXPERTS).argsort(dim=1)[:, :TOP_K].int()
    return torch.randn(tokens, HIDDEN).bfloat16(), ids, torch.rand(tokens, TOP_K)


def row_errors(found, expected):
    return (found.float() - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize(("family", "dialect"), MODELS)
def test_a_block_matches_transformers(tmp_path, family, dialect):
    exact = stored_models.save(tmp_path, family, dialect).model.layers[0].mlp
    x, ids, weights = batch()
    with loaded(tmp_path) as block:
        routed = routed_of(block)
        assert isinstance(routed.quant_method.experts, et.Experts)
        assert not list(routed.parameters()), "the stored weights should have been freed"
        y = routed.forward_modular(x, weights, ids)
        assert row_errors(y, exact.experts(x.float(), ids.long(), weights)).max() < 8e-3

        # vLLM's router and shared expert round to bfloat16, which may reroute a token or two.
        whole = exact(x.float()[None])
        expected = (whole[0] if family == "gpt_oss" else whole)[0]
        y = block(x[None])[0] if family == "qwen2_moe" else block(x)  # That one is transformers'.
        assert row_errors(y, expected).quantile(0.9) < 1.5e-2


@contextmanager
def as_rank(rank, ranks, split):
    """Makes the experts load what they would on that rank."""
    make = FusedMoEParallelConfig.make
    place = {f"{split}_size": ranks, f"{split}_rank": rank, "use_ep": split == "ep"}
    with (
        patch.object(
            FusedMoEParallelConfig, "make", lambda *a, **k: replace(make(*a, **k), **place)
        ),
        patch.object(FusedMoEParallelConfig, "flatten_tp_across_dp_and_pcp") as flatten,
    ):
        flatten.return_value = (ranks, rank) if split == "tp" else (1, 0)  # gpt-oss asks this.
        yield


@pytest.mark.parametrize(
    ("dialect", "split"),
    [*product(["modelopt", "nvfp4", "mxfp4a16"], ["ep", "tp"]), ("gpt_oss", "tp")],
)
def test_the_results_of_ranks_add_up_and_padding_is_skipped(tmp_path, dialect, split):
    family, ranks = ("gpt_oss", 4) if dialect == "gpt_oss" else ("qwen3_moe", 2)
    exact = stored_models.save(tmp_path, family, dialect).model.layers[0].mlp
    x, ids, weights = batch()
    expected = exact.experts(x.float(), ids.long(), weights)
    x[:4], weights[:4] = torch.nan, torch.nan
    ids[:4] = torch.tensor([[-1], [EXPERTS], [2**31 - 1], [-(2**31)]])
    total = 0
    for rank in range(ranks):
        with as_rank(rank, ranks, split), loaded(tmp_path) as block:
            routed = routed_of(block)
            assert (routed.expert_map is not None) == (split == "ep")
            total += routed.forward_modular(x, weights, ids).float()
    assert not total[:4].any()
    assert row_errors(total[4:], expected[4:]).max() < 8e-3


def test_a_width_that_cuts_through_blocks_is_refused(tmp_path):
    stored_models.save(tmp_path, "qwen3_moe", "mxfp4a16")
    refused = pytest.raises(ValueError, match="width 48, expected a multiple of 32")
    with as_rank(0, 4, "tp"), refused, loaded(tmp_path):
        pass


def methods_chosen(folder, additional_config):
    """Stops before vLLM's own methods prepare weights for kernels that are not there."""
    name = "vllm.model_executor.model_loader.base_loader.process_weights_after_loading"
    with patch(name), loaded(folder, additional_config) as block:
        return type(routed_of(block).quant_method).__name__


def test_dense_experts_are_left_to_vllm(tmp_path):
    stored_models.save(tmp_path, "qwen3_moe", "dense")
    assert methods_chosen(tmp_path, ASKED) == "UnquantizedFusedMoEMethod"


@pytest.mark.parametrize("additional_config", [{}, {"expertile": False}])
def test_nothing_changes_unless_it_is_asked_for(tmp_path, additional_config):
    stored_models.save(tmp_path, "qwen3_moe", "nvfp4a16")
    with pytest.raises(NotImplementedError, match="No NvFp4 MoE backend"):  # vLLM's own, on a CPU.
        methods_chosen(tmp_path, additional_config)


def test_a_setting_that_is_no_boolean_is_refused(tmp_path):
    stored_models.save(tmp_path, "qwen3_moe", "nvfp4a16")
    with pytest.raises(TypeError, match="is 'false', expected true or false"):
        methods_chosen(tmp_path, {"expertile": "false"})
