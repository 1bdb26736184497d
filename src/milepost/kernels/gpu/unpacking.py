"""Any format's codes to their values, into memory or on their way into an ordinary product.

Codes are read as integers, so no instruction for a low precision is needed.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from milepost.accelerators import gpu_of
from milepost.kernels.elements import E4M3
from milepost.kernels.formats import FP8, Format, Int4, Nvfp4, PackedMatrices
from milepost.kernels.gpu import grouped, product
from milepost.kernels.gpu.launching import await_turn, early_launch
from milepost.kernels.gpu.tiling import Tile, locate, tiling
from milepost.kernels.plain.quantised import pack
from milepost.kernels.products import agreeing_tiles

TILES = (Tile(64, 64, 128, 4, 3), Tile(64, 32, 256, 4, 3))
_MOST_ROWS = 128
"""For each copy. With more, unpacking once is quicker than in every tile."""
_UNPACKED_ROWS, _UNPACKED_COLUMNS = 16, 256


def unpack(matrices: PackedMatrices, dtype: torch.dtype) -> Tensor:
    copies, rows, columns = matrices.shape
    values = matrices.fields[0].new_empty(matrices.shape, dtype=dtype)
    grid = (triton.cdiv(copies * rows, _UNPACKED_ROWS) * triton.cdiv(columns, _UNPACKED_COLUMNS),)
    _unpack[grid](
        values, copies * rows, **_arguments(matrices), ROWS=_UNPACKED_ROWS, DEPTH=_UNPACKED_COLUMNS,
        **early_launch(values.device),
    )  # fmt: skip
    return values


def tile_for(x: Tensor, matrices: PackedMatrices, counts: Tensor | None) -> Tile | None:
    """One that gives the bits of the ordinary product, if there are few enough rows for it to pay."""
    copies, outputs, inputs = matrices.shape
    if len(x) > _MOST_ROWS * copies or (counts is None and copies > 1):
        return None
    tiles = _usable_tiles(matrices.format, (outputs, inputs), counts is not None, x.dtype, x.device)
    fills = (tile for tile in tiles if 2 * tile.needed_for(len(x), outputs) > gpu_of(x.device).processors)
    return next(fills, tiles[-1] if tiles else None)


def multiply(tile: Tile, x: Tensor, matrices: PackedMatrices, counts: Tensor | None = None) -> Tensor:
    grid, columns, arguments = tiling(tile, len(x), matrices.shape, counts)
    result = x.new_empty(len(x), columns)
    _multiply[grid](x.contiguous(), result, **_arguments(matrices), **arguments, **early_launch(x.device))
    return result


@functools.cache
def _usable_tiles(
    kind: Format, shape: tuple[int, int], is_grouped: bool, dtype: torch.dtype, device: torch.device
) -> list[Tile]:
    def multiply_copies(tile: Tile | None, row: Tensor, weight: Tensor) -> Tensor:
        # The probe's terms must still cancel, and quantising leaves signs alike.
        matrices, x = pack(kind, weight.sign()[None], shape[:1]), row.repeat(TILES[0].rows, 1)
        counts = torch.tensor([len(x)]).to(device) if is_grouped else None
        if tile:
            return multiply(tile, x, matrices, counts)
        values = unpack(matrices, dtype)
        return product.product(x, values[0]) if counts is None else grouped.grouped_product(x, values, counts)

    fitting = [tile.within(gpu_of(device).shared_memory_bytes, dtype) for tile in TILES]
    agreeing = agreeing_tiles([None, *fitting], multiply_copies, shape, dtype, device)
    return [tile for tile in agreeing if tile] if None in agreeing else []


def _arguments(matrices: PackedMatrices) -> dict[str, Any]:
    kind, (codes, scales, *rest), heights, columns = matrices
    if kind is FP8:
        scales = FP8.by_row(scales, heights)
    gains = rest[0] if isinstance(kind, Nvfp4) else None
    as_bytes = codes.view(torch.uint8).flatten(0, 1)
    return {
        "codes": as_bytes,
        "scales": (scales.view(torch.uint8) if scales.dtype == E4M3 else scales).contiguous(),
        "gains": None if gains is None else gains[:, :1].expand(-1, sum(heights)).contiguous(),
        "code_stride": as_bytes.stride(0),
        "depth": columns,
        "ELEMENT": "e4m3" if codes.dtype == E4M3 else "int4" if isinstance(kind, Int4) else "e2m1",
        "RUN": FP8.BLOCK if kind is FP8 else kind.columns_multiple,
    }


@triton.jit
def _small_float(bits, WIDTH: tl.constexpr, EXPONENT: tl.constexpr):
    """In the right places, its bits are an fp32 number that is too small by a power of two."""
    sign, size = (bits >> (WIDTH - 1)) << 31, (bits & (2 ** (WIDTH - 1) - 1)) << (24 + EXPONENT - WIDTH)
    return (sign | size).to(tl.float32, bitcast=True) * 2.0 ** (128 - 2 ** (EXPONENT - 1))


@triton.jit
def _scales(scales, depth, row, start, DEPTH: tl.constexpr, RUN: tl.constexpr):
    """Of `[rows, 1]` rows, as they are stored. Past the last run, they are zeros."""
    runs, run = tl.cdiv(depth, RUN), start // RUN + tl.arange(0, DEPTH // RUN)[None, :]
    return tl.load(scales + row * runs + run, run < runs, 0)


@triton.jit
def _values(
    codes, scale, gains, code_stride, depth, row, start,
    DEPTH: tl.constexpr, ELEMENT: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """In fp32, as `Format.unpack` has them."""
    if ELEMENT == "e4m3":
        at = start + tl.arange(0, DEPTH)[None, :]
        values = _small_float(tl.load(codes + row * code_stride + at, at < depth, 0).to(tl.int32), 8, 4)
    else:
        at = tl.multiple_of(start // 2, DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
        pairs = tl.load(codes + row * code_stride + at, at < code_stride, 0).to(tl.int32)
        nibbles = tl.interleave(pairs & 15, pairs >> 4)
        if ELEMENT == "int4":  # As the mantissa of 2**23, which is quicker than a conversion.
            values = (nibbles | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)
        else:
            values = _small_float(nibbles, 4, 2)

    if gains is not None:
        scale = tl.div_rn(_small_float(scale.to(tl.int32), 8, 4), tl.load(gains + row))
    elif scale.dtype == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    by_run = values.reshape(row.shape[0], DEPTH // RUN, RUN) * scale.to(tl.float32)[:, :, None]
    return by_run.reshape(row.shape[0], DEPTH)


@triton.jit(do_not_specialize=["rows"])
def _unpack(
    result, rows, codes, scales, gains, code_stride, depth,
    ELEMENT: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_turn(EARLY)
    across = tl.cdiv(depth, DEPTH)
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    start, live_row = tl.program_id(0) % across * DEPTH, tl.minimum(row, rows - 1)
    scale = _scales(scales, depth, live_row, start, DEPTH, RUN)
    values = _values(codes, scale, gains, code_stride, depth, live_row, start, DEPTH, ELEMENT, RUN)
    column = start + tl.arange(0, DEPTH)[None, :]
    at = result + row * depth + column
    tl.store(at, values.to(result.dtype.element_ty), (row < rows) & (column < depth))


@triton.jit(do_not_specialize=["experts", "rows"])
def _multiply(
    x, result, codes, scales, gains, code_stride, depth, counts, experts, rows, columns,
    ELEMENT: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    EXPERTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_turn(EARLY)
    expert, first_row, end_row, first_column = locate(counts, experts, rows, columns, ROWS, COLUMNS, EXPERTS)
    if first_row < end_row:
        row = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        column = first_column + tl.arange(0, COLUMNS)
        weight_row = (expert * columns + tl.minimum(column, columns - 1)).to(tl.int64)[:, None]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        ahead = _scales(scales, depth, weight_row, 0, DEPTH, RUN)  # Triton would wait for these each time.
        for start in range(0, depth, DEPTH):
            scale, ahead = ahead, _scales(scales, depth, weight_row, start + DEPTH, DEPTH, RUN)
            inner = start + tl.arange(0, DEPTH)[None, :]
            a = tl.load(x + row * depth + inner, (row < end_row) & (inner < depth), 0.0)
            b = _values(codes, scale, gains, code_stride, depth, weight_row, start, DEPTH, ELEMENT, RUN)
            total = tl.dot(a, b.to(a.dtype).T, total, input_precision="ieee")
        at = result + row * columns + column[None, :]
        tl.store(at, total.to(result.dtype.element_ty), (row < end_row) & (column < columns)[None, :])
