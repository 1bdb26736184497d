"""The operations that a decoder is made of.

Exact log-probabilities rest on one rule: the forward result for a token depends on that token and its
context alone, never on the other rows of the call. Backward passes may sum in any order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from milepost.kernels.formats import Format, PackedMatrices
from milepost.trace import Ints


@dataclass(frozen=True)
class Segments:
    """A batch's rows as runs of consecutive positions, and where each run finds its keys and values.

    Position `p` of segment `s` is stored in page `table[table_starts[s] + p // page_tokens]`. A decode
    step, a prefill chunk over a cached prefix and a span of a packed tree are all segments, so they share
    one attention and get the same bits from it.
    """

    lengths: Ints
    first_positions: Ints
    table_starts: Ints
    table: Ints
    page_tokens: int
    subtree_ends: Ints | None = None
    """For a backward pass, over a tree packed depth first: the row after each segment's last descendant."""

    def first_rows(self) -> Ints:
        return starts_of(self.lengths)

    def positions(self) -> Ints:
        """The position of each row."""
        owners, offsets = enumerate_runs(self.lengths)
        return self.first_positions[owners] + offsets

    def slots(self, segments: Ints, positions: Ints) -> Ints:
        """Where these positions of these segments are stored."""
        pages = self.table[self.table_starts[segments] + positions // self.page_tokens]
        slots: Ints = pages * self.page_tokens + positions % self.page_tokens
        return slots


def starts_of(lengths: Ints) -> Ints:
    """Where each run starts when runs of these lengths are laid end to end."""
    starts: Ints = lengths.cumsum(dtype=np.int32) - lengths
    return starts


def enumerate_runs(lengths: Ints) -> tuple[Ints, Ints]:
    """For runs laid end to end: each element's run, and its offset in that run."""
    owners = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    return owners, np.arange(len(owners), dtype=np.int32) - starts_of(lengths).repeat(lengths)


class Heads(NamedTuple):
    key_heads: int
    group: int
    """Query heads for each key head."""
    dim: int
    dtype: torch.dtype


class Cache(NamedTuple):
    """Where a pass stores its keys and values."""

    keys_values: Tensor
    """`[slots, key heads + value heads, dim]`, for one layer, or with the layers in front."""
    slots: Tensor
    """One for each row."""


class Attention(Protocol):
    """Causal attention over one batch's segments, planned once and called by every layer."""

    def __call__(self, queries: Tensor, keys_values: Tensor, window: int | None) -> Tensor:
        """`[rows, heads, dim]` and `[slots, key heads + value heads, dim]` to `[rows, heads, dim]`."""


class ReplannedAttention(Attention, Protocol):
    """What a GPU's plans also offer, so that a CUDA graph can hold one."""

    def replan(self, segments: Segments) -> None:
        """Takes new segments in place, with as many rows and at most as many pages.

        It must first have been planned for segments of one token each.
        """


@dataclass(frozen=True)
class Kernels:
    product: Callable[[Tensor, Tensor], Tensor]
    """(x, weight) to `x @ weight.T`. `milepost.kernels.linear` adds the backward pass."""

    fp32_product: Callable[[Tensor, Tensor], Tensor]
    """Likewise, with the sums left unrounded. In bf16, many of a router's logits would tie."""

    grouped_product: Callable[[Tensor, Tensor, Tensor], Tensor]
    """(x, `[experts, outputs, inputs]` weights, each expert's count of rows) to each run's product."""

    grouped_input_gradient: Callable[[Tensor, Tensor, Tensor], Tensor]
    """(the result's gradient, weights, counts) to that of x."""

    grouped_weight_gradients: Callable[[Tensor, Tensor, Tensor], Tensor]
    """(the result's gradient, x, counts) to those of the weights."""

    pack: Callable[[Format, Tensor, tuple[int, ...]], PackedMatrices]
    """(format, values, heights) to the bits of `Format.pack`."""

    unpack: Callable[[PackedMatrices, torch.dtype], Tensor]

    direct_product: Callable[[Tensor, PackedMatrices, Tensor | None], Tensor | None]
    """(x, matrices, counts) to `milepost.kernels.quantised.packed_product`, or None if that must unpack."""

    has_instructions: Callable[[Format, tuple[int, int, int], torch.device], bool]
    """Whether the device multiplies the codes themselves, of `[copies, rows, columns]` weights."""

    weighted_sums: Callable[[Tensor, Tensor, Tensor], Tensor]
    """(terms, `[rows, chosen]` places, fp32 shares) to each row's sum of `terms[place] * share`."""

    weighted_sum_gradients: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    """(the result's gradient, terms, places, shares) to those of terms and shares. A term has one place."""

    add_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    """(update, residual, weight, eps) to the RMS norm of `update + residual`, and that sum."""

    head_norm: Callable[[Tensor, Tensor, float], Tensor]
    """(x, weight, eps) to the RMS norm over its last axis, which suits one that is short."""

    rotate: Callable[[Tensor, Tensor, int, Tensor | None, float, Cache | None], tuple[Tensor, Tensor]]
    """(qkv, rotations, query heads, norm weights, eps, cache) to attention's two inputs, after RoPE.

    `qkv` is `[rows, query + key + value heads, dim]`, and `rotations` is `[rows, at most dim]`, cosines
    then sines, for a head's first dimensions. With norm weights (the queries', then the keys'), each head
    is RMS-normed first. With a cache, keys and values are written there, and all of it is returned.
    """

    swiglu: Callable[[Tensor], Tensor]
    """`[rows, gate + up]` to `silu(gate) * up`."""

    plan_attention: Callable[[Segments, Heads, torch.device], Attention]

    normalize: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """(logits, scales) to the fp32 log-sum-exp and entropy of each row of `logits * scales`."""

    draw: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """(logits, scales, log-sum-exps, fp64 uniforms) to the id at which each row's CDF passes its uniform."""

    logit_gradient: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    """(logits, scales, log-sum-exps, entropies, tokens, and the gradients of the tokens' log-probabilities
    and of the entropies) to the gradient of the logits, which it may overwrite."""
