"""The one quantiser of each format. Its tensors have the names and layouts of published checkpoints.

Each takes `[copies, rows, columns]` values, and no scale reaches from one copy to another. An expert is a
copy, and so is a token, whose result thereby does not depend on its batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from milepost.kernels.elements import (
    E2M1_MAX,
    E4M3,
    E4M3_MAX,
    from_e2m1,
    from_e8m0,
    from_nibbles,
    to_e2m1,
    to_e4m3,
    to_e8m0,
    to_nibbles,
)

VALUES_AT_A_TIME = 2**24
"""Experts and tokens are quantised in runs of about so many, which bounds the temporaries."""


class Field(NamedTuple):
    """One of the tensors that stand for a matrix."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Format(ABC):
    name: str
    columns_multiple: int
    rounds_tokens: bool
    """Whether a product's input is quantised too."""

    @abstractmethod
    def fields(self, rows: int, columns: int) -> list[Field]:
        """The first holds the codes, with a row for each of the matrix's."""

    @abstractmethod
    def pack(self, values: Tensor, heights: Sequence[int]) -> list[Tensor]:
        """Each copy is matrices of these heights, one under another. Their fields are stacked likewise."""

    @abstractmethod
    def unpack(self, fields: Sequence[Tensor], heights: Sequence[int]) -> Tensor:
        """In fp32."""


class PackedMatrices(NamedTuple):
    format: Format
    fields: Sequence[Tensor]
    heights: tuple[int, ...]
    columns: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.fields[0]), sum(self.heights), self.columns


class Fp8(Format):
    """E4M3, with an fp32 scale for each block of 128 x 128, as in DeepSeek-V3. Edges have smaller blocks."""

    name, columns_multiple, rounds_tokens = "fp8", 1, True
    BLOCK = 128

    def fields(self, rows: int, columns: int) -> list[Field]:
        blocks = (-(-rows // self.BLOCK), -(-columns // self.BLOCK))
        return [Field("weight", (rows, columns), E4M3), Field("weight_scale_inv", blocks, torch.float32)]

    def pack(self, values: Tensor, heights: Sequence[int]) -> list[Tensor]:
        blocks = _blocks(values.float(), self.BLOCK)
        peaks = [
            _blocks(matrix.mT, min(matrix.shape[1], self.BLOCK)).amax(-1).mT
            for matrix in _peaks(blocks).split(list(heights), 1)
        ]
        scales = _over(torch.cat(peaks, 1), E4M3_MAX)
        codes = to_e4m3(_scaled_down(blocks, self.by_row(scales, heights)))
        return [codes.flatten(2)[..., : values.shape[2]].contiguous(), scales]

    def unpack(self, fields: Sequence[Tensor], heights: Sequence[int]) -> Tensor:
        codes, scales = fields
        return _scaled_up(codes.float(), self.by_row(scales, heights), self.BLOCK)

    def by_row(self, scales: Tensor, heights: Sequence[int]) -> Tensor:
        matrices = zip(scales.split([-(-rows // self.BLOCK) for rows in heights], 1), heights, strict=True)
        return torch.cat(
            [own.repeat_interleave(min(rows, self.BLOCK), 1)[:, :rows] for own, rows in matrices], 1
        )


class Int4(Format):
    """Integers from -8 to 7, with a bf16 scale for each 32 of a row.

    As in llama.cpp's Q4_0, the scale's sign makes -8 of the largest value, so that all 16 codes are used.
    """

    name, columns_multiple, rounds_tokens = "int4", 32, False
    OFFSET = 8

    def fields(self, rows: int, columns: int) -> list[Field]:
        return [
            Field("weight_packed", (rows, columns // 8), torch.int32),
            Field("weight_scale", (rows, columns // self.columns_multiple), torch.bfloat16),
            Field("weight_shape", (2,), torch.int64),
        ]

    def pack(self, values: Tensor, heights: Sequence[int]) -> list[Tensor]:
        blocks = _blocks(values.float(), self.columns_multiple)
        peaks = _peaks(blocks)
        scales = _over(peaks.where(blocks.amin(-1) == -peaks, -peaks), self.OFFSET).bfloat16()
        integers = _scaled_down(blocks, scales.float()).round_().clamp_(-self.OFFSET, self.OFFSET - 1)
        codes = to_nibbles(integers.add_(self.OFFSET).to(torch.uint8).flatten(2))
        return [codes.view(torch.int32), scales, self.shapes(values, heights)]

    def shapes(self, values: Tensor, heights: Sequence[int]) -> Tensor:
        sizes = [size for rows in heights for size in (rows, values.shape[2])]
        # Filled in place, since a copy from the host would wait for the device.
        return torch.stack([values.new_full((len(values),), size, dtype=torch.int64) for size in sizes], 1)

    def unpack(self, fields: Sequence[Tensor], heights: Sequence[int]) -> Tensor:
        codes, scales, _ = fields
        integers = from_nibbles(codes.view(torch.uint8)).float().sub_(self.OFFSET)
        return _scaled_up(integers, scales.float(), self.columns_multiple)


class Mxfp8(Format):
    """The Open Compute Project's: E4M3, with a power of two for each 32, rounded up so that nothing clips."""

    name, columns_multiple, rounds_tokens = "mxfp8", 32, True

    def fields(self, rows: int, columns: int) -> list[Field]:
        scales = Field("weight_scale", (rows, columns // self.columns_multiple), torch.uint8)
        return [Field("weight", (rows, columns), E4M3), scales]

    def pack(self, values: Tensor, heights: Sequence[int]) -> list[Tensor]:
        scaled, exponents = _microscaled(values, self.columns_multiple, E4M3_MAX)
        return [to_e4m3(scaled), exponents]

    def unpack(self, fields: Sequence[Tensor], heights: Sequence[int]) -> Tensor:
        codes, exponents = fields
        return _scaled_up(codes.float(), from_e8m0(exponents), self.columns_multiple)


class Mxfp4(Format):
    """Likewise with E2M1, which under so coarse a scale suits weights alone."""

    name, columns_multiple, rounds_tokens = "mxfp4", 32, False

    def fields(self, rows: int, columns: int) -> list[Field]:
        scales = Field("weight_scale", (rows, columns // self.columns_multiple), torch.uint8)
        return [Field("weight_packed", (rows, columns // 2), torch.uint8), scales]

    def pack(self, values: Tensor, heights: Sequence[int]) -> list[Tensor]:
        scaled, exponents = _microscaled(values, self.columns_multiple, E2M1_MAX)
        return [to_e2m1(scaled), exponents]

    def unpack(self, fields: Sequence[Tensor], heights: Sequence[int]) -> Tensor:
        codes, exponents = fields
        return _scaled_up(from_e2m1(codes), from_e8m0(exponents), self.columns_multiple)


class Nvfp4(Format):
    """NVIDIA's: E2M1, with an E4M3 scale for each 16, and an fp32 gain that brings those scales into range.

    A copy's matrices share their gain, because servers fuse them and keep only one.
    """

    name, columns_multiple, rounds_tokens = "nvfp4", 16, True
    _LEAST_PEAK = 2.0**-100
    """Keeps the gain of nothing but zeros finite."""

    def fields(self, rows: int, columns: int) -> list[Field]:
        return [
            Field("weight_packed", (rows, columns // 2), torch.uint8),
            Field("weight_scale", (rows, columns // self.columns_multiple), E4M3),
            Field("weight_global_scale", (1,), torch.float32),
        ]

    def pack(self, values: Tensor, heights: Sequence[int]) -> list[Tensor]:
        blocks = _blocks(values.float(), self.columns_multiple)
        peaks = _peaks(blocks)
        units = _over(peaks.amax((1, 2), keepdim=True).clamp(min=self._LEAST_PEAK), E4M3_MAX * E2M1_MAX)
        scales = to_e4m3((_over(peaks, E2M1_MAX) / units).clamp_(min=torch.finfo(E4M3).tiny))
        gains = units.reciprocal()
        codes = to_e2m1((blocks * (gains / scales.float())[..., None]).flatten(2))
        return [codes, scales, gains[:, 0].repeat(1, len(heights))]

    def unpack(self, fields: Sequence[Tensor], heights: Sequence[int]) -> Tensor:
        codes, scales, gains = fields
        return _scaled_up(from_e2m1(codes), scales.float() / gains[:, :1, None], self.columns_multiple)


FP8, INT4 = Fp8(), Int4()
FORMATS: dict[str, Format] = {kind.name: kind for kind in (FP8, INT4, Mxfp8(), Mxfp4(), Nvfp4())}


def _blocks(values: Tensor, size: int) -> Tensor:
    """The last axis in runs of `size`, of which zeros fill up the last."""
    padded = F.pad(values, (0, missing)) if (missing := -values.shape[-1] % size) else values
    return padded.view(*padded.shape[:-1], padded.shape[-1] // size, size)


def _peaks(blocks: Tensor) -> Tensor:
    return blocks.abs().amax(-1)


def _over(values: Tensor, divisor: float) -> Tensor:
    """By a plain number, a GPU would multiply with the reciprocal, and get other bits than a CPU."""
    return values / values.new_full((), divisor)


def _scaled_down(blocks: Tensor, scales: Tensor) -> Tensor:
    return blocks / scales.where(scales.abs() > 0, 1)[..., None]


def _scaled_up(values: Tensor, scales: Tensor, size: int) -> Tensor:
    """In place."""
    whole = values.shape[-1] // size
    _blocks(values[..., : whole * size], size).mul_(scales[..., :whole, None])
    if whole < scales.shape[-1]:
        values[..., whole * size :].mul_(scales[..., whole:])
    return values


def _microscaled(values: Tensor, size: int, largest: float) -> tuple[Tensor, Tensor]:
    blocks = _blocks(values.float(), size)
    exponents = to_e8m0(_over(_peaks(blocks), largest))
    return _scaled_down(blocks, from_e8m0(exponents)).flatten(2), exponents
