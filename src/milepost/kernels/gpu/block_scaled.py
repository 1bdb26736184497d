"""MXFP8 and NVFP4 on PyTorch's block-scaled products, which Blackwell has instructions for."""

import functools
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from milepost.accelerators import gpu_of
from milepost.kernels.formats import Format, Mxfp8, Nvfp4, PackedMatrices
from milepost.kernels.plain.quantised import pack, unpack

_SIDE_MULTIPLE = 32
_FEW_ROWS, _MANY_ROWS = 128, 2048
"""The library picks its kernel by shape, so a call has one of these, and the trial compares the two."""
_TOLERANCE = 0.01


def serves(kind: Format, shape: tuple[int, int], device: torch.device) -> bool:
    suits = isinstance(kind, Mxfp8 | Nvfp4) and not any(side % _SIDE_MULTIPLE for side in shape)
    return suits and gpu_of(device).has_block_scaled_products and _passes_trial(kind, shape, device)


def product(x: Tensor, matrices: PackedMatrices) -> Tensor:
    rows = _MANY_ROWS if 2 * len(x) > _MANY_ROWS else _FEW_ROWS
    kind, padded = matrices.format, F.pad(x, (0, 0, 0, -len(x) % rows))
    codes, scales, *gains = (field[0] for field in matrices.fields)
    token_codes, token_scales, *token_gains = (f[:, 0] for f in pack(kind, padded[:, None], (1,)).fields)
    if isinstance(kind, Nvfp4):
        scaling = F.ScalingType.BlockWise1x16
        codes, token_codes = (own.view(torch.float4_e2m1fn_x2) for own in (codes, token_codes))
    else:
        scaling = F.ScalingType.BlockWise1x32
        scales, token_scales = (own.view(torch.float8_e8m0fnu) for own in (scales, token_scales))
    order, scales = F.SwizzleType.SWIZZLE_32_4_4, swizzled(scales)
    runs = zip(token_codes.split(rows), swizzled(token_scales).chunk(len(padded) // rows), strict=True)
    result = torch.cat([F.scaled_mm(a, codes.T, s, scaling, scales, scaling, order, order) for a, s in runs])
    return (result / (token_gains[0][:, None] * gains[0][0]) if gains else result)[: len(x)].to(x.dtype)


def swizzled(scales: Tensor) -> Tensor:
    """As cuBLAS reads them: in tiles of 128 x 4, within which rows that are 32 apart lie together."""
    padded = F.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
    tiles = padded.view(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    return tiles.flatten().view(scales.dtype)


@functools.cache
def _passes_trial(kind: Format, shape: tuple[int, int], device: torch.device) -> bool:
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, shape[1], generator=generator) for rows in (_MANY_ROWS, shape[0]))
    x, weight = ((own * own.abs().roll(1, 0)).to(device) for own in (x, weight))  # So that scales differ.
    matrices, tokens = pack(kind, weight[None], shape[:1]), pack(kind, x[:, None], (1,))
    expected = unpack(tokens, x.dtype)[:, 0] @ unpack(matrices, x.dtype)[0].T
    try:
        result = product(x, matrices)
        if not (result - expected).norm() < _TOLERANCE * expected.norm():
            raise ValueError("it gives other values")
        if not torch.equal(product(x[-_MANY_ROWS // 3 :], matrices), result[-_MANY_ROWS // 3 :]):
            raise ValueError("a row's bits depend on its batch")
    except torch.OutOfMemoryError:
        raise  # Another process might pass, and then the two would differ.
    except (RuntimeError, ValueError) as error:
        warnings.warn(f"PyTorch's {kind.name} product of {shape} is turned off: {error}", stacklevel=1)
        return False
    return True
