"""Products of runs of rows with their own experts, summed as `product` sums."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from milepost.kernels.gpu.launching import await_turn, early_launch
from milepost.kernels.gpu.product import TILES, exact_tiles
from milepost.kernels.gpu.tiling import Tile, locate, tiling

_GRADIENT_TILES = {torch.bfloat16: Tile(128, 128, 32, 8, 3), torch.float32: Tile(64, 64, 32, 4, 2)}
"""Small enough for the shared memory of any Ampere GPU."""


def grouped_product(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    tiles = _usable_tiles((weights.shape[1], weights.shape[2]), x.dtype, x.device)
    # Each run ends in a partly empty tile, so tall ones pay only where runs are long.
    tile = next((tile for tile in tiles if tile.rows <= max(64, len(x) // len(weights))), tiles[-1])
    return multiply(tile, x.contiguous(), weights, counts)


def grouped_input_gradient(grad: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    return multiply(_GRADIENT_TILES[grad.dtype], grad.contiguous(), weights.mT, counts)


def grouped_weight_gradients(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    tile, grad = _GRADIENT_TILES[grad.dtype], grad.contiguous()
    experts, outputs, inputs = len(counts), grad.shape[1], x.shape[1]
    weight_grads = grad.new_empty(experts, outputs, inputs)
    _sum_outer_products[(triton.cdiv(inputs, tile.columns), triton.cdiv(outputs, tile.rows), experts)](
        grad, x.contiguous(), counts, counts.cumsum(0), weight_grads, outputs, inputs,
        tile.rows, tile.columns, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return weight_grads


@functools.cache
def _usable_tiles(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> list[Tile]:
    def multiply_copies(tile: Tile, row: Tensor, weight: Tensor) -> Tensor:
        return multiply(tile, row.repeat(tile.rows, 1), weight[None], torch.tensor([tile.rows]).to(device))

    # An adapter's few columns make few programs, whose time is that of their steps along the depth.
    tiles = TILES[dtype][:2] if shape[0] >= TILES[dtype][0].columns else TILES[dtype][-1:]
    return exact_tiles(tiles, multiply_copies, shape, dtype, device)


def multiply(tile: Tile, x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    grid, columns, arguments = tiling(tile, len(x), weights.shape, counts)
    result, depth = x.new_empty(len(x), columns), weights.shape[2]
    _multiply[grid](
        x, weights, result, depth, *weights.stride(), WHOLE_DEPTH=depth % tile.depth == 0, **arguments,
        **early_launch(x.device),
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["experts", "rows"])
def _multiply(
    x, weights, result, depth, expert_stride, column_stride, depth_stride, counts, experts, rows, columns,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, WHOLE_DEPTH: tl.constexpr,
    EXPERTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_turn(EARLY)
    expert, first_row, end_row, first_column = locate(counts, experts, rows, columns, ROWS, COLUMNS, EXPERTS)
    if first_row < end_row:
        row = (first_row + tl.arange(0, ROWS)).to(tl.int64)
        column = (first_column + tl.arange(0, COLUMNS)).to(tl.int64)
        inner = tl.arange(0, DEPTH)

        live_rows, live_columns = (row < end_row)[:, None], (column < columns)[None, :]
        left = x + row[:, None] * depth + inner[None, :]
        right = weights + expert.to(tl.int64) * expert_stride
        right += column[None, :] * column_stride + inner[:, None] * depth_stride
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, depth, DEPTH):
            inside = inner < DEPTH if WHOLE_DEPTH else start + inner < depth
            a = tl.load(left, live_rows & inside[None, :], 0.0)
            b = tl.load(right, live_columns & inside[:, None], 0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
            left += DEPTH
            right += DEPTH * depth_stride
        at = result + row[:, None] * columns + column[None, :]
        tl.store(at, total.to(result.dtype.element_ty), live_rows & live_columns)


@triton.jit
def _sum_outer_products(
    grad, x, counts, ends, result, outputs, inputs,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(2).to(tl.int64)
    output = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    column = (tl.program_id(0) * INPUTS + tl.arange(0, INPUTS))[None, :]
    count, end = tl.load(counts + expert).to(tl.int32), tl.load(ends + expert)
    total = tl.zeros((OUTPUTS, INPUTS), tl.float32)
    for start in range(0, count, ROWS):
        row = end - count + start + tl.arange(0, ROWS)
        a = tl.load(grad + row[None, :] * outputs + output, (row < end)[None, :] & (output < outputs), 0.0)
        b = tl.load(x + row[:, None] * inputs + column, (row < end)[:, None] & (column < inputs), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    at = result + (expert * outputs + output) * inputs + column
    tl.store(at, total.to(result.dtype.element_ty), (output < outputs) & (column < inputs))
