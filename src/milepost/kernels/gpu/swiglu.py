"""The gated activation."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from milepost.kernels.gpu.launching import await_turn, early_launch

_BLOCK = 1024


def swiglu(gate_up: Tensor) -> Tensor:
    result: Tensor = _SwiGLU.apply(gate_up.contiguous())
    return result


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        rows, width = len(gate_up), gate_up.shape[1] // 2
        result = gate_up.new_empty(rows, width)
        _forward[(rows, triton.cdiv(width, _BLOCK))](
            gate_up, result, width, _BLOCK, **early_launch(gate_up.device)
        )
        return result

    @staticmethod
    def backward(ctx: Any, result_grad: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        rows, width = result_grad.shape
        grad = torch.empty_like(gate_up)
        _backward[(rows, triton.cdiv(width, _BLOCK))](gate_up, result_grad.contiguous(), grad, width, _BLOCK)
        return grad


@triton.jit
def _load_block(gate_up, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates = gate_up + row * 2 * WIDTH + column
    gate, up = tl.load(gates, column < WIDTH, 0.0), tl.load(gates + WIDTH, column < WIDTH, 0.0)
    return row, column, gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _forward(gate_up, result, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    await_turn(EARLY)
    row, column, gate, up = _load_block(gate_up, WIDTH, BLOCK)
    y = gate * tl.sigmoid(gate) * up
    tl.store(result + row * WIDTH + column, y.to(result.dtype.element_ty), column < WIDTH)


@triton.jit
def _backward(gate_up, result_grad, grad, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, column, gate, up = _load_block(gate_up, WIDTH, BLOCK)
    dy = tl.load(result_grad + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    dgate, dup = dy * up * sigmoid * (1 + gate * (1 - sigmoid)), dy * gate * sigmoid
    gates = grad + row * 2 * WIDTH + column
    tl.store(gates, dgate.to(grad.dtype.element_ty), column < WIDTH)
    tl.store(gates + WIDTH, dup.to(grad.dtype.element_ty), column < WIDTH)
