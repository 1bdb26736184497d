"""What all of a run's trainers take in one rank: each adapter's, and each critic's."""

from collections.abc import Sequence
from dataclasses import dataclass

from milepost.assembly.optimizer_room import host_bytes
from milepost.assembly.outline import Outline
from milepost.trainers.streaming.footprint import Footprint


@dataclass(frozen=True)
class Memory:
    """Bytes of one device."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    cache: int = 0
    other: int = 0
    """Libraries' state, graphs and transports' buffers."""

    @property
    def parts(self) -> tuple[int, ...]:
        return tuple(vars(self).values())

    @property
    def total(self) -> int:
        return sum(self.parts)

    def __add__(self, other: "Memory") -> "Memory":
        return Memory(*(ours + theirs for ours, theirs in zip(self.parts, other.parts, strict=True)))

    def __sub__(self, other: "Memory") -> "Memory":
        return self + Memory(*(-part for part in other.parts))


def rank_state(outlines: Sequence[Outline], stage: int) -> Memory:
    """What it holds between passes. On a CPU, that includes what it keeps on the host."""
    config, layout, first = outlines[0].config, outlines[0].layout, outlines[0].loads[stage].held
    streamed = rank_footprint(outlines)
    state = Memory(optimizer=streamed.device + streamed.host * (layout.device.type == "cpu"))
    trainers = [outline for outline in outlines for _ in range(outline.trainers)]
    for outline in trainers:
        held = outline.loads[stage].held
        state += Memory(held.weight_bytes, held.gradient_bytes, held.optimizer_bytes(outline.train))
    shared = first.frozen * first.dtype.itemsize * layout.trainer_is_here
    if config.lora:
        return state - Memory(weights=(len(trainers) - 1) * shared)
    # A rank whose weights are its masters casts them in order to send them.
    copies = bool(config.algorithm.kl_coef) + (not layout.trainer_is_here and not first.is_cast)
    return state + Memory(weights=copies * ((first.trained + first.frozen) * first.dtype.itemsize - shared))


def rank_footprint(outlines: Sequence[Outline]) -> Footprint:
    """Of what is streamed or paused, in the largest stage."""
    footprints = []
    for outline in outlines:
        held = max((load.held for load in outline.loads), key=lambda held: held.optimised)
        for is_critic in range(outline.trainers):
            paused = held.paused(outline.train, outline.has_reference and not is_critic)
            footprints += [held.streamed(outline.train), paused]
    return Footprint(*map(sum, zip(*footprints, strict=True)))


def rank_host_bytes(outlines: Sequence[Outline]) -> int:
    return host_bytes([rank_footprint(outlines)])
