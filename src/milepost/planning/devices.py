"""What lies on each GPU or CPU."""

from collections import Counter
from dataclasses import dataclass, field

from milepost.assembly.rank_memory import Memory
from milepost.runtime.workers import Place, Slot


@dataclass
class Device:
    roles: Counter[str] = field(default_factory=Counter)
    training: Memory = field(default_factory=Memory)
    sampling: Memory = field(default_factory=Memory)
    """Between the trainer's passes. Unless it takes turns, that is all but the activations."""

    @property
    def peak(self) -> Memory:
        return max(self.training, self.sampling, key=lambda memory: memory.total)


class Devices(dict[Place, Device]):
    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes

    def claim(self, slot: Slot, training: Memory, sampling: Memory, role: str | None = None) -> None:
        """So much of each of its devices."""
        for place in places_of(slot):
            device = self.setdefault(place, Device())
            device.roles.update([role] if role else [])
            device.training += training
            device.sampling += sampling

    def free_bytes(self, slot: Slot) -> int:
        """In the trainer's turn, on the fullest of its devices."""
        taken = (self[place].training.total for place in places_of(slot) if place in self)
        return self.capacity_bytes - max(taken, default=0)


def places_of(slot: Slot) -> list[Place]:
    address, gpus = place = slot.place
    return [Place(address, (gpu,)) for gpu in gpus] or [place]
