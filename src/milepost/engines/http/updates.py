"""Gives a served engine new weights, and has it prove that it holds them before it samples again.

All that can be read and checked while it goes on sampling is. Whatever blocks runs off the event loop.
"""

import asyncio
import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch
from safetensors import SafetensorError
from torch import Tensor

from milepost.engines.http.loading import ServedModel
from milepost.errors import InputError
from milepost.hardware import make_current
from milepost.models import Pretrained
from milepost.models.lora.peft import read_adapter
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


class Updater:
    """Takes one call at a time, to its end. An update returns the seconds for which the engine stood still.

    After a TransportError the engine samples from its old weights if it had not stopped, and else from none.
    """

    def __init__(self, model: ServedModel) -> None:
        self._model, self._engine = model, model.engine
        self._receiver, self._inlet = Receiver(), Inlet(model.decoder.device)
        self._mirror: Mirror | None = None
        self._stopped_at: float | None = None
        self._thread = ThreadPoolExecutor(1, "weights", make_current, (model.decoder.device,))
        if model.decoder.device.type == "cuda":  # Or its kernel would be compiled in the first pause.
            checksums([("", torch.zeros(1, device=model.decoder.device))])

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
        self._stop(version)
        await self._aside(copy)
        return await self._resume(version, pieces, rows)

    async def _receive(
        self, version: int, group_name: str, buckets: Sequence[Sequence[Spec]], ranks: Sequence[int] | None
    ) -> list[Tensor]:
        try:
            self._check_version(version)
            rows = await self._aside(self._rows_for, [part for bucket in buckets for part in bucket])
            receive = await self._aside(self._inlet.receiving, group_name, buckets, ranks, rows)
            self._stop(version)
            await self._aside(receive)
        except TransportError:
            await self.leave(group_name)  # Or the senders would go on waiting for us.
            raise
        return rows

    def _check_version(self, version: int) -> None:
        if not self._engine.version < version <= _MAX_VERSION:
            raise TransportError(f"the version must be from {self._engine.version + 1} to {_MAX_VERSION}")

    def _stop(self, version: int) -> None:
        self._stopped_at = self._stopped_at or time.perf_counter()
        self._engine.begin_update(version)

    async def _resume(self, version: int, pieces: Sequence[Piece], rows: Sequence[Tensor]) -> float:
        await self._aside(prove, pieces, rows)
        self._engine.end_update(version)
        assert self._stopped_at
        paused_s, self._stopped_at = time.perf_counter() - self._stopped_at, None
        return paused_s

    async def _aside(self, work: Callable[P, R], *arguments: P.args, **keywords: P.kwargs) -> R:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments, **keywords))

    def _rows_for(self, parts: Sequence[Spec]) -> list[Tensor]:
        return rows_for(parts, self._model.decoder.published_weights())

    def _read_parcels(self, parcels: Sequence[Parcel]) -> _Read:
        received = self._receiver.receive(parcels)
        return [entry for entry, _ in received], [shard for _, shard in received]

    def _read_delta(self, version: int, folder: Path) -> _Read:
        try:
            mirror = self._mirror = self._mirror or Mirror(self._model.pretrained)
        except OSError as error:
            raise TransportError(f"the engine has no folder for its copy: {error}. Set TMPDIR.") from error
        mirror.advance(folder, version)
        return mirror.pieces, rows_for(mirror.pieces, dict(mirror.weights()))

    def _read_folder(self, folder: str) -> _Read:
        """As at the engine's start, the files may be in any precision."""
        if not os.path.isdir(folder):  # Any other name would be looked up on the hub.
            raise TransportError(f"model_path: {folder} is not a folder on the server's machine")
        if self._model.architecture.adapter:
            return _read_factors(Path(folder), self._model.decoder.dtype)
        served, ours = self._model.decoder, self._model.pretrained.architecture
        try:
            pretrained = Pretrained(folder, self._model.pretrained.trusts_code, vision=ours.vision)
            # Weights of the right shapes would load under another RoPE too, and be a different model.
            theirs, keys = pretrained.architecture, [f.name for f in dataclasses.fields(ours) if f.compare]
            if differences := [key for key in keys if getattr(theirs, key, None) != getattr(ours, key)]:
                raise TransportError(f"{folder} differs from the served model in {', '.join(differences)}")
            _check_tower(pretrained.tower_weights, self._model.pretrained.tower_weights, served.dtype)
            staged = pretrained.build(served.architecture, served.kernels, served.dtype, torch.device("cpu"))
        except (InputError, OSError) as error:
            raise TransportError(str(error)) from error
        shards = [Shard(name, 0, tensor) for name, tensor in staged.named_weights().items()]
        return pieces_of(shards), [shard.tensor for shard in shards]


def _read_factors(folder: Path, dtype: torch.dtype) -> _Read:
    try:
        shards = [Shard(name, 0, factor.to(dtype)) for name, factor in read_adapter(folder).items()]
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise TransportError(f"{folder} holds no adapter that can be read: {error}") from error
    return pieces_of(shards), [shard.tensor for shard in shards]


def _check_tower(new: Mapping[str, Tensor], served: Mapping[str, Tensor], dtype: torch.dtype) -> None:
    for name, weight in served.items():
        if name in new and not torch.equal(new[name].to(dtype), weight.to(dtype)):
            raise TransportError(f"its {name} differs, and a vision tower is never updated. Serve it anew")
