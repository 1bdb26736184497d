"""Products of FP8 codes, on Hopper's instructions.

The tensor cores keep only about 14 bits of an FP8 sum. So, as in DeepSeek-V3, they sum one block of 128,
which is scaled and added to an fp32 total. Every tile takes the blocks in order. So does cuBLAS, which is
quicker for many rows, and is used for the shapes on which it is seen to agree.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from milepost.accelerators import gpu_of
from milepost.kernels.elements import E4M3
from milepost.kernels.formats import FP8, PackedMatrices
from milepost.kernels.gpu.launching import await_turn, early_launch, prefetch
from milepost.kernels.gpu.product import exact_tiles, fastest
from milepost.kernels.gpu.quantisers import BLOCK, pack_fp8, pack_fp8_rows
from milepost.kernels.gpu.tiling import Tile, locate, tiling

TILES = (
    Tile(128, 128, 2 * BLOCK, 8, 3),
    Tile(64, 128, 2 * BLOCK, 4, 4),
    Tile(64, 64, 2 * BLOCK, 4, 6),
    Tile(64, 32, 2 * BLOCK, 4, 7),
)
_LIBRARY_TRIAL_ROWS = (2 * BLOCK, 16 * BLOCK)
_LIBRARY_DEPTH_MULTIPLE = 4 * BLOCK
"""It wants each row of scales aligned to 16 bytes."""
_GRADIENT_TRIAL_SHAPE, _GRADIENT_TOLERANCE = (2 * BLOCK, 1, 3 * BLOCK + 1), 0.01
"""Only a weight's gradient has matrices of one row. It need not be exact, and its depth is always new."""


def product(x: Tensor, matrices: PackedMatrices, counts: Tensor | None) -> Tensor:
    copies, outputs, _ = matrices.shape
    tiles = _usable_tiles(counts is not None, _band(matrices), x.dtype, x.device)
    if counts is not None:
        tile = next((tile for tile in tiles if tile.rows <= max(64, len(x) // copies)), tiles[-1])
        return multiply(tile, x, matrices, counts)
    if len(x) > BLOCK and _suits_library(matrices, x.dtype):
        return _multiply_in_library(x, matrices)
    return multiply(fastest(tiles, len(x), copies * outputs, gpu_of(x.device).processors), x, matrices)


def multiply(tile: Tile, x: Tensor, matrices: PackedMatrices, counts: Tensor | None = None) -> Tensor:
    (codes, scales), band = matrices.fields, _band(matrices)
    scales = (scales if band == BLOCK else FP8.by_row(scales, matrices.heights)).flatten(0, 1)
    grid, columns, arguments = tiling(tile, len(x), matrices.shape, counts)
    result, codes = x.new_empty(len(x), columns), codes.flatten(0, 1)
    if len(x):
        tokens, token_scales = pack_fp8_rows(x)  # The copy engine would be slow beyond their last row.
        _multiply[grid](
            TensorDescriptor.from_tensor(tokens, [tile.rows, BLOCK]), token_scales,
            TensorDescriptor.from_tensor(codes, [tile.columns, BLOCK]), scales,
            codes, codes.stride(0), result, scales.shape[1], BAND=band, **arguments, **early_launch(x.device),
        )  # fmt: skip
    return result


def _band(matrices: PackedMatrices) -> int:
    """The rows that are known to share their scales, wherever a tile starts."""
    return 1 if any(rows % BLOCK for rows in matrices.heights) else BLOCK


@functools.cache
def _usable_tiles(is_grouped: bool, band: int, dtype: torch.dtype, device: torch.device) -> tuple[Tile, ...]:
    def multiply_copies(tile: Tile, row: Tensor, weight: Tensor) -> Tensor:
        # The probe's terms must still cancel, and quantising leaves signs and powers of two as they are.
        matrices = pack_fp8(weight.sign()[None], (len(weight),))
        counts = torch.tensor([tile.rows]).to(device) if is_grouped else None
        return multiply(tile, row.log2().round().exp2().repeat(tile.rows, 1), matrices, counts)

    tiles = TILES[2:] if band == 1 else TILES  # A scale for each column takes a wide tile's registers.
    tiles = tiles[:2] if is_grouped else tiles
    return tuple(exact_tiles(tiles, multiply_copies, (3 * BLOCK + band, 16 * BLOCK), dtype, device, E4M3))


def _suits_library(matrices: PackedMatrices, dtype: torch.dtype) -> bool:
    (copies, rows, columns), device = matrices.shape, matrices.fields[0].device
    if rows == 1:
        return copies % BLOCK == 0 and _library_agrees(_GRADIENT_TRIAL_SHAPE, dtype, device)
    is_whole = _band(matrices) == BLOCK and columns % _LIBRARY_DEPTH_MULTIPLE == 0
    return is_whole and _library_agrees(matrices.shape, dtype, device)


def _multiply_in_library(x: Tensor, matrices: PackedMatrices) -> Tensor:
    tokens, token_scales = pack_fp8_rows(x, scales_by_block=True)
    codes, scales = (field.flatten(0, 1) for field in matrices.fields)
    padded = codes.as_strided((len(codes), codes.stride(0)), codes.stride())
    scales = scales.T if _band(matrices) == BLOCK else scales.T.contiguous()
    return torch._scaled_mm(tokens, padded.T, token_scales, scales, out_dtype=x.dtype)[: len(x)]


@functools.cache
def _library_agrees(shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> bool:
    generator = torch.Generator(device).manual_seed(0)
    x, weights = (
        torch.randn(size, dtype=dtype, device=device, generator=generator)
        for size in ((max(_LIBRARY_TRIAL_ROWS), shape[2]), shape)
    )
    matrices = pack_fp8(weights, shape[1:2])
    ours = multiply(_usable_tiles(False, _band(matrices), dtype, device)[0], x, matrices)
    try:
        pairs = [(_multiply_in_library(x[:rows], matrices), ours[:rows]) for rows in _LIBRARY_TRIAL_ROWS]
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):  # Before CUDA 12.9, and on Blackwell, it has no such product.
        return False
    tolerance = _GRADIENT_TOLERANCE if shape == _GRADIENT_TRIAL_SHAPE else 0
    return all((theirs - own).float().norm() <= tolerance * own.float().norm() for theirs, own in pairs)


@triton.jit(do_not_specialize=["blocks", "experts", "rows"])
def _multiply(
    tokens, token_scales, weights, weight_scales, codes, code_stride, result, blocks,
    counts, experts, rows, columns,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EXPERTS: tl.constexpr,
    BAND: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Few rows are bound by latency, so it takes two blocks at a time, and loads their scales ahead."""
    BLOCK: tl.constexpr = DEPTH // 2
    await_turn(EARLY and EXPERTS > 0)  # Their counts are the result of earlier kernels.
    expert, first_row, end_row, first_column = locate(counts, experts, rows, columns, ROWS, COLUMNS, EXPERTS)
    row, column = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    first_weight, weight = expert * columns + first_column, expert * columns + tl.minimum(column, columns - 1)
    if EARLY and EXPERTS == 0:
        starts = tl.minimum(tl.arange(0, 16), blocks - 1) * BLOCK
        prefetch(codes + weight[:, None].to(tl.int64) * code_stride + starts[None, :])
        await_turn(EARLY)
    if first_row < end_row:
        of_rows = token_scales + tl.minimum(row, end_row - 1)[:, None] * blocks
        of_columns = weight_scales + (weight[None, :] if BAND == 1 else first_weight // BAND) * blocks
        ahead = _scales(of_rows, of_columns, 0, blocks)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for block in range(0, blocks, 2):
            by_row, by_column, next_by_row, next_by_column = ahead
            scale, next_scale = by_row * by_column, next_by_row * next_by_column
            ahead = _scales(of_rows, of_columns, block + 2, blocks)
            first, second = block * BLOCK, (block + 1) * BLOCK  # Beyond the last, the codes are zeros.
            a, b = tokens.load([first_row, first]), weights.load([first_weight, first])
            next_a, next_b = tokens.load([first_row, second]), weights.load([first_weight, second])
            sums, next_sums = tl.dot(a, b.T), tl.dot(next_a, next_b.T)
            total = tl.fma(next_sums, next_scale, tl.fma(sums, scale, total))
        inside = (row < end_row)[:, None] & (column < columns)[None, :]
        at = result + row[:, None].to(tl.int64) * columns + column[None, :]
        tl.store(at, total.to(result.dtype.element_ty), inside)


@triton.jit
def _scales(of_rows, of_columns, block, blocks):
    one, other = tl.minimum(block, blocks - 1), tl.minimum(block + 1, blocks - 1)
    return (
        tl.load(of_rows + one),
        tl.load(of_columns + one),
        tl.load(of_rows + other),
        tl.load(of_columns + other),
    )
