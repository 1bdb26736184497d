"""Checksums of tensors' bits, equal on every device. Checkpoints store them, so they must never change.

A block's sum is that of its 32-bit words, each times an odd 64-bit key for its position, modulo 2**64.
Changing one word always changes it, and integer sums are the same in any order. Wider words would let two
flipped sign bits cancel.
"""

import functools
import hashlib
from collections import defaultdict

import torch
from torch import Tensor

from milepost.models import NamedWeights
from milepost.weights.blocks import BLOCK_BYTES, byte_blocks

_WORD_BYTES = 4
_CHECKSUM_BYTES = 6
"""Few enough to be exact in JSON readers that parse numbers as doubles."""


def checksums(weights: NamedWeights) -> dict[str, int]:
    """Of each tensor's bits, dtype and shape, whatever its strides. Waits for each device once."""
    hashes: dict[str, hashlib.blake2b] = {}
    block_sums: dict[torch.device, list[tuple[str, Tensor]]] = defaultdict(list)
    for name, tensor in weights:
        if name in hashes:
            raise ValueError(f"the weight {name} is repeated")
        kind = f"{tensor.dtype}{list(tensor.shape)}"
        hashes[name] = hashlib.blake2b(kind.encode(), digest_size=_CHECKSUM_BYTES)
        for block in byte_blocks(tensor):
            block_sums[tensor.device].append((name, _keyed_sum(block)))
    for on_device in block_sums.values():
        names, sums = zip(*on_device, strict=True)
        for name, total in zip(names, torch.stack(sums).tolist(), strict=True):
            hashes[name].update(total.to_bytes(8, "little", signed=True))
    return {name: int.from_bytes(state.digest(), "little") for name, state in hashes.items()}


def _keyed_sum(block: Tensor) -> Tensor:
    if any(count % _WORD_BYTES for count in (len(block), block.storage_offset(), block.data_ptr())):
        block = torch.cat([block, block.new_zeros(-len(block) % _WORD_BYTES)])
    words = block.view(torch.int32).long()
    return words.mul_(_keys(block.device)[: len(words)]).sum()


@functools.cache
def _keys(device: torch.device) -> Tensor:
    # Unlike a random generator's output, a standard hash's is the same in every release.
    stream = hashlib.shake_128(b"milepost").digest(BLOCK_BYTES // _WORD_BYTES * torch.int64.itemsize)
    return (torch.frombuffer(bytearray(stream), dtype=torch.int64) | 1).to(device)
