"""Operations on whole rows of logits. An id that may not be drawn has a logit of minus infinity."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


def normalize(logits: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    rows, size = logits.shape
    normalizers, entropies = torch.empty_like(scales), torch.empty_like(scales)
    _normalize[(rows,)](logits, scales, normalizers, entropies, size, _BLOCK, num_warps=8)
    return normalizers, entropies


def draw(logits: Tensor, scales: Tensor, normalizers: Tensor, uniforms: Tensor) -> Tensor:
    rows, size = logits.shape
    ids = logits.new_empty(rows, dtype=torch.long)
    blocks = triton.next_power_of_2(triton.cdiv(size, _BLOCK) + 1)
    _draw[(rows,)](logits, scales, normalizers, uniforms, ids, size, _BLOCK, blocks, num_warps=8)
    return ids


def logit_gradient(
    logits: Tensor,
    scales: Tensor,
    normalizers: Tensor,
    entropies: Tensor,
    tokens: Tensor,
    logprob_grads: Tensor,
    entropy_grads: Tensor,
) -> Tensor:
    rows, size = logits.shape
    _logit_gradient[(rows, triton.cdiv(size, _BLOCK))](
        logits, scales, normalizers, entropies, tokens,
        logprob_grads.contiguous(), entropy_grads.contiguous(), size, _BLOCK, num_warps=8,
    )  # fmt: skip
    return logits


@triton.jit
def _load_scaled(logits, scales, ids, SIZE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    return tl.load(logits + row * SIZE + ids, ids < SIZE, float("-inf")).to(tl.float32) * tl.load(
        scales + row
    )


@triton.jit
def _normalize(logits, scales, normalizers, entropies, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    top = -1e30
    mass, moment = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, SIZE, BLOCK):
        z = _load_scaled(logits, scales, start + tl.arange(0, BLOCK), SIZE)
        new_top = tl.maximum(top, tl.max(z))
        fade, weight = tl.exp(top - new_top), tl.exp(z - new_top)
        mass = mass * fade + weight
        moment = moment * fade + tl.where(weight > 0, weight * z, 0.0)
        top = new_top
    total = tl.sum(mass)
    normalizer = top + tl.log(total)
    tl.store(normalizers + tl.program_id(0), normalizer)
    tl.store(entropies + tl.program_id(0), normalizer - tl.sum(moment) / total)


@triton.jit
def _invert_cdf(masses, fraction):
    """The entry at which the running sum passes this fraction of the whole, and how far into it."""
    index = tl.arange(0, masses.shape[0])
    starts = tl.cumsum(masses, 0) - masses
    target = fraction * tl.sum(masses)
    # Rounding may put the target anywhere near an edge, but it can never select an entry without mass.
    first = tl.min(tl.where(masses > 0, index, masses.shape[0] - 1))
    chosen = tl.max(tl.where((masses > 0) & (starts <= target), index, first))
    into = tl.sum(tl.where(index == chosen, target - starts, 0.0))
    return chosen, into / tl.sum(tl.where(index == chosen, masses, 0.0))


@triton.jit
def _draw(
    logits, scales, normalizers, uniforms, ids, SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    normalizer = tl.load(normalizers + row)
    block_masses = tl.zeros((BLOCKS,), tl.float32)
    for start in range(0, SIZE, BLOCK):
        mass = tl.sum(tl.exp(_load_scaled(logits, scales, start + lane, SIZE) - normalizer))
        block_masses = tl.where(tl.arange(0, BLOCKS) == start // BLOCK, mass, block_masses)
    block, fraction = _invert_cdf(block_masses.to(tl.float64), tl.load(uniforms + row))
    masses = tl.exp(_load_scaled(logits, scales, block * BLOCK + lane, SIZE) - normalizer)
    offset, _ = _invert_cdf(masses.to(tl.float64), fraction)
    tl.store(ids + row, tl.minimum(block * BLOCK + offset, SIZE - 1))


@triton.jit
def _logit_gradient(
    logits, scales, normalizers, entropies, tokens, logprob_grads, entropy_grads,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logprobs = _load_scaled(logits, scales, ids, SIZE) - tl.load(normalizers + row)
    p = tl.exp(logprobs)
    of_logprob = tl.where(ids == tl.load(tokens + row), 1.0, 0.0) - p
    of_entropy = tl.where(p > 0, -p * (logprobs + tl.load(entropies + row)), 0.0)
    grad = tl.load(logprob_grads + row) * of_logprob + tl.load(entropy_grads + row) * of_entropy
    tl.store(
        logits + row * SIZE + ids, (grad * tl.load(scales + row)).to(logits.dtype.element_ty), ids < SIZE
    )
