"""Fills the devices in the order that a run does: trainers, teachers, engines, and last micro-batches."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from milepost.assembly.layout import PROCESS_BYTES
from milepost.assembly.outline import Outline
from milepost.assembly.rank_memory import Memory, rank_state
from milepost.models import Architecture
from milepost.models.architecture import DecoderArchitecture
from milepost.planning.checks import Check, check_fit
from milepost.planning.devices import Devices
from milepost.planning.engines import Engine, size_engines
from milepost.planning.machines import Machines
from milepost.planning.ranks import RankPass, lent_by, plan_passes, ranks_of
from milepost.planning.storage import Storage, plan_storage
from milepost.runtime.workers import Place


@dataclass(frozen=True)
class Forecast:
    outlines: Mapping[str, Outline]
    """By adapter, or else one with no name."""
    machines: Machines
    devices: Devices
    engines: Sequence[Engine]
    micro_batches: RankPass
    """Of the first rank."""
    storage: Storage
    checks: Sequence[Check]

    @property
    def first(self) -> Outline:
        """For what all adapters have in common."""
        return next(iter(self.outlines.values()))

    @property
    def lacking_bytes(self) -> int:
        return sum(check.lacking_bytes for check in self.checks)

    @property
    def fits(self) -> bool:
        return not self.lacking_bytes


def forecast(named: Mapping[str, Outline], teachers: Sequence[Architecture], machines: Machines) -> Forecast:
    outlines, devices = list(named.values()), Devices(machines.device_bytes)
    layout, stages = outlines[0].layout, range(len(outlines[0].loads))

    lent = [lent_by(outlines[0], stage) for stage in stages]
    states = [rank_state(outlines, stage) + Memory(other=PROCESS_BYTES) for stage in stages]
    for slot, stage in ranks_of(outlines[0]):
        role = f"stage {stage + 1}" if len(stages) > 1 else "trainer"
        devices.claim(slot, states[stage], states[stage] - lent[stage], role)
    for teacher in teachers:
        weights = Memory(teacher.parameters * layout.dtype.itemsize)
        devices.claim(layout.trainer[0], weights, weights, "teacher")

    engines = size_engines(outlines, min(memory.total for memory in lent), devices.free_bytes)
    untaken = _claim_for_engines(engines, outlines[0], devices)

    # Adapters take turns, so only one has a pass under way.
    passes = [plan_passes(outline, devices, untaken) for outline in outlines]
    dearest = [max(of_rank, key=lambda own: own.largest.nbytes) for of_rank in zip(*passes, strict=True)]
    for own in dearest:
        devices.claim(own.slot, Memory(activations=own.largest.nbytes), Memory())

    storage = plan_storage(outlines)
    checks = list(check_fit(devices, [own for each in passes for own in each], engines, storage, machines))
    return Forecast(named, machines, devices, engines, dearest[0], storage, checks)


def _claim_for_engines(engines: Sequence[Engine], outline: Outline, devices: Devices) -> Counter[Place]:
    """Returns what will still look free when micro-batches are sized."""
    layout, untaken = outline.layout, Counter[Place]()
    for engine in engines:
        is_rollout = engine.site is layout.rollout
        training = replace(engine.memory, cache=0) if layout.take_turns and is_rollout else engine.memory
        devices.claim(engine.slot, training, engine.memory, "engine" if is_rollout else "evaluation engine")
        if not engine.is_sglang and not isinstance(outline.shape, DecoderArchitecture):
            untaken[engine.slot.place] += training.cache  # transformers' modules take theirs as they go.
    staging = Memory(other=layout.staging_bytes(outline.weight_bytes))
    for slot in layout.trainer:
        devices.claim(slot, staging, staging)
    return untaken
