"""A run's places, and each worker's share of their memory and cores."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from milepost.runtime.workers import Cluster, Place, Slot
from milepost.weights import TransportName

PROCESS_BYTES = 2**30
"""What an engine process takes beside its weights and cache: its libraries' state and its graphs."""
_CACHE_SHARE_BESIDE_TRAINER = 0.45
"""Of the free memory. The rest is for the trainer's activations."""
_CACHE_SHARE_ALONE = 0.8


@dataclass(frozen=True)
class Site:
    """The engines of one fleet."""

    slots: tuple[Slot, ...]
    """There are none for servers that already run."""
    transport: TransportName | None = None
    embedded: bool = False
    """Its one engine is inside this process."""


@dataclass(frozen=True)
class Layout:
    device: torch.device
    """This process's, if it computes. Workers have one of the same type."""
    dtype: torch.dtype
    trainer: tuple[Slot, ...]
    """One for each rank."""
    trainer_is_here: bool
    rollout: Site
    evaluation: Site | None
    take_turns: bool
    cluster: Cluster | None = None
    sent_bytes: int = 0
    """Of an update, if that is not all that an engine holds: an adapter, or a pipeline's transformer."""

    @property
    def sites(self) -> list[Site]:
        return [site for site in (self.rollout, self.evaluation) if site]

    @property
    def own_device(self) -> torch.device:
        return self.device if self.trainer_is_here else torch.device("cpu")

    @property
    def sends_from_weights(self) -> bool:
        """Whether an engine that is restarted in mid-rollout is sent the trainer's own, and not a copy."""
        return self.rollout.transport in ("broadcast", "p2p")

    def ranks_at(self, slot: Slot) -> int:
        """On the fullest of its devices."""
        ranks = Counter(rank.place for rank in self.trainer)
        return max((count for place, count in ranks.items() if _overlap(place, slot.place)), default=0)

    def resident_bytes(self, slot: Slot, weight_bytes: int) -> int:
        """What engines and transports take on each of a slot's devices, apart from the caches."""
        engines = sum(
            weight_bytes // max(1, len(engine.gpus)) + (0 if site.embedded else PROCESS_BYTES)
            for site, engine in self._engines_at(slot)
        )
        return engines + self.ranks_at(slot) * self.staging_bytes(weight_bytes)

    def staging_bytes(self, weight_bytes: int) -> int:
        """What the transport takes on each rank's device, from the first update on."""
        staged_there = "cuda-ipc" if self.device.type == "cuda" else "shared-memory"
        sent = self.sent_bytes or weight_bytes
        return sent // len(self.trainer) if self.rollout.transport == staged_there else 0

    def cache_bytes(
        self,
        weight_bytes: int,
        rank_bytes: int,
        lent_bytes: int = 0,
        free_bytes: Callable[[Slot], int] = Slot.free_bytes,
    ) -> dict[Slot, int]:
        """The most for each engine's cache, on each of its devices.

        A rank has yet to take `rank_bytes` for its passes, and gives up `lent_bytes` if it takes turns.
        """
        shares = {}
        for slot in dict.fromkeys(slot for site in self.sites for slot in site.slots):
            free, ranks = free_bytes(slot) - self.resident_bytes(slot, weight_bytes), self.ranks_at(slot)
            sites = [site for site, _ in self._engines_at(slot)]
            all_sleep = self.take_turns and all(site is self.rollout for site in sites)
            if ranks and not all_sleep:
                shares[slot] = int((free - ranks * rank_bytes) * _CACHE_SHARE_BESIDE_TRAINER / len(sites))
            else:
                shares[slot] = int((free + ranks * lent_bytes) * _CACHE_SHARE_ALONE / len(sites))
        return shares

    @contextmanager
    def sharing_cores(self) -> Iterator[int]:
        """Yields each process's threads. On a CPU all have as many, since a product's bits depend on that."""
        slots = [*self.trainer, *(slot for site in self.sites if not site.embedded for slot in site.slots)]
        processes, ours = Counter(slot.place.address for slot in slots), torch.get_num_threads()
        share = max(
            1, min((slot.host.threads // processes[slot.place.address] for slot in slots), default=ours)
        )
        if self.device.type == "cuda" or share == ours:
            yield share
            return
        torch.set_num_threads(share)
        try:
            yield share
        finally:
            torch.set_num_threads(ours)

    def _engines_at(self, slot: Slot) -> list[tuple[Site, Slot]]:
        place = slot.place
        return [
            (site, engine) for site in self.sites for engine in site.slots if _overlap(engine.place, place)
        ]


def _overlap(one: Place, other: Place) -> bool:
    return one.address == other.address and (not one.gpus or not set(one.gpus).isdisjoint(other.gpus))
