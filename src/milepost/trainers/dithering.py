"""Starting master weights that are spread over all that rounds to them.

A low precision is rounded from the bf16 model. Masters that start exactly on bf16's numbers must all move
half a step before that model changes, and at a usual learning rate no code would change for dozens of
updates. Spread out, some cross at once, and the codes follow the updates on average.
"""

from collections.abc import Iterable

import torch

from milepost.models import Architecture
from milepost.weights.shards import Shard

_DROPPED = 2**16
"""The fp32 numbers for each bf16 one."""
_STRIDE = 40504
"""That over the golden ratio, so that neighbours lie far apart."""


def dither(masters: Iterable[Shard], shape: Architecture, dtype: torch.dtype) -> None:
    """In place. The model stays the same to the bit, and no value depends on which rank holds it."""
    if not (plan := shape.quantisation) or not plan.in_training or dtype != torch.bfloat16:
        return
    for name, first_row, values in masters:
        if name in plan.unit_of and values.dtype == torch.float32:
            bits, first = values.detach().view(torch.int32), first_row * values.shape[1]
            places = torch.arange(first, first + bits.numel(), device=bits.device).view_as(bits)
            offsets = places.mul_(_STRIDE).remainder_(_DROPPED - 1).sub_(_DROPPED // 2 - 1).int()
            bits += offsets.mul_((bits % _DROPPED == 0) & (values != 0))
