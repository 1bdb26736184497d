"""Tensors laid end to end in one array, which is cut into buckets of one size."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BUCKET_ELEMENTS = 2**24
"""A power of two, to which PyTorch would round up a pinned buffer anyway."""
ALIGNMENT = 64
"""Fused AdamW rounds the elements after a tensor's last whole vector otherwise than the rest. Tensors start,
and are cut, at multiples of this, which leaves every element on the side of that line where it was."""


class Piece(NamedTuple):
    """What a bucket holds of one tensor."""

    tensor: int
    in_tensor: slice
    in_bucket: slice

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[self.tensor].detach().view(-1)[self.in_tensor]


class Bucket(NamedTuple):
    start: int
    size: int
    pieces: list[Piece]


class Buckets:
    def __init__(self, shapes: Sequence[torch.Size]) -> None:
        """An element's place in the array does not depend on a bucket's size."""
        starts, end = [], 0
        for shape in shapes:
            starts.append(end)
            end += -(-shape.numel() // ALIGNMENT) * ALIGNMENT
        self.elements = max(end, ALIGNMENT)  # A rank may hold no row of a small adapter.
        self.size = size = bucket_size(self.elements)
        self.all = [Bucket(n, min(size, self.elements - n), []) for n in range(0, self.elements, size)]

        array = torch.empty(self.elements, dtype=torch.float32, device="meta")
        self.tensors: list[Tensor] = []
        """Without values. The storage offset of any view of one is its place in the array."""
        for number, (start, shape) in enumerate(zip(starts, shapes, strict=True)):
            self.tensors.append(array[start : start + shape.numel()].view(shape))
            for bucket, in_bucket, in_tensor in cut(start, shape.numel(), size):
                self.all[bucket].pieces.append(Piece(number, in_tensor, in_bucket))


def bucket_size(elements: int) -> int:
    return min(BUCKET_ELEMENTS, elements)


def cut(start: int, count: int, size: int) -> list[tuple[int, slice, slice]]:
    """So many elements from `start`, by bucket: its number, and their places in it and among themselves."""
    parts, done = [], 0
    while done < count:
        number, first = divmod(start + done, size)
        length = min(size - first, count - done)
        parts.append((number, slice(first, first + length), slice(done, done + length)))
        done += length
    return parts
