"""From prompts to scored groups, whatever kind of model plays them."""

import asyncio
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

from milepost.engines.fleet import Fleet
from milepost.engines.router import Demand, Placement
from milepost.runtime.waiting import cancel_all, results_of
from milepost.schedule.stopwatch import Stopwatch
from milepost.tasks.seat import Played
from milepost.tasks.task import Task
from milepost.trace import Episode, Example, Group


class Posed(Protocol):
    """An example as an engine takes it."""

    @property
    def example(self) -> Example: ...


P = TypeVar("P", bound=Posed)


class Round(NamedTuple):
    """One group, as it starts."""

    id: str
    seed_of: Callable[[int], int]
    """Takes a sample's number."""
    version: int
    placement: Placement
    stopwatch: Stopwatch


@dataclass
class Rollout(ABC, Generic[P]):
    """Of one dataset."""

    fleet: Fleet
    task: Task
    samples_per_prompt: int
    seed: int
    held_out: bool

    @abstractmethod
    def _demand(self, prompt: P) -> Demand: ...

    @abstractmethod
    async def _play(self, prompt: P, group: Round) -> Sequence[Episode]:
        """With each one's own score."""

    def state(self) -> list[float]:
        return []

    def load_state(self, state: list[float]) -> None:
        pass

    async def vacancy(self, prompt: P) -> None:
        await self.fleet.router.vacancy(self._demand(prompt))

    def start(self, epoch: int, prompt: P, attempt: int = 0, version: int = 0) -> asyncio.Task[Group]:
        placement = self.fleet.router.place(self._demand(prompt))
        task = asyncio.create_task(self._run_group(epoch, prompt, attempt, version, placement))
        # Not in the task, which runs none of its code if it is cancelled before it starts.
        task.add_done_callback(lambda _: self.fleet.router.release(placement))
        return task

    async def _run_group(
        self, epoch: int, prompt: P, attempt: int, version: int, placement: Placement
    ) -> Group:
        # An evaluation's examples may have the same ids as training's.
        group_id = (
            f"{'eval/' * self.held_out}{epoch}/{prompt.example.full_id}{f'~{attempt}' if attempt else ''}"
        )
        seed_of = partial(sample_seed, self.seed, prompt.example.full_id, epoch, attempt=attempt)
        stopwatch = Stopwatch()
        episodes = await self._play(prompt, Round(group_id, seed_of, version, placement, stopwatch))
        with stopwatch.scoring(*(episode.id for episode in episodes if self.task.config.group_reward)):
            scored = await self.task.score_group(episodes, self.held_out)
        return Group(group_id, scored, attempt, version, dict(stopwatch.stretches))

    async def _score(self, played: Played, stopwatch: Stopwatch) -> Episode:
        with stopwatch.scoring(played.episode.id):
            return await self.task.score(played)


@dataclass(frozen=True)
class Rollouts(Generic[P]):
    """One for each dataset, by its name."""

    each: Mapping[str, Rollout[P]]

    async def vacancy(self, prompt: P) -> None:
        await self.each[prompt.example.dataset].vacancy(prompt)

    def start(self, epoch: int, prompt: P, attempt: int, version: int) -> asyncio.Task[Group]:
        return self.each[prompt.example.dataset].start(epoch, prompt, attempt, version)

    async def collect(
        self, prompts: Iterable[tuple[P, int]], epoch: int = 0, version: int = 0
    ) -> list[Group]:
        """One group for each prompt, at its attempt."""
        tasks = []
        try:
            for prompt, attempt in prompts:
                await self.vacancy(prompt)
                tasks.append(self.start(epoch, prompt, attempt, version))
            return await results_of(tasks)
        finally:
            await cancel_all(task for task in tasks if not task.done())

    def state(self) -> dict[str, list[float]]:
        return {name: rollout.state() for name, rollout in self.each.items()}

    def load_state(self, state: dict[str, list[float]]) -> None:
        for name, rollout in self.each.items():
            rollout.load_state(state[name])


def sample_seed(seed: int, example_id: str, epoch: int, sample: int, attempt: int = 0) -> int:
    """From who the sample is, never from the batch that it sits in."""
    identity = json.dumps([seed, example_id, epoch, sample, *([attempt] if attempt else [])]).encode()
    return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())
