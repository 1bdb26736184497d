"""An engine's server, from its start until it is lost or no longer needed."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any, Self, TypeVar

from milepost.engines.protocol import EngineLost
from milepost.engines.router import Room
from milepost.runtime.waiting import cancel_all, within_ticks
from milepost.runtime.workers import Launch, Slot, Worker

T = TypeVar("T")
START_TIMEOUT_S = 1800
_TICK_S = 0.25
_EXIT_GRACE_S = 0.5


class WatchedEngine(ABC):
    """Lives inside its `async with` block. Once it is lost, its calls raise EngineLost.

    A subclass is also the `Destination` of the transports that can reach it.
    """

    client: Any
    """What takes its requests: for a language model, a `Generator`."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._watchdog: asyncio.Task[None] | None = None
        self._workers: list[tuple[Worker, Launch]] = []

    @abstractmethod
    async def _open(self) -> None:
        """Launches or finds the server, without waiting for it, and makes `client`."""

    @abstractmethod
    async def _close(self) -> None:
        """Makes pending and later calls raise EngineLost. It may be called again, or after `_open` failed."""

    @abstractmethod
    async def _check_health(self) -> None:
        """Raises EngineLost if the server has failed. The first call lasts until it has started."""

    @abstractmethod
    async def room(self) -> Room:
        """Waits until the server has started. Raises InputError if it can be of no use to this run."""

    @abstractmethod
    async def sleep(self) -> None:
        """Gives up the cache's memory. Weights can still be updated."""

    @abstractmethod
    async def wake(self) -> None:
        """Does nothing unless it sleeps."""

    async def __aenter__(self) -> Self:
        try:
            await self._open()
        except BaseException:
            await self.__aexit__()
            raise
        self._watchdog = asyncio.create_task(self._watch())
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            await cancel_all([self._watchdog] if self._watchdog else [])
            await self._close()
        finally:
            await asyncio.shield(asyncio.gather(*(asyncio.to_thread(w.end) for w, _ in self._workers)))

    @property
    def is_lost(self) -> bool:
        return self._lost.done()

    def give_up(self, reason: str) -> None:
        if not self._lost.done():
            self._lost.set_result(reason)

    async def loss(self) -> str:
        """Waits until the engine is lost, and says how."""
        reason = await asyncio.shield(self._lost)
        if not self._workers:
            return reason
        # A broken connection is noticed a moment before the exit that explains it.
        await asyncio.sleep(0 if any(worker.has_ended() for worker, _ in self._workers) else _EXIT_GRACE_S)
        worker, launch = next((pair for pair in self._workers if pair[0].has_ended()), self._workers[0])
        if worker.has_ended():
            reason = f"its process ended with {await asyncio.to_thread(worker.end)}"
        words = await asyncio.to_thread(worker.last_words)
        return f"{reason}. The end of {launch.log}:\n{words}" if words else reason

    async def within(self, call: Coroutine[Any, Any, T], failing: str, timeout_s: float | None = None) -> T:
        """An engine whose update hangs still answers health checks, so such calls are timed too."""
        timeout_s = timeout_s or self._timeout_s
        task = asyncio.create_task(call)
        try:
            in_time = await within_ticks(timeout_s, [task, self._lost])
            if self._lost.done():
                raise EngineLost(self._lost.result())
            if not in_time:
                raise EngineLost(f"it {failing} for {timeout_s:g} s")
            return task.result()
        finally:
            await cancel_all([task])

    async def _launch(self, slot: Slot, launch: Launch) -> Worker:
        """The worker ends with this engine, and its end is the engine's loss."""

        def launch_and_note() -> Worker:
            self._workers.append((worker := slot.launch(launch), launch))
            return worker

        launching = asyncio.ensure_future(asyncio.to_thread(launch_and_note))
        try:
            return await asyncio.shield(launching)
        except OSError as error:
            raise EngineLost(f"it could not be launched: {error}") from error
        except asyncio.CancelledError:
            slot.host.stop_waiting()
            await asyncio.gather(launching, return_exceptions=True)  # Or nobody would end it.
            raise

    async def _watch(self) -> None:
        exits = asyncio.create_task(self._watch_for_exits())
        try:
            await self.within(self._check_health(), "was loading", START_TIMEOUT_S)
            while True:
                await asyncio.wait([self._lost], timeout=_TICK_S)
                await self.within(self._check_health(), "answered no health check")
        except EngineLost as error:
            self.give_up(str(error))
            await self._close()
        finally:
            await cancel_all([exits])

    async def _watch_for_exits(self) -> None:
        while not any(worker.has_ended() for worker, _ in self._workers):
            await asyncio.sleep(_TICK_S)
        self.give_up("its process ended")
