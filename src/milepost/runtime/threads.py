"""Threads for code that may block, so that it holds up neither the engines nor the run's exit."""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")
_CLEAN_UP_S = 30.0
"""How long cancelled code may take to close what it has opened."""


class WorkThread(ThreadPoolExecutor):
    """One thread, which first calls `prepare(*arguments)`, and can tell how long it has been at its job."""

    def __init__(self, name: str, prepare: Callable[..., object], *arguments: object) -> None:
        super().__init__(1, name, prepare, arguments)
        self._began: float | None = None

    def submit(self, work: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        def timed() -> T:
            self._began = time.monotonic()
            try:
                return work(*arguments, **keywords)
            finally:
                self._began = None

        return super().submit(timed)

    def busy_s(self) -> float | None:
        return None if (began := self._began) is None else time.monotonic() - began


class Job(Generic[T]):
    """A task on another thread's loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> None:
        self._loop, self._outcome = loop, Future[asyncio.Task[T]]()
        self.ended = asyncio.wrap_future(self._outcome)
        """Gives the task, once that has run its last line."""
        self._was_interrupted = False
        loop.call_soon_threadsafe(self._start, coroutine)

    def interrupt(self) -> None:
        """Only once, since a second cancellation would cut its clean-up short."""
        if not self._was_interrupted and not self.ended.done():
            self._was_interrupted = True
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())

    def value(self) -> T | None:
        """None if it has not returned."""
        task = self.ended.result() if self.ended.done() else None
        return task.result() if task and not task.cancelled() else None

    async def cancel(self) -> None:
        """Waits for its clean-up, but not for ever."""
        self.interrupt()
        if not self.ended.done():
            await asyncio.wait([self.ended], timeout=_CLEAN_UP_S)

    async def result(self) -> T:
        try:
            await asyncio.wait([self.ended])
        finally:
            await self.cancel()
        return self.ended.result().result()

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._task = self._loop.create_task(coroutine)
        self._task.add_done_callback(self._outcome.set_result)


class LoopThread:
    """An event loop that runs inside the `with` block."""

    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(_CLEAN_UP_S)

    def wait_for(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            asyncio.set_event_loop(runner.get_loop())
            while True:
                with suppress(SystemExit, KeyboardInterrupt):  # From one task, and no concern of the rest.
                    return self.loop.run_forever()


async def call_user(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Awaits an async function. A plain one gets a thread of its own, since a pool's would run out."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        return await function(*arguments, **keywords)
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function(*arguments, **keywords))
        except StopIteration as error:  # A future cannot carry one.
            outcome.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=getattr(function, "__name__", None), daemon=True).start()
    result = await asyncio.wrap_future(outcome)
    return await result if inspect.isawaitable(result) else result


async def outcome_of(function: Callable[..., Any], *arguments: Any) -> object:
    """What a user's function returns, or else what it raises."""
    try:
        return await call_user(function, *arguments)
    except BaseException as error:  # sys.exit too.
        return error
