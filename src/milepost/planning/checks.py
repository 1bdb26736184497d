"""What must hold for a run to fit."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from milepost.planning.devices import Devices, places_of
from milepost.planning.engines import Engine
from milepost.planning.machines import Machines
from milepost.planning.ranks import RankPass
from milepost.planning.storage import Storage
from milepost.runtime.workers import Place


class Check(NamedTuple):
    what: str
    lacking_bytes: int
    where: str
    """The place that lacks the most."""


def check_fit(
    devices: Devices,
    passes: Sequence[RankPass],
    engines: Sequence[Engine],
    storage: Storage,
    machines: Machines,
) -> Iterator[Check]:
    capacity = devices.capacity_bytes
    states = ((place, replace(device.training, activations=0, cache=0)) for place, device in devices.items())
    yield _check(
        "weights, gradients and optimizer", ((place, state.total - capacity) for place, state in states)
    )

    how = ", with recomputed layers" * any(own.largest.recomputes for own in passes)
    lacks = (  # A cache that grows as it is needed looks free to a rank, and may still overfill its device.
        (own.slot.place, max(own.largest.room_bytes - own.free_bytes, -devices.free_bytes(own.slot)))
        for own in passes
    )
    yield _check(f"micro-batches, and the longest episode in one{how}", lacks)

    if engines:
        lacks = (
            (place, max(engine.lacking_bytes, devices[place].sampling.total - capacity))
            for engine in engines
            for place in places_of(engine.slot)
        )
        yield _check("caches, and the longest episode in each", lacks)
    if machines.host_bytes is not None:
        yield _check("host memory", [("a trainer's machine", storage.host_bytes - machines.host_bytes)])


def _check(what: str, lacks: Iterable[tuple[Place | str, int]]) -> Check:
    where, most = max(lacks, key=lambda lack: lack[1])
    return Check(what, max(0, most), str(where))
