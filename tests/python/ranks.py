"""What each rank of test_distributed.py does, under torchrun: `ranks.py FOLDER...`."""

import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist

import expertile as et
import samples
from expertile.distributed import ExpertParallel, WidthParallel


def assert_close(found, expected):
    """Each rank's part of a sum is rounded to the type of the tokens."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    bound = 1e-5 if found.dtype == torch.float32 else 8e-3
    errors = (found.double() - expected.double()).norm(dim=-1)
    assert (errors <= bound * expected.double().norm(dim=-1)).all()


def batch(whole, tokens, seed, dtype=torch.float32):
    torch.manual_seed(seed)
    x = samples.normal(tokens, whole.hidden_size, dtype=dtype, device=whole.device)
    return x, *samples.choices(tokens, whole.count, 3, whole.device)


def check_expert_parallel(whole, shared):
    rank = dist.get_rank()
    for dtype in (torch.bfloat16, torch.float32)[: 2 if whole.device == "cpu" else 1]:
        for tokens in (0, 1, 17 * rank, 40 + rank):  # In the third, rank 0 brings none.
            x, ids, weights = batch(whole, tokens, rank, dtype)
            y = shared(x, ids, weights)
            assert_close(y, whole(x, ids, weights))
            assert torch.equal(y, shared(x, ids, weights))

    x, ids, weights = batch(whole, 6, rank, torch.bfloat16)
    assert_close(shared(x, ids * 0, weights), whole(x, ids * 0, weights))  # Only rank 0 gets any.
    strays = ids.long()
    strays[0], strays[1, 0], strays[2, 1], strays[3, 2] = -1, whole.count, 2**32, -(2**63)
    x[0] = torch.nan
    nested = [each.unflatten(0, (2, 3)) for each in (x, strays, weights)]
    assert_close(shared(*nested), whole(*nested))
    assert_close(shared(x[5], ids[5], weights[5]), whole(x[5], ids[5], weights[5]))


def check_width_parallel(whole, shared):
    for dtype in (torch.bfloat16, torch.float32)[: 2 if whole.device == "cpu" else 1]:
        for tokens in (0, 1, 40):
            inputs = batch(whole, tokens, 0, dtype)
            assert_close(shared(*inputs), whole(*inputs))


def check_checkpoint(folder, device="cpu"):
    whole = et.Experts.from_checkpoint(folder, device=device)
    for kind, check, size in (
        (ExpertParallel, check_expert_parallel, "count"),
        (WidthParallel, check_width_parallel, "intermediate_size"),
    ):
        shared = kind.from_checkpoint(folder)
        sizes = [None] * dist.get_world_size()
        dist.all_gather_object(sizes, getattr(shared.layer, size))
        assert sum(sizes) == getattr(whole, size)
        assert len(sizes) == 1 or len(set(sizes)) > 1, "the shards are meant to be uneven"
        check(whole, shared)


def check_backward(folder):
    for kind in (ExpertParallel, WidthParallel):
        shared = kind.from_checkpoint(folder)
        x, ids, weights = batch(shared.layer, 2, 0)
        with pytest.raises(NotImplementedError, match="no backward pass"):
            shared(x.requires_grad_(), ids, weights).sum().backward()


def check_disagreements():
    odd = dist.get_rank() == 1
    with pytest.raises(ValueError, match=r"WidthParallel: count is \[2, 3.* by rank"):
        WidthParallel(et.Experts(*samples.projections(3 if odd else 2)))
    shared = ExpertParallel(et.Experts(*samples.projections(3)))
    x, ids, weights = batch(shared.layer, 4, 0, torch.bfloat16)
    with pytest.raises(ValueError, match=r"ExpertParallel: k is \[3, 2.* by rank"):
        shared(x, ids[:, : 3 - odd], weights[:, : 3 - odd])
    with pytest.raises(ValueError, match=r"the type of x is \[torch.bfloat16, torch.float16"):
        shared(x.half() if odd else x, ids, weights)


def check_subgroups(folder):
    pair, _ = dist.new_subgroups(2)
    whole = et.Experts.from_checkpoint(folder, device="cpu")
    check_expert_parallel(whole, ExpertParallel.from_checkpoint(folder, group=pair))
    check_width_parallel(whole, WidthParallel.from_checkpoint(folder, group=pair))


def check_model(folder):
    from expertile.transformers import from_pretrained

    load = partial(from_pretrained, folder, device="cpu", dtype=torch.float32)
    whole = load()
    for split, length in (("experts", 5 + dist.get_rank()), ("width", 5)):
        model, prompt = load(split=split), torch.arange(length)[None] + length
        assert_close(model(prompt).logits, whole(prompt).logits)
        generate = {"inputs": prompt, "max_new_tokens": length - 2}
        assert torch.equal(model.generate(**generate, synced_gpus=True), whole.generate(**generate))


if __name__ == "__main__":
    folders = sys.argv[1:]
    dist.init_process_group("gloo")
    check_checkpoint(folders[0])
    if dist.get_world_size() == 2:
        check_checkpoint(folders[1])
        check_disagreements()
        check_backward(folders[0])
        check_model(folders[0])
    else:
        check_subgroups(folders[0])
    print(f"rank {dist.get_rank()} agrees")
    dist.destroy_process_group()
