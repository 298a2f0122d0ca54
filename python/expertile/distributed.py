"""Experts shared out among the ranks of a `torch.distributed` process group.

Building and calling are collective: all ranks do both, in the same order.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from os import PathLike
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from expertile._arguments import instance
from expertile._experts import Experts
from expertile.torch import Module

__all__ = ["ExpertParallel", "WidthParallel"]

T = TypeVar("T", bound="_Shared")


class _Shared(Module):
    _part: ClassVar[str]
    """The argument of `Experts.from_checkpoint` that selects a rank's share."""
    _alike: ClassVar[tuple[str, ...]]
    """The attributes in which the shares of all ranks must agree."""

    def __init__(self, experts: Experts, group: Any = None, *, offload: bool = False) -> None:
        operation = type(self).__name__
        super().__init__(instance(operation, "experts", experts, Experts), offload=offload)
        self._group = group
        self._rank, self._ranks = dist.get_rank(group), dist.get_world_size(group)
        shares: list[Any] = [None] * self._ranks
        with self._exchanging():
            own = {"count": experts.count, "hidden_size": experts.hidden_size}
            dist.all_gather_object(shares, own, group)
        for name in self._alike:
            if len(set(values := [share[name] for share in shares])) > 1:
                raise ValueError(f"{operation}: {name} is {values} by rank, expected all alike")
        self._counts = [share["count"] for share in shares]

    @classmethod
    def from_checkpoint(
        cls: type[T],
        folder: str | PathLike[str],
        layer: int | None = None,
        device: object = None,
        group: Any = None,
        *,
        offload: bool = False,
        **options: Any,
    ) -> T:
        """Each rank reads its own share, by `Experts.from_checkpoint`, which gets `options`.

        By default, `device` is PyTorch's current GPU under NCCL, and else the CPU.
        """
        if device is None:
            device = "cuda" if "nccl" in dist.get_backend(group) else "cpu"
        options[cls._part] = (dist.get_rank(group), dist.get_world_size(group))
        return cls(
            Experts.from_checkpoint(folder, layer, device, **options), group, offload=offload
        )

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise dist.DistError(
                f"{type(self).__name__}: rank {self._rank} of {self._ranks} could not finish an "
                f"exchange, as when another has ended or stalled: {error}"
            ) from error


class WidthParallel(_Shared):
    """Every rank holds some channels of every expert, and all get the same arguments and result.

    Args:
        experts: This rank's rows of gate and up, and columns of down. The widths may differ. Only
            one rank may have the bias of down.
        group: By default, the world.
        offload: As for `expertile.torch.Module`.
    """

    _part = "width_part"
    _alike = ("count", "hidden_size")

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        total = super().forward(x, ids, weights).float()
        with self._exchanging():
            dist.all_reduce(total.detach(), group=self._group)
        return total.to(x.dtype)


class ExpertParallel(_Shared):
    """Every rank holds some experts and brings its own tokens, of which it may have none.

    Ids number the experts of all ranks, in the order of the ranks. A token travels once to each
    rank that holds any of its experts, and one row comes back.

    Args:
        experts: This rank's. The counts may differ.
        group: By default, the world.
        offload: As for `expertile.torch.Module`.
    """

    _part = "experts_part"
    _alike = ("hidden_size",)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        if not x.dim() or ids.shape[:-1] != x.shape[:-1] or weights.shape != ids.shape:
            found = ", ".join(str(list(each.shape)) for each in (x, ids, weights))
            raise ValueError(
                f"ExpertParallel: x, ids and weights have shapes {found}, expected [..., H], "
                "[..., k] and [..., k]"
            )
        rows, ids, weights = (torch.atleast_2d(each).flatten(0, -2) for each in (x, ids, weights))
        # A call with no tokens checks the types before anything is sent, and is what a backward
        # pass reaches.
        zero = super().forward(rows[:0], ids[:0], weights[:0]).sum(dtype=torch.float32)
        with torch.no_grad():
            total = self._exchange(rows, ids.long(), weights.float())
        return (total + zero).to(x.dtype).view(x.shape)

    def _exchange(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        bounds = torch.tensor([0, *accumulate(self._counts)], device=x.device)[:, None, None]
        wanted = ((bounds[:-1] <= ids) & (ids < bounds[1:])).any(dim=2)  # [ranks, tokens]
        sent, received = self._exchange_counts(wanted.sum(dim=1), ids.shape[1], x.dtype)
        tokens = wanted.nonzero()[:, 1]

        # One message holds all three. The ids of other ranks fall outside the receiver's range.
        fields = [field[tokens].contiguous() for field in (ids, weights, x)]
        message = torch.cat([field.view(torch.uint8) for field in fields], dim=1)
        parts = self._all_to_all(message, sent, received).split(
            [field.shape[1] * field.itemsize for field in fields], dim=1
        )
        their_ids, their_weights, their_x = (
            part.clone(memory_format=torch.contiguous_format).view(field.dtype)
            for part, field in zip(parts, fields, strict=True)
        )
        results = super().forward(their_x, their_ids - bounds[self._rank], their_weights)

        # No token occurs twice in a rank's answer, so the order of every sum is fixed.
        total = torch.zeros_like(x, dtype=torch.float32)
        answers = self._all_to_all(results, received, sent).split(sent)
        for answered, answer in zip(tokens.split(sent), answers, strict=True):
            total.index_add_(0, answered, answer.float())
        return total

    def _exchange_counts(
        self, counts: Tensor, top_k: int, dtype: torch.dtype
    ) -> tuple[list[int], list[int]]:
        """The rows for each rank, and from each. All ranks learn of any that disagrees."""
        dtypes = [torch.bfloat16, torch.float16, torch.float32]
        layout = counts.new_tensor([top_k, dtypes.index(dtype)]).expand(self._ranks, 2)
        ones = [1] * self._ranks
        theirs = self._all_to_all(torch.column_stack([counts, layout]), ones, ones)
        with self._exchanging():
            received, top_ks, kinds = theirs.T.tolist()
        for name, values in (("k", top_ks), ("the type of x", [dtypes[kind] for kind in kinds])):
            if len(set(values)) > 1:
                raise ValueError(f"ExpertParallel: {name} is {values} by rank, expected all alike")
        return counts.tolist(), received

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty(sum(received), rows.shape[1])
        with self._exchanging():
            dist.all_to_all_single(result, rows, received, sent, self._group)
        return result
