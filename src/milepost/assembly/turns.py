"""Engines and trainers that hand one device's memory to each other. Each call may be repeated."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Self

from milepost.engines.fleet import EmbeddedFleet, Fleet
from milepost.errors import RunError
from milepost.trainers import Trainable


@dataclass(frozen=True)
class Turns:
    """Enter it before the fleet. It begins with the engines' turn, and ends with the trainers'."""

    fleet: Fleet
    trainers: Sequence[Trainable]
    thread: Executor

    async def __aenter__(self) -> Self:
        await self._on_trainers(lambda trainer: trainer.sleep())
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(RunError) if error_type else nullcontext():  # The first failure matters more.
            # Any other has gone, but for attached servers, and the trainers were loaded beside those.
            if isinstance(self.fleet, EmbeddedFleet):
                await self.fleet.sleep()
            await self._on_trainers(lambda trainer: trainer.wake())

    async def to_trainers(self) -> None:
        await self.fleet.sleep()
        await self._on_trainers(lambda trainer: trainer.wake())

    async def to_engines(self) -> None:
        await self._on_trainers(lambda trainer: trainer.sleep())
        await self.fleet.wake()

    async def make_room_to_receive(self) -> None:
        await self._on_trainers(lambda trainer: trainer.release_memory())

    async def _on_trainers(self, work: Callable[[Trainable], None]) -> None:
        for trainer in self.trainers:
            await asyncio.wrap_future(self.thread.submit(work, trainer))
