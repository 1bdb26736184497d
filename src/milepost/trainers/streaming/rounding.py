"""Moments that are computed in fp32 and stored in bf16.

bf16's steps are 0.4 to 0.8% apart, and with a beta of 0.999 a moment decays by 0.1% an update. Rounded to
the nearest, it would stay where it is. So it is rounded up or down at random, and is right on average.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

WORKING_BYTES = 16
"""For each element of a bucket."""
_DROPPED_BITS = 16
_MIXING = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))
"""The shifts and factors of the integer hash lowbias32."""


class Rounding:
    def __init__(self, elements: int, device: torch.device) -> None:
        self._wide = torch.zeros(2, elements, dtype=torch.float32, device=device)
        self._integers = torch.zeros(2, elements, dtype=torch.int32, device=device)

    @contextmanager
    def widened(self, moments: Sequence[Tensor], start: int, updates: int) -> Iterator[list[Tensor]]:
        """Both moments of the elements from `start` on, in fp32. The block's end rounds them back.

        The random bits depend on `updates` and an element's place alone, so a resume draws the same.
        """
        count = len(moments[0])
        wide = [ours[:count].copy_(moment) for ours, moment in zip(self._wide, moments, strict=True)]
        yield wide
        noise, spare = self._integers[:, :count]
        _fill_with_noise(noise, spare, start, updates)
        for moment, exact in zip(moments, wide, strict=True):
            # The dropped bits carry into the kept ones as often as they are a share of one step.
            torch.bitwise_and(noise, 2**_DROPPED_BITS - 1, out=spare).add_(exact.view(torch.int32))
            moment.view(torch.int16).copy_(spare.bitwise_right_shift_(_DROPPED_BITS))
            noise.bitwise_right_shift_(_DROPPED_BITS)


def _fill_with_noise(noise: Tensor, spare: Tensor, start: int, updates: int) -> None:
    key = int.from_bytes(hashlib.blake2b(updates.to_bytes(8), digest_size=4).digest())
    torch.arange(len(noise), out=noise).add_(_signed(start + key))
    for shift, factor in _MIXING:
        # The mask undoes the sign's extension, as PyTorch cannot shift an unsigned int.
        torch.bitwise_right_shift(noise, shift, out=spare).bitwise_and_(2 ** (32 - shift) - 1)
        noise.bitwise_xor_(spare).mul_(_signed(factor))


def _signed(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
