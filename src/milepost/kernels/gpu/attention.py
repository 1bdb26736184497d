"""Attention through a page table: its layouts, launches and autograd."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from milepost.accelerators import gpu_of
from milepost.hardware import staged, upload
from milepost.kernels.gpu import attention_kernels
from milepost.kernels.gpu.attention_tiles import (
    KEYS,
    MOST_PARTS,
    NOBODY,
    STRETCH,
    TABLE_START,
    Tiles,
    carry_on,
    cut,
    tile_size,
)
from milepost.kernels.gpu.launching import early_launch
from milepost.kernels.protocol import Heads, Segments

_NO_WINDOW = 2**30
_IDLE_TILE = np.array([0, 0, 0, 0, NOBODY, 0], dtype=np.int32)
_WIDE_PROGRAMS_PER_PROCESSOR = 2
_TALL_HEAD_BYTES = 256
"""A larger head's sums would not fit a tall tile's registers."""


class Layout(NamedTuple):
    """A tile's rows are its tokens times the query heads that share a key head."""

    rows: int
    warps: int

    def fitting(self, group: int) -> "Layout":
        """With room for at least one token."""
        return self._replace(rows=max(self.rows, triton.next_power_of_2(group)))


_USUAL, _TALL, _SHORT = Layout(64, 4), Layout(128, 8), Layout(16, 4)


def plan_attention(segments: Segments, heads: Heads, device: torch.device) -> "TiledAttention":
    """Tall tiles suit training and prefill, and short ones decoding. Each is checked before its first use."""
    is_tree = segments.subtree_ends is not None
    is_decoding = not is_tree and segments.lengths.max() == 1
    fits_tall = heads.dtype.itemsize == 2 and heads.dim * 2 <= _TALL_HEAD_BYTES
    wide = _TALL if fits_tall and not is_decoding and _agrees(_TALL, None, heads, device) else _USUAL
    agreeing = (layout for layout in (_SHORT, _USUAL) if _agrees(_USUAL, layout, heads, device))
    return TiledAttention(segments, heads, device, wide, None if is_tree else next(agreeing, None))


class TiledAttention:
    """The device holds one array: the count of wide tiles, the lone tiles, the wide ones and the table."""

    def __init__(
        self, segments: Segments, heads: Heads, device: torch.device, wide: Layout, lone: Layout | None
    ) -> None:
        """Without a `lone` layout, every token is in a run."""
        self._heads, self._page_bits = heads, segments.page_tokens.bit_length() - 1
        self._wide, self._lone = (own.fitting(heads.group) for own in (wide, lone or _USUAL))
        tokens = self._wide.rows // heads.group
        self._cut = functools.partial(cut, tokens=tokens, only_runs=lone is None)
        tiles = self._cut(segments)
        self._lone_tiles, self._wide_start = len(tiles.lone), 1 + tiles.lone.size
        self._wide_programs, room = len(tiles.wide) * heads.key_heads, tiles.wide.size
        if self._lone_tiles:  # Replanned, they may need wide tiles instead.
            filling = _WIDE_PROGRAMS_PER_PROCESSOR * gpu_of(device).processors
            self._wide_programs = max(self._wide_programs, filling)
            room += (MOST_PARTS + self._lone_tiles) * tile_size(tokens)
        self._plan = torch.empty(
            self._wide_start + room + len(segments.table), dtype=torch.int32, device=device
        )
        self._send(tiles, segments)
        if segments.subtree_ends is not None:
            self._positions = upload(segments.positions(), device)
            self._subtree_ends = upload(ends := segments.subtree_ends.repeat(segments.lengths), device)
            firsts = np.arange(0, len(ends), KEYS, dtype=np.int32)
            most_seen_first = np.argsort(firsts - np.maximum.reduceat(ends, firsts), kind="stable")
            self._key_blocks = upload(firsts[most_seen_first], device)

    def replan(self, segments: Segments) -> None:
        self._send(carry_on(*self._sent, segments) or self._cut(segments), segments)

    def __call__(self, queries: Tensor, keys_values: Tensor, window: int | None) -> Tensor:
        result: Tensor = _Attend.apply(queries, keys_values, self, window or _NO_WINDOW)
        return result

    def forward(self, queries: Tensor, keys_values: Tensor, window: int) -> tuple[Tensor, Tensor]:
        """The result, and each row's log-sum-exp in base 2."""
        rows, heads, dim = queries.shape
        result = queries.new_empty(rows, heads, dim)
        normalizers = queries.new_empty(rows, heads, dtype=torch.float32)
        room = MOST_PARTS if self._lone_tiles else 1
        parts = [normalizers.new_empty(room, heads, width) for width in (1, 1, dim)]
        for layout, programs, first_tile, is_lone in (
            (self._wide, self._wide_programs, self._wide_start, False),
            (self._lone, self._lone_tiles * self._heads.key_heads, 1, True),
        ):
            if programs:
                # The compiler must not round one layout differently from another.
                attention_kernels.attend[(programs,)](
                    queries, keys_values, result, normalizers, *parts,
                    self._plan, first_tile, self._page_bits,
                    **self._arguments(queries, keys_values, window, layout, stages=3),
                    LONE=is_lone, enable_fp_fusion=False, **early_launch(queries.device),
                )  # fmt: skip
        return result, normalizers

    def backward(
        self, queries: Tensor, keys_values: Tensor, result: Tensor, normalizers: Tensor, result_grad: Tensor,
        window: int,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        query_grad, key_value_grad = torch.empty_like(result), keys_values.new_empty(keys_values.shape)
        baselines, rows = torch.empty_like(normalizers), len(queries)
        # With two stages, two programs of the usual layout fit on a processor.
        stages = 3 if self._wide == _TALL else 2
        attention_kernels.query_gradient[(self._wide_programs,)](
            queries, keys_values, result, normalizers, result_grad, baselines, query_grad,
            self._plan, self._wide_start, self._page_bits,
            **self._arguments(queries, keys_values, window, self._wide, stages),
        )  # fmt: skip
        attention_kernels.key_value_gradient[(len(self._key_blocks) * self._heads.key_heads,)](
            queries, keys_values, normalizers, result_grad, baselines, key_value_grad,
            self._key_blocks, self._positions, self._subtree_ends, rows,
            **self._arguments(queries, keys_values, window, _USUAL.fitting(self._heads.group), stages=2),
        )  # fmt: skip
        return query_grad, key_value_grad

    def _send(self, tiles: Tiles, segments: Segments) -> None:
        self._sent = tiles, segments
        wide, lone = (own.copy() for own in tiles)
        for own in (wide, lone):
            own[:, TABLE_START] += self._wide_start + wide.size
        idle = np.tile(_IDLE_TILE, self._lone_tiles - len(lone))
        plan = np.concatenate([[len(wide)], lone.ravel(), idle, wide.ravel(), segments.table], dtype=np.int32)
        self._plan[: len(plan)].copy_(staged(plan, self._plan.device), non_blocking=True)

    def _arguments(
        self, queries: Tensor, keys_values: Tensor, window: int, layout: Layout, stages: int
    ) -> dict[str, Any]:
        key_heads, group, dim, dtype = self._heads
        lanes = max(16, triton.next_power_of_2(dim))
        # It prefetches only what fits: a stage holds keys and values, and the tile twice its own rows.
        fitting_rows = gpu_of(queries.device).shared_memory_bytes // (2 * lanes * dtype.itemsize)
        return {
            "query_stride": queries.stride(0),
            "slot_stride": keys_values.stride(0),
            "window": window,
            "scale": dim**-0.5,
            "KEY_HEADS": key_heads,
            "GROUP": group,
            "DIM": dim,
            "LANES": lanes,
            "ROWS": layout.rows,
            "num_warps": layout.warps,
            "num_stages": max(1, min(stages, (fitting_rows - layout.rows) // KEYS)),
        }


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys_values: Tensor, plan: TiledAttention, window: int) -> Tensor:
        result, normalizers = plan.forward(queries, keys_values, window)
        ctx.plan, ctx.window = plan, window
        ctx.save_for_backward(queries, keys_values, result, normalizers)
        return result

    @staticmethod
    def backward(ctx: Any, result_grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.plan.backward(*ctx.saved_tensors, result_grad.contiguous(), ctx.window), None, None


@functools.cache
def _agrees(wide: Layout, lone: Layout | None, heads: Heads, device: torch.device) -> bool:
    """Whether these layouts give the bits of the usual runs: over a sequence, or with a lone one by token."""
    if device.type != "cuda":
        return True  # The interpreter's sums are NumPy's, and agree for no layouts.
    rows, generator = STRETCH + 2 * KEYS + 1, torch.Generator().manual_seed(0)
    queries, keys_values = (
        torch.randn(rows, count * heads.key_heads, heads.dim, generator=generator).to(device, heads.dtype)
        for count in (heads.group, 2)
    )
    every, zero = np.arange(rows, dtype=np.int32), np.zeros(1, np.int32)
    whole = Segments(zero + rows, zero, zero, every, 1)
    by_token = replace(whole, lengths=every * 0 + 1, first_positions=every, table_starts=every * 0)
    usual = TiledAttention(whole, heads, device, _USUAL, None)
    tried = TiledAttention(by_token if lone else whole, heads, device, wide, lone)
    results = (plan.forward(queries, keys_values, _NO_WINDOW) for plan in (usual, tried))
    return all(map(torch.equal, *results))
