"""From a prompt to a scored group."""

import asyncio
import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from milepost.engines import Request, Sampling
from milepost.engines.fleet import Fleet
from milepost.engines.router import Demand, Placement
from milepost.errors import RunError
from milepost.runtime.waiting import cancel_all
from milepost.schedule.lengths import ReplyLengths
from milepost.sessions import Prompt
from milepost.tasks import RewardPool
from milepost.trace import Episode, Group, Span, Trace

T = TypeVar("T")


@dataclass
class Rollout:
    fleet: Fleet
    rewards: RewardPool
    decode: Callable[[list[int]], str]
    sampling: Sampling
    samples_per_prompt: int
    context_tokens: int
    seed: int
    id_prefix: str = ""
    """Keeps an evaluation's requests apart from training's, whose examples may have the same ids."""
    lengths: ReplyLengths = field(init=False)

    def __post_init__(self) -> None:
        self.lengths = ReplyLengths(self.sampling.max_new_tokens)

    async def vacancy(self, prompt: Prompt) -> None:
        await self.fleet.router.vacancy(self._demand(prompt))

    def start(self, epoch: int, prompt: Prompt, attempt: int = 0) -> asyncio.Task[Group]:
        placement = self.fleet.router.place(self._demand(prompt))
        task = asyncio.create_task(self._run_group(epoch, prompt, attempt, placement))
        # Not in the task, which runs none of its code if it is cancelled before it starts.
        task.add_done_callback(lambda _: self.fleet.router.release(placement))
        return task

    async def collect(self, prompts: Sequence[Prompt]) -> list[Group]:
        """One group for each prompt."""
        tasks = []
        try:
            for prompt in prompts:
                await self.vacancy(prompt)
                tasks.append(self.start(0, prompt))
            return await asyncio.gather(*tasks)
        finally:
            await cancel_all(task for task in tasks if not task.done())

    async def _run_group(self, epoch: int, prompt: Prompt, attempt: int, placement: Placement) -> Group:
        group_id = f"{self.id_prefix}{epoch}/{prompt.example.id}{f'~{attempt}' if attempt else ''}"
        root, sampling = (
            Span(prompt.tokens),
            dataclasses.replace(self.sampling, max_new_tokens=self._room(prompt)),
        )
        tasks = []
        for sample in range(self.samples_per_prompt):
            seed = sample_seed(self.seed, prompt.example.id, epoch, sample, attempt)
            request = Request(f"{group_id}/{sample}", prompt.tokens, seed, sampling)
            tasks.append(asyncio.create_task(self._run_episode(request, prompt, root, placement)))
        try:
            return Group(group_id, tuple(await asyncio.gather(*tasks)), attempt)
        except BaseException:
            await cancel_all(tasks)
            raise

    async def _run_episode(
        self, request: Request, prompt: Prompt, root: Span, placement: Placement
    ) -> Episode:
        async with self.fleet.router.session(placement):
            reply = await self.fleet.generate(request, placement)
        if reply.finish == "abort":
            raise RunError(f"Episode {request.id} was aborted, and a fragment cannot be scored.")
        self.lengths.add(len(reply.tokens))

        tokens = reply.tokens.tolist()
        text = self.decode(tokens[:-1] if tokens[-1] in request.sampling.stop_tokens else tokens)
        trace = Trace((Span(reply.tokens, root, reply.sampled),))
        episode = Episode(request.id, prompt.example, trace, text, reply.finish, usage=reply.usage)
        return dataclasses.replace(episode, score=await self.rewards.score(episode))

    def _room(self, prompt: Prompt) -> int:
        return min(self.sampling.max_new_tokens, self.context_tokens - len(prompt.tokens))

    def _demand(self, prompt: Prompt) -> Demand:
        reply_tokens = min(self._room(prompt), self.lengths.reservation())
        return Demand(self.samples_per_prompt, len(prompt.tokens), reply_tokens)


def sample_seed(seed: int, example_id: str, epoch: int, sample: int, attempt: int = 0) -> int:
    """From who the sample is, never from the batch that it sits in."""
    identity = json.dumps([seed, example_id, epoch, sample, *([attempt] if attempt else [])]).encode()
    return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())
