"""The formats' own quantisers, in runs that bound their temporaries."""

import torch
from torch import Tensor

from milepost.kernels.formats import VALUES_AT_A_TIME, Format, PackedMatrices


def pack(kind: Format, values: Tensor, heights: tuple[int, ...]) -> PackedMatrices:
    runs = [kind.pack(values[run].contiguous(), heights) for run in _runs(values)]
    fields = runs[0] if len(runs) == 1 else [torch.cat(parts) for parts in zip(*runs, strict=True)]
    return PackedMatrices(kind, fields, heights, values.shape[2])


def unpack(matrices: PackedMatrices, dtype: torch.dtype) -> Tensor:
    kind, fields, heights, _ = matrices
    values = fields[0].new_empty(matrices.shape, dtype=dtype)
    for run in _runs(values):
        values[run] = kind.unpack([field[run] for field in fields], heights)
    return values


def direct_product(x: Tensor, matrices: PackedMatrices, counts: Tensor | None) -> None:
    """A CPU has none."""


def has_instructions(kind: Format, shape: tuple[int, int, int], device: torch.device) -> bool:
    return False


def _runs(copies: Tensor) -> list[slice]:
    count = max(1, VALUES_AT_A_TIME // (copies.shape[1] * copies.shape[2]))
    return [slice(start, start + count) for start in range(0, max(1, len(copies)), count)]
