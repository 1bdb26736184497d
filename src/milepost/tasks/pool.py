"""Scores episodes in worker processes, which can be ended whatever a reward is doing."""

from __future__ import annotations

import asyncio
import io
import os
import pickle
import threading
from typing import TYPE_CHECKING, Any, Self

from milepost.tasks.calls import Call, CallQueue
from milepost.tasks.loading import holds_a_model
from milepost.tasks.supervisor import Supervisor
from milepost.trace import Episode, Score, Span

if TYPE_CHECKING:  # Workers start sooner without pydantic.
    from milepost.config.sections import TaskConfig


class RewardPool:
    """A context manager. Entering waits until every worker has loaded the reward, or raises InputError."""

    def __init__(self, config: TaskConfig, reward: str | None = None) -> None:
        """`reward` takes the place of `config.reward`."""
        self._config, self._reward = config, reward or config.reward or ""
        self.queue = CallQueue()
        self._closing = threading.Event()
        self._supervisors: list[Supervisor] = []

    def __enter__(self) -> Self:
        config = self._config
        try:
            for _ in range(
                config.reward_workers or (1 if holds_a_model(self._reward) else _default_workers())
            ):
                supervisor = Supervisor(self._reward, config.reward_timeout_s, self.queue, self._closing)
                supervisor.start()
                self._supervisors.append(supervisor)
            for supervisor in self._supervisors:
                supervisor.loaded.result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        while self._supervisors:
            self._supervisors.pop().join()
        self.queue.abandon()

    async def score(self, episode: Episode) -> Score:
        """Never raises for what the reward does: a failure is a Score without a number."""
        score = await self._call(episode)
        assert isinstance(score, Score)
        return score

    async def score_group(self, episodes: list[Episode]) -> list[Score]:
        scores = await self._call(episodes)
        return [scores] * len(episodes) if isinstance(scores, Score) else scores

    async def _call(self, subject: Episode | list[Episode]) -> Score | list[Score]:
        if not self._supervisors:
            raise RuntimeError("a RewardPool scores only inside its `with` block")
        self.queue.put(call := Call(_pickled(subject)))
        return await asyncio.wrap_future(call.score)


class _ForRewards(pickle.Pickler):
    """Leaves out what only the trainer needs, where that is most of an episode: experts, and latents."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Span) and value.routes is not None:
            return object.__new__, (Span,), vars(value) | {"routes": None}
        if isinstance(value, Episode) and getattr(value, "trajectory", None):
            return object.__new__, (type(value),), vars(value) | {"trajectory": None}
        return NotImplemented


def _pickled(subject: Episode | list[Episode]) -> bytes:
    _ForRewards(file := io.BytesIO()).dump(subject)
    return file.getvalue()


def _default_workers() -> int:
    """Half of the cores, the rest being the model's. At least two, so that one slow call stalls no other."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // 2, 2), 8)
