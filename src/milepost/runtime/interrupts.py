"""Runs coroutines that signals stop, but only at the waits where its state is whole."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")
_REPEAT_S = 1.0
"""A signal that follows sooner is the same one, forwarded by a wrapper such as `timeout`."""
_SHOW_CURSOR = b"\x1b[?25h"


class Interrupts:
    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._received_at = 0.0
        self._in_notebook = _inside_event_loop()
        self._waiting: set[asyncio.Task[Any]] = set()
        self._failure: BaseException | None = None

    def run(self, *works: Coroutine[Any, Any, None]) -> None:
        """Side by side. One that fails stops the rest as a signal would. After a signal it returns."""
        self._failure = None

        async def guarded(work: Coroutine[Any, Any, None]) -> None:
            try:
                await work
            except (Exception, asyncio.CancelledError) as error:
                if isinstance(error, Exception) or not self.received:
                    self._failure = self._failure or error
                    self._stop()

        async def watched() -> None:
            await asyncio.gather(*map(guarded, works))
            if self._failure:
                raise self._failure

        with self._handling():
            if self._in_notebook:  # Its thread already has an event loop, and allows no second.
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(asyncio.run, watched()).result()
            else:
                asyncio.run(watched())

    async def stoppable(self, wait: Coroutine[Any, Any, T]) -> T:
        """A signal cancels this wait, or else the next. All between two of them runs to its end."""
        task = asyncio.current_task()
        assert task
        self._waiting.add(task)
        try:
            if self.received or self._failure:
                wait.close()
                raise asyncio.CancelledError
            return await wait
        finally:
            self._waiting.discard(task)

    def _stop(self) -> None:
        while self._waiting:
            self._waiting.pop().cancel()

    def _handle(self, number: int, _: object) -> None:
        if not self.received:
            self.received, self._received_at = signal.Signals(number), time.monotonic()
            with suppress(OSError):
                os.write(2, b"\nStopping once the step under way is done. A later Ctrl-C stops at once.\n")
            for task in list(self._waiting)[:1]:
                task.get_loop().call_soon_threadsafe(self._stop)
        elif (
            number == signal.SIGINT
            and time.monotonic() > self._received_at + _REPEAT_S
            and not self._in_notebook
        ):
            # No exception reaches a thread that is training. Children and files are safe from a sudden death.
            if os.isatty(1):
                os.write(1, _SHOW_CURSOR)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    @contextmanager
    def _handling(self) -> Iterator[None]:
        may_handle = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            numbers.append(signal.SIGHUP)
        earlier = {number: signal.signal(number, self._handle) for number in numbers if may_handle}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)


def _inside_event_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False
