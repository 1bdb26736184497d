"""Gives a served engine new weights. They are read and checked in full while it goes on sampling."""

import asyncio
import dataclasses
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from milepost.engines.http.loading import ServedModel
from milepost.errors import InputError
from milepost.hardware import make_current
from milepost.models import Decoder, Pretrained
from milepost.models.decoder import pair_weights
from milepost.weights import Parcel, Receiver, TransportError

_MAX_VERSION = 2**31 - 1
Weights = list[tuple[str, Tensor]]


class UpdateRefused(Exception):
    """The engine's weights and version are as they were."""


class Updater:
    """Updates take turns. Each returns the seconds for which the engine was paused."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._receiver = Receiver()
        self._turn = asyncio.Lock()
        # One thread, so that a read whose caller has left is over before the next one begins.
        self._reader = ThreadPoolExecutor(1, initializer=make_current, initargs=(model.decoder.device,))

    async def from_parcel(self, parcel: Parcel) -> float:
        return await self._update(parcel.version, partial(self._receiver.receive, parcel))

    async def from_folder(self, version: int, folder: str) -> float:
        return await self._update(version, partial(self._read_folder, folder))

    async def _update(self, version: int, read: Callable[[], Weights]) -> float:
        engine = self._model.engine
        async with self._turn:
            if not engine.version < version <= _MAX_VERSION:
                raise UpdateRefused(f"the version must be from {engine.version + 1} to {_MAX_VERSION}")
            try:
                weights = await asyncio.get_running_loop().run_in_executor(self._reader, read)
            except (TransportError, InputError, OSError) as error:
                raise UpdateRefused(str(error)) from error
            _check_fit(weights, self._model.decoder)
            start = time.perf_counter()
            await engine.update_weights(version, weights)
            return time.perf_counter() - start

    def _read_folder(self, folder: str) -> Weights:
        if not os.path.isdir(folder):  # Any other name would be looked up on the hub.
            raise UpdateRefused(f"model_path: {folder} is not a folder on the server's machine")
        pretrained, served = Pretrained(folder), self._model.decoder
        # Weights of the right shapes would load under another RoPE too, and be a different model.
        theirs, ours = map(dataclasses.asdict, (pretrained.architecture, self._model.pretrained.architecture))
        if differences := [name for name in ours if theirs[name] != ours[name]]:
            raise UpdateRefused(f"{folder} differs from the served model in {', '.join(differences)}")
        staged = Decoder(served.architecture, served.kernels, served.dtype, torch.device("cpu"))
        pretrained.load_into(staged)
        return list(staged.named_weights().items())


def _check_fit(weights: Weights, model: Decoder) -> None:
    """The engine would find a misfit only halfway through, and then stop sampling."""
    try:
        list(pair_weights(weights, model.named_weights()))
    except ValueError as error:
        raise UpdateRefused(str(error)) from error
