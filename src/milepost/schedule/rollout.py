"""From a prompt to a scored group."""

import asyncio
import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from milepost.engines.fleet import Fleet
from milepost.engines.router import Demand, Placement
from milepost.runtime.waiting import cancel_all, results_of
from milepost.schedule.lengths import ReplyLengths
from milepost.schedule.source import GroupRollout
from milepost.sessions.prompts import Prompt
from milepost.tasks.agents import Agent
from milepost.tasks.seat import Policy, Seat
from milepost.tasks.task import Task
from milepost.trace import Episode, Example, Group

_GUESSED_TURNS = 4
"""What an agent's first episodes reserve cache for. Later ones go by what those took."""


@dataclass
class Rollout:
    fleet: Fleet
    task: Task
    policy: Policy
    samples_per_prompt: int
    seed: int
    held_out: bool = False
    lengths: ReplyLengths = field(init=False)

    def __post_init__(self) -> None:
        turns = min(_GUESSED_TURNS, self.task.config.max_turns) if self.task.config.has_sessions else 1
        self.lengths = ReplyLengths(turns * self.policy.sampling.max_new_tokens)

    async def vacancy(self, prompt: Prompt) -> None:
        await self.fleet.router.vacancy(self._demand(prompt))

    def start(self, epoch: int, prompt: Prompt, attempt: int = 0, version: int = 0) -> asyncio.Task[Group]:
        placement = self.fleet.router.place(self._demand(prompt))
        task = asyncio.create_task(self._run_group(epoch, prompt, attempt, version, placement))
        # Not in the task, which runs none of its code if it is cancelled before it starts.
        task.add_done_callback(lambda _: self.fleet.router.release(placement))
        return task

    async def _run_group(
        self, epoch: int, prompt: Prompt, attempt: int, version: int, placement: Placement
    ) -> Group:
        # An evaluation's examples may have the same ids as training's.
        group_id = (
            f"{'eval/' * self.held_out}{epoch}/{prompt.example.full_id}{f'~{attempt}' if attempt else ''}"
        )
        seed_of = partial(sample_seed, self.seed, prompt.example.full_id, epoch, attempt=attempt)
        generate = partial(self.fleet.generate, placement=placement)

        async def run_episode(sample: int, agent: Agent | None, example: Example | None) -> Episode:
            seat = Seat(f"{group_id}/{sample}", seed_of(sample), self.policy, generate)
            example = example and replace(example, dataset=prompt.example.dataset)
            async with self.fleet.router.session(placement):
                played = await self.task.play(seat, prompt, agent, example)
            held_tokens = sum(len(span.tokens) for span in played.episode.trace.spans())
            self.lengths.add(max(1, held_tokens - len(prompt.tokens)))
            return await self.task.score(played)

        # A source shapes what is trained on. An evaluation measures its own examples.
        if self.task.source and not self.held_out:
            rollout = GroupRollout(run_episode, self.samples_per_prompt, seed_of(-1), version)
            episodes = await rollout.collect(self.task.source, prompt.example, self.task.agents.loop)
        else:
            samples = range(self.samples_per_prompt)
            episodes = await results_of([asyncio.create_task(run_episode(n, None, None)) for n in samples])
        return Group(group_id, await self.task.score_group(episodes, self.held_out), attempt, version)

    def _demand(self, prompt: Prompt) -> Demand:
        room = self.policy.context_tokens - len(prompt.tokens)
        return Demand(self.samples_per_prompt, len(prompt.tokens), min(room, self.lengths.reservation()))


@dataclass(frozen=True)
class Rollouts:
    """One for each dataset, by its name."""

    each: Mapping[str, Rollout]

    async def vacancy(self, prompt: Prompt) -> None:
        await self.each[prompt.example.dataset].vacancy(prompt)

    def start(self, epoch: int, prompt: Prompt, attempt: int, version: int) -> asyncio.Task[Group]:
        return self.each[prompt.example.dataset].start(epoch, prompt, attempt, version)

    async def collect(
        self, prompts: Iterable[tuple[Prompt, int]], epoch: int = 0, version: int = 0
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
        return {name: rollout.lengths.state() for name, rollout in self.each.items()}

    def load_state(self, state: dict[str, list[float]]) -> None:
        for name, rollout in self.each.items():
            rollout.lengths.load_state(state[name])


def sample_seed(seed: int, example_id: str, epoch: int, sample: int, attempt: int = 0) -> int:
    """From who the sample is, never from the batch that it sits in."""
    identity = json.dumps([seed, example_id, epoch, sample, *([attempt] if attempt else [])]).encode()
    return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())
