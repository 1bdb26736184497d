"""Each trainer rank's stage, what it lends to the engines, and its micro-batches."""

from collections import Counter
from typing import NamedTuple

from milepost.assembly.outline import Outline
from milepost.assembly.passes import LargestPass, largest_pass
from milepost.assembly.rank_memory import Memory
from milepost.planning.devices import Devices
from milepost.runtime.workers import Place, Slot
from milepost.trainers.memory import Budget


class RankPass(NamedTuple):
    slot: Slot
    free_bytes: int
    budget: Budget
    largest: LargestPass


def ranks_of(outline: Outline) -> list[tuple[Slot, int]]:
    """Each with its pipeline stage."""
    slots = outline.layout.trainer
    return [(slot, rank * len(outline.loads) // len(slots)) for rank, slot in enumerate(slots)]


def lent_by(outline: Outline, stage: int) -> Memory:
    """What a rank gives up in the engines' turn."""
    held, train, layout, lent = outline.loads[stage].held, outline.train, outline.layout, Memory()
    for is_critic in range(outline.trainers if layout.take_turns and outline.config.rolls_out else 0):
        lent += Memory(gradients=held.gradient_bytes)
        if train.paused_state != "device":
            trained = held.weight_bytes - held.frozen * held.dtype.itemsize
            reference = held.trained * held.dtype.itemsize * (outline.has_reference and not is_critic)
            stays = layout.sends_from_weights and not is_critic
            paused = held.paused(train.model_copy(update={"paused_state": "host"}), has_reference=False).host
            lent += Memory(trained * (not stays) + reference, optimizer=paused - trained)
    return lent


def plan_passes(outline: Outline, devices: Devices, untaken: Counter[Place]) -> list[RankPass]:
    """All ranks take the smallest of their budgets. What is `untaken` still looks free to them."""
    ranks, costs = ranks_of(outline), [load.cost for load in outline.loads]
    neighbours = Counter(slot.place for slot, _ in ranks)
    free = [(devices.free_bytes(slot) + untaken[slot.place]) // neighbours[slot.place] for slot, _ in ranks]
    budgets = [costs[stage].budget(outline.train, own) for (_, stage), own in zip(ranks, free, strict=True)]
    budget = Budget(*map(min, zip(*budgets, strict=True)))
    largest = [largest_pass(outline, cost, budget) for cost in costs]
    return [
        RankPass(slot, own, budget, largest[stage]) for (slot, stage), own in zip(ranks, free, strict=True)
    ]
