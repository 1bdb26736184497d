"""Which tile of a product a program computes.

Among experts, the grid has room for any division of the rows, and each program finds its own run. The host
never learns the counts, so a CUDA graph can hold the launch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    in_bulk: bool = False
    """Hopper's copy engine moves its operands and its result."""

    def shared_bytes(self, dtype: torch.dtype) -> int:
        return (self.rows + self.columns) * self.depth * self.stages * dtype.itemsize

    def within(self, shared_bytes: int, dtype: torch.dtype) -> "Tile":
        """With no more stages than fit. Their number changes no bits."""
        most = shared_bytes // self._replace(stages=1).shared_bytes(dtype)
        return self._replace(stages=max(1, min(self.stages, most)))

    def needed_for(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)


def tiling(
    tile: Tile, rows: int, weights: Sequence[int], counts: Tensor | None
) -> tuple[tuple[int], int, dict[str, Any]]:
    """For `[copies, outputs, inputs]` weights: the grid, the result's columns, and `locate`'s arguments."""
    copies, columns, _ = weights
    if counts is None:
        programs, room = tile.needed_for(rows, columns := copies * columns), 0
    else:
        programs = min(rows, rows // tile.rows + copies) * triton.cdiv(columns, tile.columns)
        room = max(16, triton.next_power_of_2(copies))
    sizes = {"counts": counts, "experts": copies, "rows": rows, "columns": columns, "EXPERTS": room}
    shape = {"ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth}
    return (programs,), columns, sizes | shape | {"num_warps": tile.warps, "num_stages": tile.stages}


@triton.jit
def corner(number, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Neighbouring tiles cover a band of rows, so that they find each other's operands in L2."""
    BAND: tl.constexpr = 8
    band_tiles = BAND * tl.cdiv(columns, COLUMNS)
    band_start, place = number // band_tiles * BAND, number % band_tiles
    band_height = tl.minimum(tl.cdiv(rows, ROWS) - band_start, BAND)
    return (band_start + place % band_height) * ROWS, place // band_height * COLUMNS


@triton.jit
def locate(counts, experts, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EXPERTS: tl.constexpr):
    """This program's expert, first row, that expert's end, and first column. A spare one is past the end."""
    if EXPERTS == 0:
        expert, end_row = 0, rows
        first_row, first_column = corner(tl.program_id(0), rows, columns, ROWS, COLUMNS)
    else:
        column_tiles, each = tl.cdiv(columns, COLUMNS), tl.arange(0, EXPERTS)
        row_tile, first_column = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles * COLUMNS
        lengths = tl.load(counts + each, each < experts, 0).to(tl.int32)
        tiles = tl.cdiv(lengths, ROWS)
        is_earlier = tl.cumsum(tiles, 0) <= row_tile
        expert = tl.sum(is_earlier.to(tl.int32))
        first_row = row_tile * ROWS + tl.sum(tl.where(is_earlier, lengths - tiles * ROWS, 0))
        end_row = tl.sum(tl.where(each <= expert, lengths, 0))
    return expert, first_row, end_row, first_column
