"""The flat layout that all transports share: a stamp, then each tensor's bytes at an aligned offset."""

import os
from collections.abc import Iterator

import torch
from torch import Tensor

from milepost.models import NamedWeights
from milepost.weights.blocks import byte_blocks
from milepost.weights.checksum import checksums
from milepost.weights.parcel import ALIGNMENT, STAMP_BYTES, Address, Entry, Parcel, TransportName


class Layout:
    """Where the bytes of one version go."""

    def __init__(self, version: int, weights: NamedWeights) -> None:
        self._version, self._weights = version, list(weights)
        self.gpus = sorted({tensor.device.index for _, tensor in self._weights if tensor.is_cuda})
        for gpu in self.gpus:
            torch.cuda.synchronize(gpu)  # The trainer may have written on another stream than this thread's.
        self.stamp = os.urandom(STAMP_BYTES)
        self.size = _aligned(STAMP_BYTES)
        self._manifest: list[Entry] = []
        sums = checksums(self._weights)
        for name, tensor in self._weights:
            dtype, shape = str(tensor.dtype), tuple(tensor.shape)
            entry = Entry(name=name, dtype=dtype, shape=shape, offset=self.size, checksum=sums[name])
            self._manifest.append(entry)
            self.size = _aligned(entry.end)

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        """All that there is to write, as (offset, bytes). The stamp vouches for the rest, so it is last."""
        for entry, (_, tensor) in zip(self._manifest, self._weights, strict=True):
            offset = entry.offset
            for block in byte_blocks(tensor):
                yield offset, block
                offset += len(block)
        yield 0, torch.frombuffer(bytearray(self.stamp), dtype=torch.uint8)

    def parcel(self, transport: TransportName, address: Address) -> Parcel:
        return Parcel(
            version=self._version,
            transport=transport,
            address=address,
            stamp=self.stamp.hex(),
            manifest=tuple(self._manifest),
        )


def read_stamp(buffer: Tensor) -> str:
    return bytes(buffer[:STAMP_BYTES].tolist()).hex()


def erase_stamp(buffer: Tensor) -> None:
    buffer[:STAMP_BYTES].zero_()


def _aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT
