"""Runs a coroutine that SIGINT and SIGTERM cancel, but only where it can stop with its state whole."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

_REPEAT_S = 1.0
"""A signal that follows sooner is the same one, forwarded by a wrapper such as `timeout`."""
_SHOW_CURSOR = b"\x1b[?25h"


class Interrupts:
    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._received_at = 0.0
        self._in_notebook = _inside_event_loop()
        self._task: asyncio.Task[None] | None = None
        self._deferring = False

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Returns also when a signal stopped the work: see `received`."""

        async def watched() -> None:
            self._task = asyncio.current_task()
            self._stop()
            try:
                await work
            except asyncio.CancelledError:
                if not self.received:
                    raise
            finally:
                self._task = None

        with self._handling():
            if self._in_notebook:  # Its thread already has an event loop, and allows no second.
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(asyncio.run, watched()).result()
            else:
                asyncio.run(watched())

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """A signal that arrives in this block takes effect at its end."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        if self.received and self._task:
            self._task = None
            raise asyncio.CancelledError

    def _stop(self) -> None:
        if self.received and self._task and not self._deferring:
            self._task.cancel()
            self._task = None  # Its clean-up is not cancelled in turn.

    def _handle(self, number: int, _: object) -> None:
        if not self.received:
            self.received, self._received_at = signal.Signals(number), time.monotonic()
            with suppress(OSError):
                os.write(2, b"\nStopping once the step under way is done. Ctrl-C again stops at once.\n")
            if task := self._task:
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
        numbers = (signal.SIGINT, signal.SIGTERM) if may_handle else ()
        earlier = {number: signal.signal(number, self._handle) for number in numbers}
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
