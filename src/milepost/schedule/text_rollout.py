"""A language model's group: a session for each episode."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from milepost.engines import Completion, Request
from milepost.engines.router import Demand
from milepost.runtime.waiting import results_of
from milepost.schedule.lengths import ReplyLengths
from milepost.schedule.rollouts import Rollout, Round
from milepost.schedule.source import GroupRollout
from milepost.sessions.prompts import Prompt
from milepost.tasks.agents import Agent
from milepost.tasks.seat import Policy, Seat
from milepost.trace import Episode, Example

_GUESSED_TURNS = 4
"""What an agent's first episodes reserve cache for. Later ones go by what those took."""


@dataclass
class TextRollout(Rollout[Prompt]):
    policy: Policy
    lengths: ReplyLengths = field(init=False)

    def __post_init__(self) -> None:
        turns = min(_GUESSED_TURNS, self.task.config.max_turns) if self.task.config.has_sessions else 1
        self.lengths = ReplyLengths(turns * self.policy.sampling.max_new_tokens)

    def state(self) -> list[float]:
        return self.lengths.state()

    def load_state(self, state: list[float]) -> None:
        self.lengths.load_state(state)

    async def _play(self, prompt: Prompt, group: Round) -> Sequence[Episode]:
        group_id, seed_of, version, placement, stopwatch = group

        async def generate(episode_id: str, request: Request) -> Completion:
            began = time.time()
            reply = await self.fleet.generate(request, placement)
            stopwatch.sampled(episode_id, began, reply.sampled.versions)
            return reply

        async def run_episode(sample: int, agent: Agent | None, example: Example | None) -> Episode:
            episode_id = f"{group_id}/{sample}"
            seat = Seat(episode_id, seed_of(sample), self.policy, partial(generate, episode_id))
            example = example and replace(example, dataset=prompt.example.dataset)
            async with self.fleet.router.session(placement):
                with stopwatch.playing(episode_id) if self.task.config.has_sessions else nullcontext():
                    played = await self.task.play(seat, prompt, agent, example)
            held_tokens = sum(len(span.tokens) for span in played.episode.trace.spans())
            self.lengths.add(max(1, held_tokens - len(prompt.tokens)))
            return await self._score(played, stopwatch)

        # A source shapes what is trained on. An evaluation measures its own examples.
        if self.task.source and not self.held_out:
            rollout = GroupRollout(run_episode, self.samples_per_prompt, seed_of(-1), version)
            return await rollout.collect(self.task.source, prompt.example, self.task.agents.loop)
        samples = range(self.samples_per_prompt)
        return await results_of([asyncio.create_task(run_episode(n, None, None)) for n in samples])

    def _demand(self, prompt: Prompt) -> Demand:
        room = self.policy.context_tokens - len(prompt.tokens)
        return Demand(self.samples_per_prompt, len(prompt.tokens), min(room, self.lengths.reservation()))
