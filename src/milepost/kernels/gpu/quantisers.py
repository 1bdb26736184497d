"""FP8's and INT4's quantisers, with their formats' bits. A trainer packs every weight in every pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from milepost.kernels.elements import E4M3, E4M3_MAX
from milepost.kernels.formats import FP8, INT4, PackedMatrices
from milepost.kernels.gpu.launching import await_turn, early_launch

BLOCK = FP8.BLOCK
_INT4_RUNS = 128


def pack_fp8(values: Tensor, heights: tuple[int, ...]) -> PackedMatrices:
    copies, _, columns = values.shape
    if heights == (1,):
        codes, scales = pack_fp8_rows(values[:, 0])
        return PackedMatrices(FP8, [codes[:copies, None, :columns], scales[:copies, None]], heights, columns)
    bands = [triton.cdiv(rows, BLOCK) for rows in heights]
    codes = values.new_empty(values.shape, dtype=E4M3)
    scales = values.new_empty(copies, sum(bands), triton.cdiv(columns, BLOCK), dtype=torch.float32)
    for matrix in zip(values.split(heights, 1), codes.split(heights, 1), scales.split(bands, 1), strict=True):
        _launch_fp8(*matrix, BLOCK, by_row=False)
    return PackedMatrices(FP8, [codes, scales], heights, columns)


def pack_fp8_rows(x: Tensor, scales_by_block: bool = False) -> tuple[Tensor, Tensor]:
    """Codes and scales, padded to whole blocks: with columns of zeros, and with rows of anything."""
    bands, blocks = (triton.cdiv(side, BLOCK) for side in x.shape)
    codes = x.new_empty(bands * BLOCK, blocks * BLOCK, dtype=E4M3)
    scales = x.new_empty(len(codes), blocks, dtype=torch.float32)
    scales = scales.view(blocks, -1).T if scales_by_block else scales
    _launch_fp8(x[None], codes[None], scales[None], 16 if x.stride(1) == 1 else 64, by_row=True)
    return codes, scales


def pack_int4(values: Tensor, heights: tuple[int, ...]) -> PackedMatrices:
    (copies, rows, columns), run = values.shape, INT4.columns_multiple
    codes = values.new_empty(copies, rows, columns // 8, dtype=torch.int32)
    scales = values.new_empty(copies, rows, columns // run, dtype=torch.bfloat16)
    _pack_int4[(triton.cdiv(scales.numel(), _INT4_RUNS),)](
        values.contiguous(), codes, scales, scales.numel(), _INT4_RUNS, run, float(INT4.OFFSET),
        **early_launch(values.device),
    )  # fmt: skip
    return PackedMatrices(INT4, [codes, scales, INT4.shapes(values, heights)], heights, columns)


def _launch_fp8(values: Tensor, codes: Tensor, scales: Tensor, tile_rows: int, by_row: bool) -> None:
    copies, rows, columns = values.shape
    copy_strides = [tensor.stride(0) if copies > 1 else 0 for tensor in (values, codes, scales)]
    _pack_fp8[(triton.cdiv(rows, tile_rows) * scales.shape[2], copies)](
        values, codes, scales, rows, columns, codes.shape[2], *copy_strides, *values.stride()[1:],
        *scales.stride()[1:], tile_rows, BLOCK, by_row, E4M3_MAX,
        num_warps=4 if by_row else 8, **early_launch(values.device),
    )  # fmt: skip


@triton.jit
def _peaks(x, AXIS: tl.constexpr):
    """The largest sizes. They are compared as integers, so that a NaN is not lost."""
    return tl.max(tl.abs(x).to(tl.int32, bitcast=True), AXIS, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["rows", "scale_copy_stride", "band_stride", "block_stride"])
def _pack_fp8(
    values, codes, scales, rows, columns, width, copy_stride, code_copy_stride, scale_copy_stride,
    row_stride, column_stride, band_stride, block_stride,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, BY_ROW: tl.constexpr, LARGEST: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_turn(EARLY)
    blocks, copy = tl.cdiv(columns, BLOCK), tl.program_id(1).to(tl.int64)
    band, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    row = (band * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (block * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
    at = values + copy * copy_stride + row * row_stride + column * column_stride
    x = tl.load(at, (row < rows) & (column < columns), 0.0).to(tl.float32)
    scales += copy * scale_copy_stride + block * block_stride
    if BY_ROW:
        scale = tl.div_rn(_peaks(x, 1), LARGEST)
        tl.store(scales + row * band_stride, scale, row < rows)
    else:
        scale = tl.div_rn(_peaks(_peaks(x, 1), 0), LARGEST)
        tl.store(scales + tl.full((1, 1), band * band_stride, tl.int32), scale)
    scaled = tl.div_rn(x, tl.where(scale > 0, scale, 1.0)).to(codes.dtype.element_ty)  # Which saturates.
    tl.store(codes + copy * code_copy_stride + row * width + column, scaled, (row < rows) & (column < width))


@triton.jit
def _pack_int4(
    values, codes, scales, runs,
    RUNS: tl.constexpr, RUN: tl.constexpr, OFFSET: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_turn(EARLY)
    run = (tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS))[:, None]
    x = tl.load(values + run * RUN + tl.arange(0, RUN)[None, :], run < runs, 0.0).to(tl.float32)
    peak = _peaks(x, 1)
    scale = tl.div_rn(tl.where(tl.min(x, 1, keep_dims=True) == -peak, peak, -peak), OFFSET).to(tl.bfloat16)
    tl.store(scales + run, scale, run < runs)
    scale = scale.to(tl.float32)
    scaled = tl.clamp(tl.div_rn(x, tl.where(tl.abs(scale) > 0, scale, 1.0)), -OFFSET, OFFSET - 1)
    # Beside 2**23, a sum is rounded to an integer, which is then its last bits.
    nibbles = ((scaled + (2.0**23 + OFFSET)).to(tl.int32, bitcast=True) & 15).reshape(RUNS, RUN // 8, 8)
    words = tl.sum(nibbles << 4 * tl.arange(0, 8)[None, None, :], 2)
    tl.store(codes + run * (RUN // 8) + tl.arange(0, RUN // 8)[None, :], words, run < runs)
