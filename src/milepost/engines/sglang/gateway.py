"""SGLang's own router, `smg`, as a process of the run. Only generation goes through it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import aiohttp

from milepost.engines.http.connection import RETRY_S, Connection
from milepost.engines.http.wire import Reply
from milepost.engines.protocol import EngineLost
from milepost.engines.sglang.client import SglangClient
from milepost.engines.sglang.dialect import Json
from milepost.engines.sglang.terms import Terms
from milepost.errors import RunError
from milepost.runtime.local import LocalProcess
from milepost.runtime.machine import listen_on
from milepost.runtime.waiting import Changes, cancel_all, within_ticks
from milepost.runtime.workers import LOOPBACK

_MAX_FAILURES = 3
_CHECK_INTERVAL_S = 1.0
_DEFAULTS = {
    "--policy": "manual",  # A routing key stays with its first server.
    "--assignment-mode": "min_load",
    "--request-timeout-secs": str(7 * 24 * 3600),
    "--max-concurrent-requests": "0",
    "--worker-startup-check-interval": "1",
    "--worker-wedge-secs": "0",
    "--log-level": "warn",
}
# The fleet watches the servers, limits their load and retries. The router would take a pause for a failure.
_SWITCHES = (
    "--disable-health-check",
    "--disable-circuit-breaker",
    "--disable-retries",
    "--disable-load-monitoring",
    "--disable-worker-overload-protection",
    "--disable-tokenizer-autoload",
)


class _Worker(Reply):
    id: str
    url: str
    is_healthy: bool


class _Workers(Reply):
    workers: list[_Worker]


class Gateway:
    """It holds no key. Each request carries the servers' own, which it passes on."""

    def __init__(
        self,
        command: Sequence[str],
        terms: Terms,
        log: Path,
        probe_servers: Callable[[], Awaitable[None]],
        warn: Callable[[str], None],
    ) -> None:
        self._command, self._terms, self._log = command, terms, log
        self._probe_servers, self._warn = probe_servers, warn
        self._changes = Changes()
        self._wanted: dict[str, SglangClient] = {}
        self._open_to: set[str] | None = None
        """The servers that it was last seen to route to, if it is known to work."""
        self._connection: Connection | None = None
        self._calls: set[asyncio.Task[bytes]] = set()
        self._probing: asyncio.Future[None] | None = None
        self._restarts = self._setbacks = 0
        """Since it last answered a request."""
        self._passes_adapters = False

    @property
    def clients(self) -> list[SglangClient]:
        return list(self._wanted.values())

    def add(self, client: SglangClient) -> None:
        self._wanted[client.public.url] = client

    def remove(self, client: SglangClient) -> None:
        if self._wanted.pop(client.public.url, None):
            self._setbacks = 0
            for call in self._calls:  # Any of them may be waiting for that server, for ever.
                call.cancel()

    async def wait_until_started(self) -> None:
        await self._changes.until(lambda: self._open_to is not None)

    async def wait_until_open(self) -> None:
        await self._changes.until(lambda: self._wanted and self._open_to == self._wanted.keys())

    async def generate(self, payload: Json, key: str) -> bytes:
        if "lora_path" in payload and not self._passes_adapters:
            await self._try_an_unknown_adapter(key)
        reply = await self._post(payload, key)
        self._restarts = self._setbacks = 0
        return reply

    async def recover(self, error: EngineLost) -> None:
        self._setbacks += self._open_to is not None  # Requests that fail together count once.
        self._open_to = None
        if self._setbacks > _MAX_FAILURES:
            raise self._fail(f"fails every request, though its servers answer: {error}")
        if not self._probing or self._probing.done():
            self._probing = asyncio.ensure_future(self._probe_servers())
        await asyncio.shield(self._probing)

    async def run(self) -> None:
        """Until it is cancelled. It raises RunError, as do all who wait, if the router cannot be kept up."""
        reason, has_served = await self._serve()
        while has_served and self._restarts < _MAX_FAILURES:
            self._restarts += 1
            self._warn(f"the router is being restarted, because {reason}")
            reason, _ = await self._serve()
        fate = f"was restarted {_MAX_FAILURES} times in vain" if has_served else "did not start"
        raise self._fail(f"{fate}: {reason}")

    async def _post(self, payload: Json, key: str) -> bytes:
        connection = self._connection
        assert connection
        call = connection.start("/generate", payload, {"X-SMG-Routing-Key": key})
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return await connection.result(call)

    async def _try_an_unknown_adapter(self, key: str) -> None:
        """No reply tells its adapter, so only a server's refusal shows that the name reaches it."""
        name = self._terms.labels.pending
        try:
            await self._post(
                {"input_ids": [0], "sampling_params": {"max_new_tokens": 1}, "lora_path": name}, key
            )
        except ValueError as error:
            self._passes_adapters = name in str(error)
        if not self._passes_adapters:
            raise RunError("A request's adapter did not reach the server.")

    def _fail(self, how: str) -> RunError:
        self._changes.fail(error := RunError(f"The router of sglang.router_command {how}. See {self._log}"))
        return error

    async def _serve(self) -> tuple[str, bool]:
        """One process's life: how it ended, and whether it ever answered."""
        process, url = self._launch()
        connection = self._connection = Connection(url, self._terms.keys.api)
        timeout_s, has_served = self._terms.rollout.engine_timeout_s, False
        try:
            while True:
                settling = asyncio.create_task(self._settle(connection, process))
                try:
                    if not await within_ticks(timeout_s, [settling]):
                        return f"it did not list the run's servers for {timeout_s:g} s", has_served
                finally:
                    await cancel_all([settling])
                if not settling.result():
                    return f"its process ended with {process.end()}", has_served
                has_served, until = True, time.monotonic() + _CHECK_INTERVAL_S
                while self._open_to == self._wanted.keys() and time.monotonic() < until:
                    await asyncio.sleep(RETRY_S)
        finally:
            self._open_to = None
            await connection.close()
            await asyncio.shield(asyncio.to_thread(process.end))

    def _launch(self) -> tuple[LocalProcess, str]:
        with ExitStack() as stack:
            port, metrics = (str(stack.enter_context(listen_on(LOOPBACK)).getsockname()[1]) for _ in range(2))
        given = {word.partition("=")[0] for word in self._command}
        options = {name: value for name, value in _DEFAULTS.items() if name not in given}
        options |= {"--host": LOOPBACK, "--port": port}
        options |= {"--prometheus-host": LOOPBACK, "--prometheus-port": metrics}
        command = [*self._command, *_SWITCHES, *(word for pair in options.items() for word in pair)]
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("ab") as log:
            return LocalProcess(command, stdout=log, stderr=log), f"http://{LOOPBACK}:{port}"

    async def _settle(self, connection: Connection, process: LocalProcess) -> bool:
        """Returns once it routes to just the wanted servers, or False if it has exited."""
        asked: set[str] = set()
        while process.poll() is None:
            # It may still be starting, or be busy with the last change.
            with suppress(EngineLost, ValueError, aiohttp.ClientError):
                workers = (await connection.ask("/workers", None, _Workers)).workers
                listed = {worker.url for worker in workers}
                if listed == self._wanted.keys() and all(worker.is_healthy for worker in workers):
                    self._open_to = listed
                    self._changes.notify()
                    return True
                for worker in workers:
                    if worker.url not in self._wanted:
                        asked.discard(worker.url)
                        async with aiohttp.request("DELETE", f"{connection.url}/workers/{worker.id}"):
                            pass
                for url in self._wanted.keys() - listed - asked:
                    # Told the kind of server, it needs no key to find out.
                    await connection.call("/workers", {"url": url, "runtime_type": "sglang"})
                    asked.add(url)
            self._open_to = None
            await asyncio.sleep(RETRY_S)
        return False
