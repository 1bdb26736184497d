"""A fleet of engine processes. One that dies or hangs is replaced, and given the current weights."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from milepost.engines.fleet import Fleet
from milepost.engines.process import EngineProcess
from milepost.engines.protocol import EngineLost
from milepost.engines.router import Room
from milepost.errors import RunError
from milepost.models import NamedWeights
from milepost.runtime.waiting import cancel_all
from milepost.weights import Parcel, Transport

_MAX_FAILED_RESTARTS = 3
_UPDATE_ATTEMPTS = 2


class SupervisedFleet(Fleet):
    """Entering waits for every engine, and raises RunError if one does not start."""

    def __init__(
        self,
        launchers: Sequence[Callable[[], EngineProcess]],
        transport: Transport,
        name: str,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(len(launchers))
        self._launchers, self._transport, self._name, self._warn = launchers, transport, name, warn
        self._processes: dict[int, EngineProcess] = {}
        self._supervisors: list[asyncio.Task[None]] = []
        self._retired = 0
        self._parcel: Parcel | None = None
        self._delivering = asyncio.Lock()
        """Held while engines read the parcel, which the next one overwrites."""
        self._publisher = ThreadPoolExecutor(1, "weights")

    async def __aenter__(self) -> Self:
        engines = range(len(self._launchers))
        self._supervisors = [asyncio.create_task(self._supervise(index)) for index in engines]
        try:
            await self.router.changes.until(lambda: len(self._processes) == len(engines))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await cancel_all(self._supervisors)
        self._publisher.shutdown()
        self._transport.close()

    async def update_weights(self, version: int, weights: NamedWeights) -> None:
        """Does not wait for an engine that is down. That one gets the weights before it gets any work."""
        self.router.changes.check()
        weights, loop = list(weights), asyncio.get_running_loop()
        async with self._delivering:
            self.pause_s, behind = 0.0, dict(self._processes)
            for _ in range(_UPDATE_ATTEMPTS):
                parcel = await loop.run_in_executor(self._publisher, self._publish, version, weights)
                replies = await asyncio.gather(*(self._deliver(*pair, parcel) for pair in behind.items()))
                refusals = {index: reply for index, reply in zip(behind, replies, strict=True) if reply}
                if not (behind := {index: behind[index] for index in refusals}):
                    return
                index, refusal = refusals.popitem()
                self._warn(f"{self._name} {index} refused version {version} of the weights: {refusal}")
        raise RunError(f"Version {version} of the weights did not arrive whole: {refusal}")

    def _publish(self, version: int, weights: NamedWeights) -> Parcel:
        """The parcel is noted on this thread, because the old one is void even if the caller has left."""
        self._parcel = self._transport.publish(version, weights)
        return self._parcel

    async def _deliver(self, index: int, process: EngineProcess, parcel: Parcel) -> str | None:
        """Why the engine refused the parcel, if it did."""
        try:
            pause_s = await process.send_weights(parcel)
            self.pause_s = max(self.pause_s, pause_s)
        except EngineLost as error:
            self._lose(index, error)
        except ValueError as error:
            return str(error)
        return None

    def _lose(self, engine: int, error: EngineLost) -> None:
        self.router.close(engine)
        self._processes[engine].give_up(str(error))

    async def _supervise(self, index: int) -> None:
        label, failed_starts = f"{self._name} {index}", 0
        try:
            while failed_starts < _MAX_FAILED_RESTARTS:
                async with self._launchers[index]() as process:
                    failed_starts = 0 if await self._bring_up(index, process) else failed_starts + 1
                    reason = await process.loss()
                    self.router.close(index)
                if index not in self._processes:
                    raise RunError(f"{label.capitalize()} did not start: {reason}")
                if failed_starts < _MAX_FAILED_RESTARTS:
                    self.restarts += 1
                    self._warn(f"{label} is being restarted, because {reason}")
            self._retired += 1
            verdict = f"failed to restart {failed_starts} times. The last time, {reason}"
            if self._retired == len(self._launchers):
                raise RunError(f"No {self._name} is left. Number {index} {verdict}")
            self._warn(f"the run goes on without {label}, which {verdict}")
        except Exception as error:
            self.router.changes.fail(error)

    async def _bring_up(self, index: int, process: EngineProcess) -> bool:
        try:
            info = await process.client.info()
            async with self._delivering:
                if self._parcel:
                    await process.send_weights(self._parcel)
                self._processes[index], self._engines[index] = process, process.client
                self.router.open(index, Room(info.max_running_requests, info.cache_tokens))
        except (EngineLost, ValueError) as error:
            process.give_up(str(error))
            return False
        return True
