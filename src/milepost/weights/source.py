"""The trainer as transports see it. They run their sending on its ranks, so no weight passes the driver."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from milepost import hardware
from milepost.models import NamedWeights
from milepost.models.quantisation.plan import Quantisation
from milepost.runtime.machine import Machine
from milepost.runtime.workers import LOOPBACK, Place, Slot
from milepost.weights.packed import PackedWeights
from milepost.weights.shards import RankWeights, Spec, WholeWeights

P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class Sender:
    """What a transport's work is given on each rank."""

    weights: RankWeights
    rank: int = 0
    address: str = LOOPBACK
    """Where engines can reach this rank."""
    kept: dict[str, Any] = field(default_factory=dict)
    """What transports keep here from one call to the next, each under keys of its own."""


class Source(Protocol):
    @property
    def places(self) -> Sequence[Place]:
        """Each rank's."""

    @property
    def replicas(self) -> int:
        """The ranks fall into so many equal runs, each of which holds all the weights."""

    @property
    def specs(self) -> Sequence[Spec]: ...

    async def on_ranks(
        self, work: Callable[Concatenate[Sender, P], R], *arguments: P.args, **keywords: P.kwargs
    ) -> list[R]:
        """Runs a `remote` function on all ranks at once. Calls take turns, in the order they were made.

        The arguments and results must be what `runtime.messages` can carry. What `work` raises ends the run,
        so it returns a failure that can be retried. If the caller is cancelled, the work still goes on.
        """


class LocalSource:
    """Tensors in this process. Each call sees their values as they then are."""

    replicas = 1

    def __init__(self, weights: NamedWeights, packing: Quantisation | None = None) -> None:
        whole: RankWeights = WholeWeights(weights)
        whole = PackedWeights(whole, packing) if packing else whole
        self._sender, self.specs = Sender(whole), whole.specs
        self.places = [Slot(Machine(), (whole.device.index,) if whole.device.type == "cuda" else ()).place]
        self._thread = ThreadPoolExecutor(1, "weights", hardware.make_current, (whole.device,))

    def tensors(self) -> NamedWeights:
        return ((name, tensor) for name, _, tensor in self._sender.weights.shards())

    async def on_ranks(
        self, work: Callable[Concatenate[Sender, P], R], *arguments: P.args, **keywords: P.kwargs
    ) -> list[R]:
        job = self._thread.submit(partial(work, self._sender, *arguments, **keywords))
        return [await asyncio.shield(asyncio.wrap_future(job))]
