"""One of Milepost's engines in a process of its own."""

import secrets
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel

from milepost.engines.http.client import Client, HttpEngine, url_of
from milepost.engines.http.serve import ServerSettings
from milepost.engines.http.weight_client import WeightClient
from milepost.engines.http.wire import Body, UpdateReply
from milepost.engines.router import Room
from milepost.engines.watched import WatchedEngine
from milepost.runtime.workers import TOKEN_VARIABLE, Launch, Slot, threads_environment

C = TypeVar("C", bound=Client)


class ServerProcess(WatchedEngine, WeightClient, Generic[C]):
    """A subclass names the function that serves, and the client that calls it."""

    entry: str
    client_type: type[C]
    client: C

    def __init__(self, settings: BaseModel, timeout_s: float, slot: Slot, threads: int, log: Path) -> None:
        super().__init__(timeout_s)
        self._settings, self._slot, self._threads, self._log = settings, slot, threads, log

    async def sleep(self) -> None:
        await self.within(self.client.sleep(), "did not go to sleep")

    async def wake(self) -> None:
        await self.within(self.client.wake(), "did not wake")

    async def _ask(self, path: str, body: Body) -> UpdateReply:
        return await self.within(self.client.connection.ask(path, body, UpdateReply), "took no weights")

    async def _open(self) -> None:
        token = secrets.token_urlsafe()
        launch = Launch(
            self.entry,
            self._settings.model_dump_json(),
            self._log,
            {TOKEN_VARIABLE: token, **threads_environment(self._threads)},
        )
        worker = await self._launch(self._slot, launch)
        self.place, self.client = worker.place, self.client_type(url_of(worker), token)

    async def _close(self) -> None:
        if hasattr(self, "client"):
            await self.client.close()

    async def _check_health(self) -> None:
        await self.client.check_health()


class EngineProcess(ServerProcess[HttpEngine]):
    entry, client_type = "milepost.engines.http.serve:serve_inherited", HttpEngine

    def __init__(self, settings: ServerSettings, slot: Slot, threads: int, log: Path) -> None:
        super().__init__(settings, settings.rollout.engine_timeout_s, slot, threads, log)

    async def room(self) -> Room:
        info = await self.client.info()
        return Room(info.max_running_requests, info.cache_tokens)
