"""A fleet of engine servers. One that dies or hangs is replaced, and given the current weights."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from milepost.engines.fleet import Fleet
from milepost.engines.protocol import EngineLost
from milepost.engines.router import Room
from milepost.engines.watched import WatchedEngine
from milepost.errors import InputError, RunError
from milepost.runtime.calls import ping
from milepost.runtime.waiting import cancel_all
from milepost.weights import Delivery, FolderDelivery, Source, Transport

_MAX_FAILED_RESTARTS = 3
_UPDATE_ATTEMPTS = 2


class SupervisedFleet(Fleet):
    """Entering waits for every engine, and raises RunError if one does not start."""

    def __init__(
        self,
        launchers: Sequence[Callable[[], WatchedEngine]],
        transport: Transport | None,
        name: str,
        warn: Callable[[str], None],
    ) -> None:
        """Without a transport, its weights come from `load_folder` alone."""
        super().__init__(len(launchers))
        self._launchers, self._transport, self._name, self._warn = launchers, transport, name, warn
        self._supervisors: list[asyncio.Task[None]] = []
        self._starting: set[int] = set()
        self._servers: dict[int, WatchedEngine] = {}
        """Those that have started, and are not known to be lost."""
        self._newcomers: dict[int, Room] = {}
        """Those among them that get no work until they have the current weights."""
        self._retired = 0
        self._has_updated = self._asleep = False
        self._delivery: Delivery | None = None
        """Of the current weights, while it can be sent."""
        self._source: Source | None = None
        self._delivering = asyncio.Lock()
        self.belongings = ExitStack()
        """What must last as long as its engines do."""

    async def __aenter__(self) -> Self:
        engines = range(len(self._launchers))
        self._supervisors = [asyncio.create_task(self._supervise(index)) for index in engines]
        try:
            await self.router.changes.until(lambda: len(self._engines) == len(engines))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        with self.belongings:
            await cancel_all(self._supervisors)
            if self._transport:
                await self._transport.close()

    async def update_weights(self, version: int, source: Source) -> None:
        """Does not wait for an engine that is down. That one gets the weights before it gets any work."""
        transport = self._transport
        assert transport
        self._source = source
        await self._update(version, lambda: transport.publish(version, source))

    async def load_folder(self, version: int, folder: Path) -> None:
        async def publish() -> Delivery:
            return FolderDelivery(version, folder)

        await self._update(version, publish)

    async def release_weights(self) -> None:
        async with self._delivering:
            if self._delivery and self._delivery.borrows_weights:
                self._delivery = None

    async def stalled(self) -> None:
        await self.router.changes.until(
            lambda: (
                self._has_updated and not self._delivery and 0 < len(self._newcomers) == len(self._servers)
            )
        )

    async def sleep(self) -> None:
        self._asleep = True
        await self.router.changes.until(lambda: not self._starting)  # Each is about to take its memory.
        await self._on_all(lambda server: server.sleep())

    async def wake(self) -> None:
        await self._on_all(lambda server: server.wake())
        self._asleep = False
        self.router.changes.notify()

    async def _update(self, version: int, publish: Callable[[], Awaitable[Delivery]]) -> None:
        self.router.changes.check()
        async with self._delivering:
            self.pause_s, self._has_updated, behind, attempts = 0.0, True, dict(self._servers), 0
            while attempts < _UPDATE_ATTEMPTS:
                self._delivery = None
                self._delivery = await publish()
                refusals = await self._deliver(self._delivery, behind)
                # An engine that dies takes its update group with it, which says nothing against the others.
                attempts += not any(server.is_lost for server in behind.values())
                if not (behind := {index: behind[index] for index in refusals}):
                    return
                index, refusal = refusals.popitem()
                self._warn(f"{self._name} {index} refused version {version} of the weights: {refusal}")
        raise RunError(f"Version {version} of the weights did not arrive whole: {refusal}")

    async def _deliver(self, delivery: Delivery, servers: dict[int, WatchedEngine]) -> dict[int, str]:
        """Why each engine that refused did so."""
        refusals = {}
        outcomes = await delivery.send(list(servers.values()))
        for (index, server), outcome in zip(servers.items(), outcomes, strict=True):
            if isinstance(outcome, EngineLost) or server.is_lost:
                self._give_up(index, server, str(outcome))
            elif isinstance(outcome, ValueError):
                refusals[index] = str(outcome)
            elif isinstance(outcome, Exception):
                raise outcome
            else:
                self.pause_s = max(self.pause_s, outcome)
                if index in self._newcomers:
                    await self._admit(index, server)
        return refusals

    async def _on_all(self, act: Callable[[WatchedEngine], Awaitable[None]]) -> None:
        async def attempt(index: int, server: WatchedEngine) -> None:
            try:
                await act(server)
            except (EngineLost, ValueError) as error:
                self._give_up(index, server, str(error))

        await asyncio.gather(*(attempt(*pair) for pair in self._servers.items()))

    async def _admit(self, index: int, server: WatchedEngine) -> None:
        """It holds the current weights, and gets work from now on."""
        self._engines[index] = server.client
        self.router.open(index, self._newcomers.pop(index))

    def _lose(self, engine: int, error: EngineLost) -> None:
        server = self._servers.get(engine)
        if server and server.client is self._engines[engine]:
            self._give_up(engine, server, str(error))

    def _give_up(self, index: int, server: WatchedEngine, reason: str) -> None:
        server.give_up(reason)
        if self._servers.get(index) is server:
            del self._servers[index]
            self._newcomers.pop(index, None)
            self.router.close(index)
            if self._transport:
                self._transport.forget(server)

    async def _supervise(self, index: int) -> None:
        label, failed_starts = f"{self._name} {index}", 0
        try:
            while failed_starts < _MAX_FAILED_RESTARTS:
                await self.router.changes.until(lambda: not self._asleep)
                earlier = self._engines.get(index)
                reason = await self._serve(index)
                if index not in self._engines:
                    raise RunError(f"{label.capitalize()} did not start: {reason}")
                failed_starts = failed_starts + 1 if self._engines[index] is earlier else 0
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

    async def _serve(self, index: int) -> str:
        """One server's life. Returns how it ended."""
        self._starting.add(index)
        try:
            async with self._launchers[index]() as server:
                try:
                    await self._bring_up(index, server)
                except (EngineLost, ValueError) as error:
                    server.give_up(str(error))
                finally:
                    self._started(index)
                self._give_up(index, server, reason := await server.loss())
                return reason
        except EngineLost as error:
            return str(error)
        except InputError as error:
            if index not in self._engines:
                raise
            return str(error)  # In mid-run, the other engines can go on.
        finally:
            self._started(index)

    def _started(self, index: int) -> None:
        self._starting.discard(index)
        self.router.changes.notify()

    async def _bring_up(self, index: int, server: WatchedEngine) -> None:
        """If the current weights cannot be sent now, it waits for the next update."""
        self._newcomers[index], self._servers[index] = await server.room(), server
        async with self._delivering:
            if index not in self._newcomers:
                return
            if not self._has_updated:
                await self._admit(index, server)
            elif self._delivery and (refusals := await self._deliver(self._delivery, {index: server})):
                if self._source:  # Raises if the fault is a lost rank's, whose buffer went with it.
                    await self._source.on_ranks(ping)
                raise EngineLost(f"it refused the weights: {refusals[index]}")
