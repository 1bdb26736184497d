"""Gives a served engine new weights, and has it prove that it holds them before it samples again.

All that can be read and checked while it goes on sampling is. Whatever blocks runs off the event loop.
"""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from milepost.hardware import make_current
from milepost.models.network import NamedWeights, Network
from milepost.weights import Parcel, TransportError, checksums
from milepost.weights.delta import Mirror
from milepost.weights.groups import UpdateGroup
from milepost.weights.inlet import Inlet, copying
from milepost.weights.p2p import Arrival
from milepost.weights.parcels import Receiver
from milepost.weights.pieces import pieces_of
from milepost.weights.proof import prove, rows_for
from milepost.weights.shards import Piece, Shard, Spec

P = ParamSpec("P")
R = TypeVar("R")
_MAX_VERSION = 2**31 - 1
_Read = tuple[Sequence[Piece], Sequence[Tensor]]


class Versioned(Protocol):
    @property
    def version(self) -> int: ...

    @property
    def updating(self) -> bool: ...

    def end_update(self, version: int) -> None: ...


class Served(Protocol):
    """An engine of any kind, with the network that it samples from."""

    @property
    def engine(self) -> Versioned: ...

    @property
    def network(self) -> Network: ...

    async def stop(self, version: int) -> None:
        """From its return until the engine's `end_update`, nothing reads the weights."""

    def read_folder(self, folder: Path) -> NamedWeights:
        """The published weights, in the network's dtypes. Raises TransportError."""

    def open_mirror(self) -> Mirror: ...


class Updater:
    """Takes one call at a time, to its end. An update returns the seconds for which the engine stood still.

    After a TransportError the engine samples from its old weights if it had not stopped, and else from none.
    """

    def __init__(self, model: Served) -> None:
        self._model, self._engine = model, model.engine
        self._receiver, self._inlet = Receiver(), Inlet(model.network.device)
        self._mirror: Mirror | None = None
        self._stopped_at: float | None = None
        self._thread = ThreadPoolExecutor(1, "weights", make_current, (model.network.device,))
        if model.network.device.type == "cuda":  # Or its kernel would be compiled in the first pause.
            checksums([("", torch.zeros(1, device=model.network.device))])

    async def from_parcels(self, parcels: Sequence[Parcel]) -> float:
        return await self._copy_in(parcels[0].version, partial(self._read_parcels, parcels))

    async def from_folder(self, version: int, folder: str) -> float:
        return await self._copy_in(version, partial(self._read_folder, folder))

    async def from_delta(self, version: int, folder: Path) -> float:
        return await self._copy_in(version, partial(self._read_delta, version, folder))

    async def join(self, group: UpdateGroup, rank: int, address: str, timeout_s: float) -> None:
        await self._aside(self._inlet.join, group, rank, address, timeout_s)

    async def leave(self, group_name: str) -> None:
        await self._aside(self._inlet.leave, group_name)

    async def from_peers(self, version: int, group_name: str, arrivals: Sequence[Arrival]) -> float:
        buckets, ranks = [arrival.pieces for arrival in arrivals], [arrival.rank for arrival in arrivals]
        rows = await self._receive(version, group_name, buckets, ranks)
        return await self._resume(version, [piece for bucket in buckets for piece in bucket], rows)

    async def receive_broadcast(
        self, version: int, group_name: str, buckets: Sequence[Sequence[Spec]]
    ) -> None:
        await self._receive(version, group_name, buckets, None)

    async def commit(self, version: int, pieces: Sequence[Piece]) -> float:
        self._check_version(version)
        if self._stopped_at is None:
            raise TransportError("no broadcast has been received")
        return await self._resume(version, pieces, await self._aside(self._rows_for, pieces))

    async def close(self) -> None:
        await self._aside(self._inlet.close)
        await self._aside(self._receiver.close)
        if self._mirror:
            await self._aside(self._mirror.close)
        self._thread.shutdown()

    async def _copy_in(self, version: int, read: Callable[[], _Read]) -> float:
        self._check_version(version)
        pieces, shards = await self._aside(read)
        rows = await self._aside(self._rows_for, pieces)
        copy = copying(shards, rows)
        await self._stop(version)
        await self._aside(copy)
        return await self._resume(version, pieces, rows)

    async def _receive(
        self, version: int, group_name: str, buckets: Sequence[Sequence[Spec]], ranks: Sequence[int] | None
    ) -> list[Tensor]:
        try:
            self._check_version(version)
            rows = await self._aside(self._rows_for, [part for bucket in buckets for part in bucket])
            receive = await self._aside(self._inlet.receiving, group_name, buckets, ranks, rows)
            await self._stop(version)
            await self._aside(receive)
        except TransportError:
            await self.leave(group_name)  # Or the senders would go on waiting for us.
            raise
        return rows

    def _check_version(self, version: int) -> None:
        if not self._engine.version < version <= _MAX_VERSION:
            raise TransportError(f"the version must be from {self._engine.version + 1} to {_MAX_VERSION}")

    async def _stop(self, version: int) -> None:
        self._stopped_at = self._stopped_at or time.perf_counter()
        await self._model.stop(version)

    async def _resume(self, version: int, pieces: Sequence[Piece], rows: Sequence[Tensor]) -> float:
        await self._aside(prove, pieces, rows)
        self._engine.end_update(version)
        assert self._stopped_at
        paused_s, self._stopped_at = time.perf_counter() - self._stopped_at, None
        return paused_s

    async def _aside(self, work: Callable[P, R], *arguments: P.args, **keywords: P.kwargs) -> R:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments, **keywords))

    def _rows_for(self, parts: Sequence[Spec]) -> list[Tensor]:
        return rows_for(parts, self._model.network.published_weights())

    def _read_parcels(self, parcels: Sequence[Parcel]) -> _Read:
        received = self._receiver.receive(parcels)
        return [entry for entry, _ in received], [shard for _, shard in received]

    def _read_delta(self, version: int, folder: Path) -> _Read:
        try:
            mirror = self._mirror = self._mirror or self._model.open_mirror()
        except OSError as error:
            raise TransportError(f"the engine has no folder for its copy: {error}. Set TMPDIR.") from error
        mirror.advance(folder, version)
        return mirror.pieces, rows_for(mirror.pieces, dict(mirror.weights()))

    def _read_folder(self, folder: str) -> _Read:
        if not os.path.isdir(folder):  # Any other name would be looked up on the hub.
            raise TransportError(f"model_path: {folder} is not a folder on the server's machine")
        shards = [Shard(name, 0, tensor) for name, tensor in self._model.read_folder(Path(folder))]
        return pieces_of(shards), [shard.tensor for shard in shards]
