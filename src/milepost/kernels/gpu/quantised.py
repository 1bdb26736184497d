"""Which kernel a format gets on this GPU. Where two would differ in bits, the batch never decides."""

import torch
from torch import Tensor

from milepost.accelerators import gpu_of
from milepost.kernels.formats import FP8, INT4, Format, PackedMatrices
from milepost.kernels.gpu import block_scaled, fp8, quantisers, unpacking
from milepost.kernels.gpu.product import BULK_ALIGNMENT
from milepost.kernels.plain import quantised as plain


def pack(kind: Format, values: Tensor, heights: tuple[int, ...]) -> PackedMatrices:
    if kind is FP8 and gpu_of(values.device).has_hopper_instructions:
        return quantisers.pack_fp8(values, heights)
    return quantisers.pack_int4(values, heights) if kind is INT4 else plain.pack(kind, values, heights)


def has_instructions(kind: Format, shape: tuple[int, int, int], device: torch.device) -> bool:
    copies, rows, columns = shape
    if kind is FP8:  # Single rows are packed with the padding that aligns them.
        return gpu_of(device).has_hopper_instructions and (rows == 1 or columns % BULK_ALIGNMENT == 0)
    return copies == 1 and block_scaled.serves(kind, (rows, columns), device)


def direct_product(x: Tensor, matrices: PackedMatrices, counts: Tensor | None) -> Tensor | None:
    kind = matrices.format
    if kind is FP8 and has_instructions(kind, matrices.shape, x.device):
        return fp8.product(x, matrices, counts)
    # A rank may hold a single expert, and must still multiply as the engine does.
    if counts is None and has_instructions(kind, matrices.shape, x.device):
        return block_scaled.product(x, matrices)
    if not (tile := unpacking.tile_for(x, matrices, counts)):
        return None
    if kind.rounds_tokens:
        x = unpacking.unpack(pack(kind, x[:, None], (1,)), x.dtype)[:, 0]
    return unpacking.multiply(tile, x, matrices, counts)
