"""The driver's half of weights and an optimizer that lie on ranks. It holds no weight."""

import asyncio
import itertools
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import torch

from milepost.config import ModelConfig, TrainConfig
from milepost.errors import RankLost
from milepost.models.shard_files import FILE_BYTES
from milepost.runtime.calls import Call
from milepost.runtime.workers import Place, Slot
from milepost.trainers.protocol import Snapshot, Update
from milepost.trainers.rank_state import RankState
from milepost.trainers.ranks import Ranks
from milepost.trainers.snapshots import COPY_SHARE, Position, SavedState
from milepost.weights import Sender
from milepost.weights.shards import Spec

P = ParamSpec("P")
R = TypeVar("R")


class ShardedState(ABC):
    """A `Trainable` inside its `with` block. Once a rank is lost, every call raises RankLost."""

    def __init__(
        self, ranks: Ranks, slots: Sequence[Slot], model: ModelConfig, config: TrainConfig, dtype: torch.dtype
    ) -> None:
        """Each of the `ranks` serves a `RankState`."""
        self._ranks, self._slots, self._model, self._config, self.dtype = ranks, slots, model, config, dtype
        self._updates, self._snapshots = 0, itertools.count()

    @abstractmethod
    def _load(self) -> Sequence[Spec]:
        """Has the ranks load the network, and returns the specs of what they will send."""

    @abstractmethod
    def _state_bytes(self) -> int:
        """Of a whole snapshot."""

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            ranks = stack.enter_context(self._ranks)
            places = [worker.place for worker in ranks.workers]
            (port,) = ranks.submit([Call(RankState.open_store, (places[0].address,))]).result()
            ranks.submit(
                [Call(RankState.join, (self._model, n, places, port)) for n in range(len(places))]
            ).result()
            self.source = _Source(ranks, places, self._config.replicas, self._load())
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._ranks.__exit__()

    def step(self, denominator: float) -> Update:
        update: Update = self._ranks.each(RankState.step, denominator)[0]
        self._updates += update.applied
        return update

    def release_memory(self) -> None:
        self._ranks.each(RankState.release_memory)

    @property
    def lent_bytes(self) -> int:
        each: list[int] = self._ranks.each(RankState.lent_bytes)
        return min(each)

    def sleep(self) -> None:
        self._ranks.each(RankState.sleep)

    def wake(self) -> None:
        self._ranks.each(RankState.wake)

    def position(self) -> Position:
        return Position(self._updates, 0, 0, self.dtype)

    def can_copy_state(self) -> bool:
        if self._config.optimizer_state == "disk":
            return False
        size = self._state_bytes()
        most_each = size / len(self._slots) + FILE_BYTES  # Ranks take whole files.
        ranks_at = Counter(place.address for place in self.source.places)
        hosts = {
            place.address: slot.host for place, slot in zip(self.source.places, self._slots, strict=True)
        }
        try:
            return all(
                min(size, ranks_at[address] * most_each) <= COPY_SHARE * host.free_bytes(None)
                for address, host in hosts.items()
            )
        except OSError:  # Its ranks have gone with it, which the next call will explain.
            return False

    def snapshot(self, *, whole_state: bool, copy: bool) -> Snapshot:
        number = next(self._snapshots)
        nbytes = self._ranks.each(RankState.take_snapshot, number, whole_state, copy)[0]
        snapshot = _Snapshot(self._ranks, number, copy, nbytes, torch.float32 if whole_state else self.dtype)
        weakref.finalize(snapshot, _drop, self._ranks, number)
        return snapshot

    def restore(self, saved: SavedState) -> None:
        self._ranks.each(RankState.restore, saved)
        self._updates = saved.position.updates


@dataclass(frozen=True)
class _Source:
    _ranks: Ranks
    places: Sequence[Place]
    replicas: int
    specs: Sequence[Spec]

    async def on_ranks(
        self, work: Callable[Concatenate[Sender, P], R], *arguments: P.args, **keywords: P.kwargs
    ) -> list[R]:
        results = self._ranks.submit([Call(RankState.send, (work, arguments, keywords))] * len(self.places))
        return await asyncio.shield(asyncio.wrap_future(results))


@dataclass(frozen=True)
class _Snapshot:
    _ranks: Ranks
    _number: int
    _is_copy: bool
    nbytes: int
    dtype: torch.dtype

    def write(self, folder: Path) -> dict[Path, str]:
        results: list[Any] = self._ranks.each(
            RankState.write_snapshot, self._number, folder, aside=self._is_copy
        )
        if failures := [result for result in results if isinstance(result, str)]:
            raise OSError(failures[0])
        return {path: digest for hashes in results for path, digest in hashes.items()}


def _drop(ranks: Ranks, number: int) -> None:
    """A snapshot that was never written would keep its host memory."""
    with suppress(RankLost):
        ranks.submit([Call(RankState.drop_snapshot, (number,), aside=True)] * len(ranks.workers))
