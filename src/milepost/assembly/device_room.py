"""Whether the trainer's devices have room for what stays on them."""

from collections.abc import Sequence

from milepost.assembly.layout import Layout
from milepost.errors import InputError


def spare_bytes(
    model: str, layout: Layout, rank_bytes: int, engine_bytes: int, remedies: Sequence[str]
) -> int:
    """What is left for each rank of the fullest device. Raises InputError if the state does not fit."""
    spare = []
    for place, slot in {slot.place: slot for slot in layout.trainer}.items():
        needed = layout.ranks_at(slot) * rank_bytes + layout.resident_bytes(slot, engine_bytes)
        if needed > (free := slot.free_bytes()):
            raise InputError(
                f"model.path: {model} needs {needed / 2**30:.1f} GiB for its weights and optimizer, engines "
                f"included, and {place} has {free / 2**30:.1f} GiB free. Free some memory, "
                f"{', '.join(remedies)}, or choose a smaller model or fewer engines."
            )
        spare.append((free - needed) // layout.ranks_at(slot))
    return min(spare)
