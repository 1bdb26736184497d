"""An engine in a process of its own, from its launch until it is lost or no longer needed."""

import asyncio
import secrets
import socket
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Self, TypeVar

from milepost.engines.http.client import HttpEngine
from milepost.engines.http.serve import ServerSettings
from milepost.engines.protocol import EngineLost
from milepost.runtime import LocalProcess, python_command
from milepost.runtime.waiting import cancel_all
from milepost.weights import Parcel

T = TypeVar("T")
_START_TIMEOUT_S = 1800
_TICK_S = 0.25
_EXIT_GRACE_S = 0.5
_LOG_TAIL_BYTES = 1500


class EngineProcess:
    """Launches on entering its `async with` block. Once it is lost, `client`'s calls raise EngineLost."""

    def __init__(self, settings: ServerSettings, threads: int, log: Path) -> None:
        self._settings, self._threads, self._log = settings, threads, log
        self._lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def __aenter__(self) -> Self:
        token = secrets.token_urlsafe()
        self._log.parent.mkdir(exist_ok=True)
        # The socket is made here, so its port is known at once and calls queue until the model has loaded.
        with socket.create_server(("127.0.0.1", 0)) as listener, self._log.open("ab") as log:
            fd, port = listener.fileno(), listener.getsockname()[1]
            self._log_start = log.tell()
            self._process = LocalProcess(
                python_command(
                    "from milepost.engines.http.serve import serve_inherited; "
                    f"serve_inherited({fd}, {self._settings.model_dump_json()!a})"
                ),
                kept_fds=[fd],
                environment={
                    "MILEPOST_TOKEN": token,
                    **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(self._threads)),
                },
                stdout=log,
                stderr=log,
            )
        self.client = HttpEngine(f"http://127.0.0.1:{port}", token)
        self._watchdog = asyncio.create_task(self._watch())
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            await cancel_all([self._watchdog])
            await self.client.close()
        finally:
            self._process.end()

    async def send_weights(self, parcel: Parcel) -> float:
        """Returns the pause. An engine whose read hangs still answers health checks, so this is timed too."""
        timeout_s = self._settings.rollout.engine_timeout_s
        return await self._within(timeout_s, self.client.send_weights(parcel), "took no weights")

    def give_up(self, reason: str) -> None:
        if not self._lost.done():
            self._lost.set_result(reason)

    async def loss(self) -> str:
        """Waits until the engine is lost, and says how."""
        reason = await asyncio.shield(self._lost)
        # A broken connection is noticed a moment before the exit that explains it.
        await asyncio.sleep(0 if self._process.poll() is not None else _EXIT_GRACE_S)
        if self._process.poll() is not None:
            reason = f"its process ended with {self._process.end()}"
        return f"{reason}. The end of {self._log}:\n{tail}" if (tail := self._log_tail()) else reason

    async def _watch(self) -> None:
        try:
            await self._within(_START_TIMEOUT_S, self.client.check_health(), "was loading")
            while True:
                await asyncio.wait([self._lost], timeout=_TICK_S)
                timeout_s = self._settings.rollout.engine_timeout_s
                await self._within(timeout_s, self.client.check_health(), "answered no health check")
        except EngineLost as error:
            self.give_up(str(error))
            await self.client.close()

    async def _within(self, timeout_s: float, call: Coroutine[Any, Any, T], failing: str) -> T:
        """Counts ticks and not the clock, so that a pause of our own is not held against the engine."""
        task = asyncio.create_task(call)
        either: list[asyncio.Future[Any]] = [task, self._lost]
        try:
            for _ in range(int(timeout_s / _TICK_S) + 1):
                await asyncio.wait(either, timeout=_TICK_S, return_when=asyncio.FIRST_COMPLETED)
                if self._lost.done():
                    raise EngineLost(self._lost.result())
                if task.done():
                    return task.result()
            raise EngineLost(f"it {failing} for {timeout_s:g} s")
        finally:
            await cancel_all([task])

    def _log_tail(self) -> str:
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - _LOG_TAIL_BYTES))
            return log.read().decode(errors="replace").strip()
