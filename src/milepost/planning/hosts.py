"""Places a run as it would place itself, on hosts that do not exist."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from milepost.assembly import placement
from milepost.assembly.layout import Layout
from milepost.config import Config
from milepost.errors import InputError
from milepost.models import Architecture
from milepost.planning.machines import Machines
from milepost.runtime.machine import Machine
from milepost.runtime.workers import LOOPBACK, Host, Need, Place, Slot
from milepost.weights import TransportName, transport_is_available

_WEIGHT_SHARE = 0.75
"""An attached server is taken to have the fewest GPUs, by powers of two, that its weights fill no further."""


class _PlannedHost(Machine):
    """Idle, and never asked to launch anything."""

    def __init__(self, address: str, gpus: range, machines: Machines) -> None:
        super().__init__()
        self.place, self._bytes = Place(address, tuple(map(str, gpus))), machines.device_bytes

    def free_bytes(self, gpu: int | None) -> int:
        return self._bytes


class _PlannedCluster:
    """It packs its machines as Ray is asked to, with the widest hosts first."""

    def __init__(self, machines: Machines) -> None:
        self._machines, self.has_gpus = machines, bool(machines.gpus)
        self._taken: list[int] = []
        """Of each machine's GPUs."""

    def reserve(self, needs: Mapping[str, Need]) -> dict[str, list[Host]]:
        widest_first = sorted(needs.items(), key=lambda item: -item[1].gpus_each)
        return {role: [self._take(need) for _ in range(need.hosts)] for role, need in widest_first}

    def other_machines(self) -> list[Host]:
        return []

    def _take(self, need: Need) -> Host:
        if (spare := self._machines.gpus - need.gpus_each) < 0:
            raise InputError(
                f"sglang.args asks for {need.gpus_each} GPUs for each engine, but a machine has "
                f"{self._machines.gpus}. Lower its parallel sizes, raise --machine-gpus, or start the "
                "servers yourself and set sglang.urls."
            )
        if all(taken > spare for taken in self._taken):
            self._taken.append(0)
        number, first = next((n, taken) for n, taken in enumerate(self._taken) if taken <= spare)
        self._taken[number] += need.gpus_each
        return _PlannedHost(f"machine {number + 1}", range(first, self._taken[number]), self._machines)


def place(config: Config, shape: Architecture, machines: Machines) -> Layout:
    has_transport = partial(_has_transport, machines)
    if placement.cluster_address(config, has_trainer=True):
        placement.refuse_named_gpus(config)
        layout = placement.plan_on_cluster(config, _PlannedCluster(machines), has_transport, has_trainer=True)
    else:
        host = _PlannedHost(LOOPBACK, range(machines.gpus), machines)
        premises = placement.Premises(machines.device, machines.gpus, lambda _: host, has_transport)
        layout = placement.plan_on_machine(config, premises, has_trainer=True)
    return _with_attached_servers(placement.fit_to_model(layout, config, shape), config, shape, machines)


def _has_transport(machines: Machines, name: TransportName) -> bool:
    """A machine with GPUs is taken to run Linux."""
    return not (name == "cuda-ipc" and machines.is_amd) if machines.gpus else transport_is_available(name)


def _with_attached_servers(layout: Layout, config: Config, shape: Architecture, machines: Machines) -> Layout:
    """A run has no slots for them, but they need memory all the same."""
    if machines.server_gpus and not config.sglang.urls:
        raise InputError("--server-gpus is for the servers of sglang.urls, and there are none. Remove it.")
    if not (config.sglang.urls and config.rolls_out and machines.gpus):
        return layout
    fewest = shape.engine_bytes(layout.dtype) / (_WEIGHT_SHARE * machines.device_bytes)
    gpus = range(machines.server_gpus or min(2 ** max(0, math.ceil(math.log2(fewest))), 1024))
    hosts = (_PlannedHost(f"server {n + 1}", gpus, machines) for n in range(len(config.sglang.urls)))
    return replace(layout, rollout=replace(layout.rollout, slots=tuple(Slot(h, tuple(gpus)) for h in hosts)))
