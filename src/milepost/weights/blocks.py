"""A tensor's raw bytes, in pieces small enough to copy."""

from collections.abc import Iterator

import torch
from torch import Tensor

BLOCK_BYTES = 4 * 2**20
"""Checksums depend on it, and checkpoints store those."""


def byte_blocks(tensor: Tensor) -> Iterator[Tensor]:
    """In row-major order. They are views if the tensor is contiguous, and otherwise copies of a few rows."""
    rows = torch.atleast_1d(tensor.detach())
    row_size, block_size = rows.shape[1:].numel(), BLOCK_BYTES // rows.itemsize
    for start in range(0, rows.numel(), block_size):
        first, skipped = divmod(start, row_size)
        last = (start + block_size - 1) // row_size
        block = rows[first : last + 1].flatten()[skipped : skipped + block_size].contiguous()
        # A lone element counts as contiguous with any stride, but `view` needs a stride of 1.
        yield block.as_strided(block.shape, (1,)).view(torch.uint8)
