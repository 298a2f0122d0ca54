"""vLLM's engine generates with the plugin on the CPU, where PyTorch stands in for attention."""

from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from vllm import LLM, SamplingParams, TokensPrompt
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers.fused_moe import RoutedExperts

import expertile as et
import stored_models

PROMPTS = [[5, 9, 2, 40, 17, 33, 8], [61, 3], list(range(20, 41))]
NEW_TOKENS = 4


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, tokens of a block, head size]."""
    rows = (slots >= 0).nonzero()[:, 0]
    blocks, places = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[blocks, :, places] = key[rows]
    value_cache[blocks, :, places] = value[rows]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **rest):
    """No sequence here is as long as a sliding window."""
    for index, (first, end) in enumerate(pairwise(query_start_loc.tolist())):
        length = int(seq_lens[index])
        keys, values = (
            cache[block_table[index]].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        logits = rest["scale"] * query[first:end].transpose(0, 1).float() @ keys.mT
        later = torch.ones(end - first, length).triu(length - (end - first) + 1).bool()
        sinks = torch.tensor(-torch.inf) if rest["s_aux"] is None else rest["s_aux"].float()
        sinks = sinks.view(-1, 1, 1).expand(*logits.shape[:2], 1)
        shares = torch.cat([logits.masked_fill(later, -torch.inf), sinks], 2).softmax(2)
        output[first:end] = (shares[..., :-1] @ values).transpose(0, 1)


@pytest.fixture(autouse=True)
def without_the_attention_of_vllm():
    with (
        patch.multiple(
            "vllm.v1.attention.backends.cpu_attn.ops",
            cpu_attn_get_scheduler_metadata=lambda **_: None,
            cpu_attn_reshape_and_cache=write_cache,
            cpu_attention_with_kv_cache=attend,
        ),
        patch.object(torch.ops._C, "init_cpu_memory_env", create=True),
        patch.object(torch.ops._C, "cpu_topk_topp_exact", create=True),  # Only warming up needs it.
    ):
        yield
    cleanup_dist_env_and_memory()


def kinds_of_experts(model):
    routed = [each for each in model.modules() if isinstance(each, RoutedExperts)]
    return [type(each.quant_method.experts) for each in routed]


@pytest.mark.parametrize(
    ("family", "dialect", "eager"),
    [
        ("qwen3_moe", "modelopt", False),
        ("qwen2_moe", "mxfp4a16", True),
        ("gpt_oss", "gpt_oss", True),
    ],
)
def test_generating_matches_transformers(tmp_path, family, dialect, eager):
    exact = stored_models.save(tmp_path, family, dialect)
    engine = LLM(
        str(tmp_path),
        max_logprobs=exact.config.vocab_size,
        max_model_len=64,
        max_num_batched_tokens=16,  # The last prompt then comes in chunks, beside others' tokens.
        max_num_seqs=4,
        kv_cache_memory_bytes=2**22,
        additional_config={"expertile": True},
        **stored_models.ENGINE_OPTIONS | {"enforce_eager": eager},
    )
    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=exact.config.vocab_size
    )
    results = engine.generate([TokensPrompt(prompt_token_ids=one) for one in PROMPTS], sampling)
    assert engine.apply_model(kinds_of_experts) == [[et.Experts]]

    errors = []
    for prompt, result in zip(PROMPTS, results, strict=True):
        (completion,) = result.outputs
        found = torch.tensor(
            [[step[token].logprob for token in sorted(step)] for step in completion.logprobs]
        )
        expected = exact(torch.tensor([prompt + list(completion.token_ids)])).logits[0]
        found, expected = (
            each - each.mean(1, keepdim=True) for each in (found, expected[len(prompt) - 1 : -1])
        )
        errors += ((found - expected).norm(dim=1) / expected.norm(dim=1)).tolist()
    assert len(errors) == len(PROMPTS) * NEW_TOKENS
    # vLLM's router rounds to bfloat16, which may reroute a token.
    assert sorted(errors)[-2] < 2e-2
