"""The residual sum and its RMS norm. A program owns whole rows, so the batch cannot change a sum's order."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from milepost.kernels.gpu.launching import await_turn, early_launch

_BACKWARD_ROWS = 16


def add_norm(update: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    results: tuple[Tensor, Tensor] = _AddNorm.apply(update.contiguous(), residual.contiguous(), weight, eps)
    return results


def _launch_options(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, update: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        normed, total = torch.empty_like(update), torch.empty_like(update)
        options = _launch_options(len(weight)) | early_launch(update.device)
        _forward[(len(update),)](update, residual, weight, normed, total, eps, **options)
        ctx.save_for_backward(total, weight)
        ctx.eps = eps
        return normed, total

    @staticmethod
    def backward(ctx: Any, normed_grad: Tensor, total_grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        total, weight = ctx.saved_tensors
        rows, width = total.shape
        grad = torch.empty_like(total)
        weight_grads = total.new_empty(triton.cdiv(rows, _BACKWARD_ROWS), width, dtype=torch.float32)
        _backward[(len(weight_grads),)](
            total, weight, normed_grad.contiguous(), total_grad.contiguous(), grad, weight_grads,
            rows, ctx.eps, _BACKWARD_ROWS, **_launch_options(width),
        )  # fmt: skip
        return grad, grad, weight_grads.sum(0).to(weight.dtype), None


@triton.jit
def _forward(
    update, residual, weight, normed, total, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_turn(EARLY)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(update + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
    x = x.to(total.dtype.element_ty)
    tl.store(total + at, x, inside)
    x = x.to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(weight + column, inside, 0.0).to(tl.float32)
    tl.store(normed + at, y.to(normed.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    total, weight, normed_grad, total_grad, grad, weight_grads, rows, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    w = tl.load(weight + column, inside, 0.0).to(tl.float32)
    dw = tl.zeros((BLOCK,), tl.float32)
    for offset in range(tl.minimum(ROWS, rows - tl.program_id(0) * ROWS)):
        at = (program * ROWS + offset) * WIDTH + column
        x = tl.load(total + at, inside, 0.0).to(tl.float32)
        dy = tl.load(normed_grad + at, inside, 0.0).to(tl.float32)
        skipped = tl.load(total_grad + at, inside, 0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        unit, dunit = x * inverse_rms, dy * w
        dx = (dunit - unit * (tl.sum(dunit * unit) / WIDTH)) * inverse_rms
        tl.store(grad + at, (dx + skipped).to(grad.dtype.element_ty), inside)
        dw += dy * unit
    tl.store(weight_grads + program * WIDTH + column, dw, inside)
