"""Attention in which a token's position alone decides the shape of its computation.

Queries go in tiles of `_TILE` positions counted from 0, against keys padded to a multiple of `_KEY_BLOCK`.
A token thus sits in the same row of an equally shaped problem, whether it is decoded, prefilled or trained.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from milepost.kernels.protocol import Heads, Segments, enumerate_runs

_TILE = 4
_KEY_BLOCK = 64
_KEYS_PER_CALL = 8192
MAX_SAVED_KEYS = 128
"""Each tile has its own copy of its keys. Past this many, the backward pass gathers them again."""


@dataclass(frozen=True)
class _Tiles:
    """Tiles with equally many keys. Padding repeats real rows and slots, so it is always finite."""

    rows: Tensor  # [tiles, _TILE]
    positions: Tensor  # [tiles, _TILE]
    slots: Tensor  # [tiles, keys]


class TiledAttention:
    def __init__(self, segments: Segments, heads: Heads, device: torch.device) -> None:
        first, last = segments.first_positions, segments.first_positions + segments.lengths - 1
        owners, offsets = enumerate_runs(last // _TILE - first // _TILE + 1)
        positions = ((first[owners] // _TILE + offsets) * _TILE)[:, None] + np.arange(_TILE)
        real_positions = positions.clip(first[owners, None], last[owners, None])
        rows = (segments.first_rows() - first)[owners, None] + real_positions
        key_counts = (positions[:, 0] // _KEY_BLOCK + 1) * _KEY_BLOCK

        self._group = heads.group
        self._calls: list[_Tiles] = []
        for keys in np.unique(key_counts):
            same = np.flatnonzero(key_counts == keys)
            for tiles in np.array_split(same, min(len(same), -(-len(same) * keys // _KEYS_PER_CALL))):
                owner = owners[tiles, None]
                slots = segments.slots(owner, np.minimum(np.arange(keys), last[owner]))
                arrays = (rows[tiles], positions[tiles], slots)
                self._calls.append(
                    _Tiles(*(torch.tensor(a, dtype=torch.long, device=device) for a in arrays))
                )

        called = np.argsort(key_counts, kind="stable")
        real = np.flatnonzero((positions == real_positions)[called])
        self._results = torch.tensor(real[np.argsort(rows[called].ravel()[real])], device=device)

    def __call__(self, queries: Tensor, keys_values: Tensor, window: int | None) -> Tensor:
        results = [
            checkpoint(self._attend, tiles, queries, keys_values, window, use_reentrant=False)
            if queries.requires_grad and tiles.slots.shape[1] > MAX_SAVED_KEYS
            else self._attend(tiles, queries, keys_values, window)
            for tiles in self._calls
        ]
        return torch.cat(results).index_select(0, self._results).to(queries.dtype)

    def _attend(self, tiles: _Tiles, queries: Tensor, keys_values: Tensor, window: int | None) -> Tensor:
        count, keys = tiles.slots.shape
        _, heads, dim = queries.shape
        # The query heads that share a key head become further rows of the tile.
        q = queries.index_select(0, tiles.rows.flatten()).float().view(count, _TILE, -1, self._group, dim)
        q = q.transpose(1, 2).flatten(2, 3).contiguous()
        kv = keys_values.index_select(0, tiles.slots.flatten()).float().view(count, keys, -1, dim)
        k, v = kv.transpose(1, 2).chunk(2, dim=1)

        ages = tiles.positions.repeat_interleave(self._group, dim=1)[:, None, :, None] - torch.arange(keys)
        visible = (ages >= 0) if window is None else (ages >= 0) & (ages < window)
        result = F.scaled_dot_product_attention(q, k, v, attn_mask=visible)
        return torch.unflatten(result, 2, (_TILE, self._group)).transpose(1, 2).reshape(-1, heads, dim)
