"""What a run keeps off its devices: in host memory, in the scratch folder and in checkpoints."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from milepost.assembly.outline import Outline
from milepost.assembly.rank_memory import rank_footprint, rank_host_bytes
from milepost.trainers.held import frozen_parameters

_SAVED_BYTES = 12
"""A master weight and two moments, which are saved in fp32 however they are held."""


class Storage(NamedTuple):
    host_bytes: int
    """Of the machine with the most ranks, like `scratch_bytes`."""
    scratch_bytes: int
    checkpoint_bytes: int


def plan_storage(outlines: Sequence[Outline]) -> Storage:
    layout = outlines[0].layout
    ranks = max(Counter(slot.place.address for slot in layout.trainer).values())
    keeps_a_copy = layout.rollout.transport in ("shared-memory", "disk-delta")
    sent = outlines[0].update_bytes // len(layout.trainer) * keeps_a_copy
    return Storage(
        ranks * (rank_host_bytes(outlines) + sent),
        ranks * rank_footprint(outlines).disk,
        sum(map(_checkpoint_bytes, outlines)),
    )


def _checkpoint_bytes(outline: Outline) -> int:
    """Frozen experts are saved as they are held. An adapter's base is not saved."""
    shape, frozen = outline.shape, frozen_parameters(outline.shape, outline.train)
    trained = _SAVED_BYTES * (shape.parameters + shape.adapter_parameters - frozen)
    return outline.trainers * (trained + frozen * outline.layout.dtype.itemsize * (not shape.adapter))
