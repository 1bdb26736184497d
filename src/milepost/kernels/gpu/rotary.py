"""Rotary position embedding, Qwen3's per-head norm and the cache's write, in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from milepost.kernels.gpu.launching import await_turn, early_launch
from milepost.kernels.protocol import Cache

_HEAD_BLOCK = 16
_BACKWARD_ROWS = 16


def rotate(
    qkv: Tensor, rotations: Tensor, query_heads: int, norm: Tensor | None, eps: float, cache: Cache | None
) -> tuple[Tensor, Tensor]:
    inputs = qkv.contiguous(), rotations.contiguous(), query_heads, norm, eps
    if cache:
        return _turn(*inputs, *cache)
    results: tuple[Tensor, Tensor] = _Rotate.apply(*inputs)
    return results


def _constants(qkv: Tensor, rotations: Tensor, query_heads: int) -> tuple[int, ...]:
    _, heads, dim = qkv.shape
    halves = dim // 2, rotations.shape[1] // 2
    return query_heads, (heads - query_heads) // 2, *halves, _HEAD_BLOCK, triton.next_power_of_2(dim // 2)


def _turn(
    qkv: Tensor, rotations: Tensor, query_heads: int, norm: Tensor | None, eps: float,
    keys_values: Tensor, slots: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    rows, heads, dim = qkv.shape
    queries = qkv.new_empty(rows, query_heads, dim)
    # It is compiled with and without slots, and the compiler must not round the two differently.
    _forward[(rows, triton.cdiv(heads, _HEAD_BLOCK))](
        qkv, rotations, norm, queries, keys_values, slots, eps, *_constants(qkv, rotations, query_heads),
        enable_fp_fusion=False, **early_launch(qkv.device),
    )  # fmt: skip
    return queries, keys_values


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, rotations: Tensor, query_heads: int, norm: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        rows, heads, dim = qkv.shape
        ctx.constants = (eps, *_constants(qkv, rotations, query_heads))
        ctx.save_for_backward(None if norm is None else qkv, rotations, norm)
        keys_values = qkv.new_empty(rows, heads - query_heads, dim)
        return _turn(qkv, rotations, query_heads, norm, eps, keys_values, None)

    @staticmethod
    def backward(
        ctx: Any, query_grad: Tensor, key_value_grad: Tensor
    ) -> tuple[Tensor, None, None, Tensor | None, None]:
        qkv, rotations, norm = ctx.saved_tensors
        (rows, query_heads, dim), key_heads = query_grad.shape, key_value_grad.shape[1] // 2
        heads = query_heads + 2 * key_heads
        grad = query_grad.new_empty(rows, heads, dim)
        grid = (triton.cdiv(rows, _BACKWARD_ROWS), triton.cdiv(heads, _HEAD_BLOCK))
        norm_grads = None if norm is None else grad.new_empty(grid[0], heads, dim, dtype=torch.float32)
        _backward[grid](
            qkv, rotations, norm, query_grad.contiguous(), key_value_grad.contiguous(), grad, norm_grads,
            rows, *ctx.constants, _BACKWARD_ROWS,
        )  # fmt: skip
        if norm_grads is None:
            return grad, None, None, None, None
        queries, keys, _ = norm_grads.sum(0).split([query_heads, key_heads, key_heads])
        return grad, None, None, torch.cat([queries.sum(0), keys.sum(0)]).to(norm.dtype), None


@triton.jit
def _pair(lane, HALF: tl.constexpr, TURNED: tl.constexpr):
    """A lane's two dimensions. The first TURNED lanes have RoPE's pairs, and the others share the rest."""
    first, second = lane, lane + HALF
    if TURNED < HALF:
        first = tl.where(lane < TURNED, lane, lane + TURNED)
        second = tl.where(lane < TURNED, lane + TURNED, second)
    return first, second


@triton.jit
def _load_halves(head, one, other, inside):
    return tl.load(head + one, inside, 0.0).to(tl.float32), tl.load(head + other, inside, 0.0).to(tl.float32)


@triton.jit
def _store_halves(head, one, other, first, second, inside):
    tl.store(head + one, first.to(head.dtype.element_ty), inside)
    tl.store(head + other, second.to(head.dtype.element_ty), inside)


@triton.jit
def _load_rotation(rotations, row, lane, TURNED: tl.constexpr):
    at = rotations + row * (2 * TURNED) + lane
    return tl.load(at, lane < TURNED, 1.0), tl.load(at + TURNED, lane < TURNED, 0.0)


@triton.jit
def _apart(
    queries, row, keys_values, slot, head,
    QUERY_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    """Where each head would lie as a query, and as a key or value. ROCm cannot choose between pointers."""
    of_query = queries + (row * QUERY_HEADS + head) * (2 * HALF)
    of_key_or_value = keys_values + (slot * (2 * KEY_HEADS) + head - QUERY_HEADS) * (2 * HALF)
    return of_query, of_key_or_value


@triton.jit
def _head_mean(first, second, HALF: tl.constexpr):
    return tl.sum(first + second, 1)[:, None] / (2 * HALF)


@triton.jit
def _forward(
    qkv, rotations, norm, queries, keys_values, slots, eps,
    QUERY_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr, TURNED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_turn(EARLY)
    HEADS: tl.constexpr = QUERY_HEADS + 2 * KEY_HEADS
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    lane = tl.arange(0, HALF_BLOCK)[None, :]
    one, other = _pair(lane, HALF, TURNED)
    at, inside = (row * HEADS + head) * (2 * HALF), (head < HEADS) & (lane < HALF)

    x1, x2 = _load_halves(qkv + at, one, other, inside)
    y1, y2 = x1, x2
    if norm is not None:
        w1, w2 = _load_halves(norm + tl.where(head < QUERY_HEADS, 0, 2 * HALF), one, other, inside)
        inverse_rms = tl.rsqrt(_head_mean(x1 * x1, x2 * x2, HALF) + eps)
        y1, y2 = x1 * inverse_rms * w1, x2 * inverse_rms * w2
    cos, sin = _load_rotation(rotations, row, lane, TURNED)
    is_value = head >= QUERY_HEADS + KEY_HEADS
    z1, z2 = tl.where(is_value, x1, y1 * cos - y2 * sin), tl.where(is_value, x2, y2 * cos + y1 * sin)
    slot = row if slots is None else tl.load(slots + row)
    of_query, of_key_or_value = _apart(queries, row, keys_values, slot, head, QUERY_HEADS, KEY_HEADS, HALF)
    _store_halves(of_query, one, other, z1, z2, inside & (head < QUERY_HEADS))
    _store_halves(of_key_or_value, one, other, z1, z2, inside & (head >= QUERY_HEADS))


@triton.jit(do_not_specialize=["rows"])
def _backward(
    qkv, rotations, norm, query_grad, key_value_grad, grad, norm_grads, rows, eps,
    QUERY_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr, TURNED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = QUERY_HEADS + 2 * KEY_HEADS
    program = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    lane = tl.arange(0, HALF_BLOCK)[None, :]
    one, other = _pair(lane, HALF, TURNED)
    inside = (head < HEADS) & (lane < HALF)
    is_value = head >= QUERY_HEADS + KEY_HEADS
    dw1, dw2 = tl.zeros((HEAD_BLOCK, HALF_BLOCK), tl.float32), tl.zeros((HEAD_BLOCK, HALF_BLOCK), tl.float32)
    if norm is not None:
        w1, w2 = _load_halves(norm + tl.where(head < QUERY_HEADS, 0, 2 * HALF), one, other, inside)

    for offset in range(tl.minimum(ROWS, rows - tl.program_id(0) * ROWS)):
        row = program * ROWS + offset
        at = (row * HEADS + head) * (2 * HALF)
        of_query, of_rest = _apart(query_grad, row, key_value_grad, row, head, QUERY_HEADS, KEY_HEADS, HALF)
        dq1, dq2 = _load_halves(of_query, one, other, inside & (head < QUERY_HEADS))
        dr1, dr2 = _load_halves(of_rest, one, other, inside & (head >= QUERY_HEADS))
        dz1, dz2 = dq1 + dr1, dq2 + dr2
        cos, sin = _load_rotation(rotations, row, lane, TURNED)
        d1, d2 = dz1 * cos + dz2 * sin, dz2 * cos - dz1 * sin
        if norm is not None:
            x1, x2 = _load_halves(qkv + at, one, other, inside)
            inverse_rms = tl.rsqrt(_head_mean(x1 * x1, x2 * x2, HALF) + eps)
            unit1, unit2 = x1 * inverse_rms, x2 * inverse_rms
            dw1, dw2 = dw1 + d1 * unit1, dw2 + d2 * unit2
            d1, d2 = d1 * w1, d2 * w2
            along = _head_mean(d1 * unit1, d2 * unit2, HALF)
            d1, d2 = (d1 - unit1 * along) * inverse_rms, (d2 - unit2 * along) * inverse_rms
        d1, d2 = tl.where(is_value, dz1, d1), tl.where(is_value, dz2, d2)
        _store_halves(grad + at, one, other, d1, d2, inside)

    if norm is not None:
        _store_halves(norm_grads + (program * HEADS + head) * (2 * HALF), one, other, dw1, dw2, inside)
