"""Sequence parallelism, as in DeepSpeed-Ulysses (Jacobs et al., 2023).

Each rank of a group holds some rows of a micro-batch. Around attention they trade, so that each holds all
rows of some heads. Attention is thus the very one that a single device runs, over the same packed tree.
"""

import dataclasses
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from milepost.errors import InputError
from milepost.kernels import Attention, Heads, Kernels, Segments
from milepost.models import Architecture
from milepost.trace import Ints
from milepost.trainers.packing import MicroBatch


def rows_per_rank(rows: int, ranks: int) -> int:
    return -(-rows // ranks)


def split_targets(batch: MicroBatch, ranks: int) -> list[MicroBatch]:
    """For each rank, the batch with only the targets that its own rows predict."""
    owners = batch.target_rows // rows_per_rank(len(batch.tokens), ranks)
    return [
        dataclasses.replace(
            batch,
            targets=batch.targets[is_own],
            target_rows=batch.target_rows[is_own],
            places=batch.places[is_own],
            temperatures=list(compress(batch.temperatures, is_own.tolist())),
            kept=list(compress(batch.kept, is_own.tolist())),
        )
        for is_own in (owners == rank for rank in range(ranks))
    ]


def can_deal_heads(query_heads: int, key_heads: int, ranks: int) -> bool:
    return query_heads % ranks == 0 and (key_heads % ranks == 0 or ranks % key_heads == 0)


def check_heads(shape: Architecture, ranks: int) -> None:
    queries, keys = shape.query_heads, shape.key_heads
    if not can_deal_heads(queries, keys, ranks):
        counts = [str(count) for count in range(1, queries + 1) if can_deal_heads(queries, keys, count)]
        raise InputError(
            f"train.sequence_ranks is {ranks}, but the model's {queries} query heads and {keys} key heads "
            f"cannot be dealt to so many. It may be one of: {', '.join(counts)}."
        )


class SequenceSplit(NamedTuple):
    group: dist.ProcessGroup | None
    rank: int
    ranks: int

    def own_rows(self, rows: int) -> Ints:
        """Equally many on each rank. The last row is repeated to fill up, and no result of those is used."""
        count = rows_per_rank(rows, self.ranks)
        own: Ints = np.minimum(np.arange(count, dtype=np.int32) + self.rank * count, rows - 1)
        return own

    def real_rows(self, rows: int) -> int:
        """How many of `own_rows` come before the repeats."""
        count = rows_per_rank(rows, self.ranks)
        return max(0, min(count, rows - self.rank * count))

    def plan_attention(
        self, kernels: Kernels, segments: Segments, whole: Heads, device: torch.device
    ) -> Attention:
        """It takes equally many rows from each rank. Any beyond the segments' get zeros."""
        rows = int(segments.lengths.sum())
        if self.ranks == 1:
            return partial(_attend_to_first, rows, kernels.plan_attention(segments, whole, device))
        repeats = max(1, self.ranks // whole.key_heads)  # With too few key heads, several ranks need each.
        own = whole._replace(key_heads=whole.key_heads * repeats // self.ranks, group=whole.group // repeats)
        attention = kernels.plan_attention(segments, own, device)

        def attend(queries: Tensor, keys_values: Tensor, window: int | None) -> Tensor:
            keys_values = keys_values.unsqueeze(2).expand(-1, -1, repeats, -1).flatten(1, 2)
            parts = [part.unflatten(1, (self.ranks, -1)) for part in (queries, *keys_values.chunk(2, dim=1))]
            heads = parts[0].shape[2]
            traded = self._trade(torch.cat(parts, dim=2).transpose(0, 1)).flatten(0, 1)
            result = _attend_to_first(rows, attention, traded[:, :heads], traded[:, heads:], window)
            return self._trade(result.unflatten(0, (self.ranks, -1))).transpose(0, 1).flatten(1, 2)

        return attend

    def _trade(self, parts: Tensor) -> Tensor:
        """Part `n` goes to rank `n`, and what comes from rank `n` takes its place."""
        traded: Tensor = _AllToAll.apply(parts, self.group)
        return traded


ALONE = SequenceSplit(None, 0, 1)


def _attend_to_first(
    rows: int, attention: Attention, queries: Tensor, keys_values: Tensor, window: int | None
) -> Tensor:
    if rows == len(queries):
        return attention(queries, keys_values, window)
    return F.pad(attention(queries[:rows], keys_values[:rows], window), (0, 0, 0, 0, 0, len(queries) - rows))


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, parts = group, parts.contiguous()
        dist.all_to_all_single(received := torch.empty_like(parts), parts, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grad, ctx.group), None
