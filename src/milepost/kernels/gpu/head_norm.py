"""The RMS norm of many short rows, such as attention's heads. A program owns a tile of whole rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_VALUES = 4096


def head_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed: Tensor = _HeadNorm.apply(x.contiguous(), weight, eps)
    return normed


def _tiling(x: Tensor) -> tuple[tuple[int], int, dict[str, int]]:
    """The grid, the rows, and the constants."""
    width = x.shape[-1]
    rows, block = x.numel() // width, triton.next_power_of_2(width)
    height = max(1, _TILE_VALUES // block)
    return (
        (triton.cdiv(rows, height),),
        rows,
        {"ROWS": height, "WIDTH": width, "BLOCK": block, "num_warps": 8},
    )


class _HeadNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        normed, (grid, rows, constants) = torch.empty_like(x), _tiling(x)
        _forward[grid](x, weight, normed, rows, eps, **constants)
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return normed

    @staticmethod
    def backward(ctx: Any, normed_grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        grad, (grid, rows, constants) = torch.empty_like(x), _tiling(x)
        weight_grads = x.new_empty(*grid, len(weight), dtype=torch.float32)
        _backward[grid](x, weight, normed_grad.contiguous(), grad, weight_grads, rows, ctx.eps, **constants)
        return grad, weight_grads.sum(0).to(weight.dtype), None


@triton.jit
def _tile(rows, ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    return row[:, None] * WIDTH + column[None, :], (row < rows)[:, None] & (column < WIDTH)[None, :], column


@triton.jit(do_not_specialize=["rows"])
def _forward(values, weight, normed, rows, eps, ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    at, inside, column = _tile(rows, ROWS, WIDTH, BLOCK)
    x = tl.load(values + at, inside, 0.0).to(tl.float32)
    w = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * w[None, :]
    tl.store(normed + at, y.to(normed.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    values, weight, normed_grad, grad, weight_grads, rows, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at, inside, column = _tile(rows, ROWS, WIDTH, BLOCK)
    x = tl.load(values + at, inside, 0.0).to(tl.float32)
    dy = tl.load(normed_grad + at, inside, 0.0).to(tl.float32)
    w = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    unit, dunit = x * inverse_rms, dy * w[None, :]
    dx = (dunit - unit * (tl.sum(dunit * unit, 1) / WIDTH)[:, None]) * inverse_rms
    tl.store(grad + at, dx.to(grad.dtype.element_ty), inside)
    tl.store(
        weight_grads + tl.program_id(0).to(tl.int64) * WIDTH + column, tl.sum(dy * unit, 0), column < WIDTH
    )
