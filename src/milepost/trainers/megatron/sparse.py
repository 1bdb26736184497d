"""Attention in which each token sees only those that an indexer chose for it, over a packed tree.

Both halves work in chunks of queries, so that neither holds a score for every pair of tokens.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from milepost.hardware import upload
from milepost.kernels import Segments, enumerate_runs
from milepost.trace import Ints

NO_ROW = -1
_CHUNK_BYTES = 2**28
WORKING_BYTES = 6 * _CHUNK_BYTES
"""A chunk's keys or scores, with their copies and gradients."""


class Contexts:
    """For some of a micro-batch's rows, the rows that each could attend to."""

    def __init__(self, segments: Segments, rows: Ints, device: torch.device) -> None:
        owners, positions = enumerate_runs(segments.lengths)[0][rows], segments.positions()[rows]
        self._positions = upload(positions, device)
        self._longest = int((segments.first_positions + segments.lengths).max())
        self._runs: list[tuple[range, Tensor]] = []
        """Those of one segment, and the row of each position up to their last."""
        for run in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(owners)) + 1):
            path = segments.slots(owners[run[:1]], np.arange(positions[run[-1]] + 1, dtype=np.int32))
            self._runs.append((range(run[0], run[-1] + 1), upload(path, device)))

    def choose(self, queries: Tensor, shares: Tensor, keys: Tensor, count: int) -> Tensor:
        """From our `[rows, heads, dim]` queries with their heads' shares, and all keys, to the best rows.

        `NO_ROW` fills up for a token with fewer than `count` in its context.
        """
        width = min(count, self._longest)
        chosen = torch.full((len(queries), width), NO_ROW, dtype=torch.int32, device=queries.device)
        for run, path in self._runs:
            places, own_keys = torch.arange(len(path), device=path.device), keys[path].float()
            for chunk in _chunks(run, 4 * queries.shape[1] * len(path)):
                is_later, best = places > self._positions[chunk, None], places.expand(len(queries[chunk]), -1)
                if len(path) > count:
                    by_head = (queries[chunk].float() @ own_keys.T).relu_()
                    scores = (shares[chunk, None].float() @ by_head)[:, 0].masked_fill_(is_later, -torch.inf)
                    best = scores.topk(count, sorted=False).indices
                chosen[chunk, : best.shape[1]] = path[best].masked_fill_(is_later.gather(1, best), NO_ROW)
        return chosen


def attend(queries: Tensor, latents: Tensor, chosen: Tensor, value_dim: int, scale: float) -> Tensor:
    """All `[rows, heads, dim]` queries share one key for each row, whose start is its value too."""
    latents = latents.float()  # Or the chunks' gradients would be summed in bf16.
    rows = max(1, _CHUNK_BYTES // (4 * chosen.shape[1] * latents.shape[1]))
    run = partial(checkpoint, _attend, use_reentrant=False)
    # Split, since each slice would get a gradient as large as all the queries.
    chunks = zip(queries.split(rows), chosen.split(rows), strict=True)
    return torch.cat([run(own, latents, seen, value_dim, scale) for own, seen in chunks])


def _attend(queries: Tensor, latents: Tensor, chosen: Tensor, value_dim: int, scale: float) -> Tensor:
    keys = F.embedding(chosen.clamp(min=0), latents).to(queries.dtype)[:, None]
    is_seen = (chosen != NO_ROW)[:, None, None]
    values = keys[..., :value_dim]
    return F.scaled_dot_product_attention(queries[:, None], keys, values, is_seen, scale=scale)[:, 0]


def _chunks(rows: range, bytes_each: int) -> Iterator[slice]:
    count = max(1, _CHUNK_BYTES // bytes_each)
    return (slice(start, min(start + count, rows.stop)) for start in rows[::count])
