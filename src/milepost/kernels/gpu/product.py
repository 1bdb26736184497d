"""A matrix product with one fp32 accumulator per output, running along the inner dimension.

cuBLAS splits that dimension when there are few rows, which changes their bits. Here the tile varies with
the batch but the order of summation does not, and each tile is checked for that before its first use.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from milepost.accelerators import gpu_of
from milepost.errors import RunError
from milepost.kernels.gpu.launching import await_turn, early_launch
from milepost.kernels.gpu.tiling import Tile, corner
from milepost.kernels.products import agreeing_tiles

TILES = {
    torch.bfloat16: (
        Tile(128, 128, 64, 8, 3),
        Tile(64, 128, 64, 4, 4),
        Tile(64, 64, 128, 4, 4),
        Tile(64, 32, 128, 4, 4),
    ),
    torch.float32: (Tile(64, 64, 32, 4, 2),),
}
"""Largest first."""
BULK_TILES = (
    Tile(128, 256, 64, 8, 3, True),
    Tile(128, 128, 64, 4, 5, True),
    Tile(64, 128, 128, 4, 4, True),
    Tile(64, 64, 128, 4, 6, True),
    Tile(64, 32, 256, 4, 4, True),
)
BULK_ALIGNMENT = 16
_LEAST_BULK_ROWS = 64
_LEAST_BULK_SIDE = 256
"""The copy engine is slow to fill what a tile has beyond its tensor."""


def product(x: Tensor, weight: Tensor, result_dtype: torch.dtype | None = None) -> Tensor:
    x, rows, columns = x.contiguous(), len(x), len(weight)
    tiles = _usable_tiles((columns, x.shape[1]), x.dtype, result_dtype, x.device)
    if rows < _LEAST_BULK_ROWS or (x.data_ptr() | weight.data_ptr()) % BULK_ALIGNMENT:
        tiles = tuple(tile for tile in tiles if not tile.in_bulk)
    return multiply(fastest(tiles, rows, columns, gpu_of(x.device).processors), x, weight, result_dtype)


def fp32_product(x: Tensor, weight: Tensor) -> Tensor:
    return product(x, weight, torch.float32)


@functools.lru_cache(maxsize=4096)
def fastest(tiles: tuple[Tile, ...], rows: int, columns: int, at_once: int) -> Tile:
    def cost(tile: Tile) -> int:
        """A wave of programs takes as long as one's loads and arithmetic, as fitted on an H100."""
        waves = -(-tile.needed_for(rows, columns) // at_once)
        return waves * (tile.rows + tile.columns + tile.rows * tile.columns // 256)

    return min([tile for tile in tiles if tile.in_bulk] or tiles, key=cost)


@functools.cache
def _usable_tiles(
    shape: tuple[int, int], dtype: torch.dtype, result_dtype: torch.dtype | None, device: torch.device
) -> tuple[Tile, ...]:
    def multiply_copies(tile: Tile, row: Tensor, weight: Tensor) -> Tensor:
        return multiply(tile, row.repeat(tile.rows, 1), weight, result_dtype)

    tiles = exact_tiles(TILES[dtype], multiply_copies, shape, dtype, device)
    suits_bulk = all(
        side >= _LEAST_BULK_SIDE and side * dtype.itemsize % BULK_ALIGNMENT == 0 for side in shape
    )
    gpu = gpu_of(device)
    if suits_bulk and dtype == torch.bfloat16 and not result_dtype and gpu.has_hopper_instructions:
        fitting = [tile for tile in BULK_TILES if tile.shared_bytes(dtype) <= gpu.shared_memory_bytes]
        agreeing = agreeing_tiles([tiles[0], *fitting], multiply_copies, shape, dtype, device)
        tiles += agreeing[1:] if tiles[0] in agreeing else []
    return tuple(tiles)


def exact_tiles(
    tiles: Sequence[Tile],
    multiply_copies: Callable[[Tile, Tensor, Tensor], Tensor],
    shape: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
    held_as: torch.dtype | None = None,
) -> list[Tile]:
    """Those that agree with each other, made to fit this GPU."""
    gpu = gpu_of(device)
    fitting = [tile.within(gpu.shared_memory_bytes, held_as or dtype) for tile in tiles]
    if agreeing := agreeing_tiles(fitting, multiply_copies, shape, dtype, device):
        return agreeing
    raise RunError(f"No product is exact on {gpu.name}. Set model.exact_logprobs = false to go without.")


def multiply(tile: Tile, x: Tensor, weight: Tensor, result_dtype: torch.dtype | None = None) -> Tensor:
    (rows, depth), columns = x.shape, len(weight)
    result = x.new_empty(rows, columns, dtype=result_dtype)
    programs, options = tile.needed_for(rows, columns), {"num_warps": tile.warps, "num_stages": tile.stages}
    options |= early_launch(x.device)
    if tile.in_bulk:
        _multiply_in_bulk[(min(programs, gpu_of(x.device).processors),)](
            TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
            TensorDescriptor.from_tensor(weight, [tile.columns, tile.depth]),
            TensorDescriptor.from_tensor(result, [tile.rows, tile.columns]),
            rows, columns, depth, *tile[:3], **options,
        )  # fmt: skip
    else:
        _multiply[(programs,)](
            x, weight, result, rows, columns, depth, *tile[:3], depth % tile.depth == 0, **options
        )
    return result


@triton.jit(do_not_specialize=["rows"])
def _multiply_in_bulk(
    x, weight, result, rows, columns, depth,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program stays for many tiles. The large ones load the next tile while they store the last."""
    await_turn(EARLY)
    tiles = tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS)
    for number in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=ROWS > 64):
        row, column = corner(number, rows, columns, ROWS, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, depth, DEPTH):
            total = tl.dot(
                x.load([row, start]), weight.load([column, start]).T, total, input_precision="ieee"
            )
        result.store([row, column], total.to(result.dtype))


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, weight, result, rows, columns, depth,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, WHOLE_DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    await_turn(EARLY)
    first_row, first_column = corner(tl.program_id(0), rows, columns, ROWS, COLUMNS)
    row = (first_row + tl.arange(0, ROWS)).to(tl.int64)
    column = (first_column + tl.arange(0, COLUMNS)).to(tl.int64)
    inner = tl.arange(0, DEPTH)

    left, live_rows = x + row[:, None] * depth + inner[None, :], (row < rows)[:, None]
    right, live_columns = weight + column[None, :] * depth + inner[:, None], (column < columns)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        inside = inner < DEPTH if WHOLE_DEPTH else start + inner < depth
        a = tl.load(left, live_rows & inside[None, :], 0.0)
        b = tl.load(right, live_columns & inside[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        left += DEPTH
        right += DEPTH
    at = result + row[:, None] * columns + column[None, :]
    tl.store(at, total.to(result.dtype.element_ty), live_rows & live_columns)
