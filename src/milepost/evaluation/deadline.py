"""Waiting for work that may raise or hang, within a point's time."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from milepost.evaluation.results import NotMeasured, describe_error

T = TypeVar("T")

_CLEANUP_S = 30


class Deadline:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._end = time.monotonic() + timeout_s

    async def run(self, doing: str, work: Callable[[], Awaitable[T]]) -> T:
        """Raises NotMeasured if the work fails or time runs out. `doing` begins the reason."""
        limit = f"eval.timeout_s ({self._timeout_s:g} s)"
        if (left_s := self._end - time.monotonic()) <= 0:
            raise NotMeasured(f"{doing} did not start, because the point had used up {limit}.")

        # In a task of its own, the work can neither swallow our cancellation nor pass its own off as ours.
        task = asyncio.ensure_future(work())
        try:
            in_time, _ = await asyncio.wait([task], timeout=left_s)
        finally:
            if task.cancel():
                await asyncio.wait([task], timeout=_CLEANUP_S)
        if not in_time:
            raise NotMeasured(f"{doing} timed out: the point took longer than {limit}.")
        try:
            return task.result()
        except (Exception, asyncio.CancelledError) as error:
            raise NotMeasured(f"{doing} failed: {describe_error(error)}") from error
