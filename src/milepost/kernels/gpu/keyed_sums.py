"""The sums behind weights' checksums, for any number of blocks in one launch.

Beside a busy engine, each launch waits its turn, and a model has thousands of blocks.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK_WORDS = 4096


def keyed_sums(blocks: Sequence[tuple[int, int]], keys: Tensor) -> Tensor:
    """For each (address, count) of 32-bit words, the sum of each word times its key, modulo 2**64."""
    table = torch.tensor(blocks, dtype=torch.int64, device=keys.device)
    sums = keys.new_zeros(len(blocks))
    _add_chunks[(len(blocks), triton.cdiv(len(keys), _CHUNK_WORDS))](table, keys, sums, _CHUNK_WORDS)
    return sums


@triton.jit
def _add_chunks(table, keys, sums, WORDS: tl.constexpr):
    block = tl.program_id(0)
    words, count = tl.load(table + 2 * block).to(tl.pointer_type(tl.int32)), tl.load(table + 2 * block + 1)
    at = tl.program_id(1) * WORDS + tl.arange(0, WORDS)
    terms = tl.load(words + at, at < count, 0).to(tl.int64) * tl.load(keys + at, at < count, 0)
    tl.atomic_add(sums + block, tl.sum(terms))
