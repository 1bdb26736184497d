"""From prompts to scored groups."""

import asyncio
import dataclasses
import hashlib
import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from milepost.engines import Engine, Request, Sampling
from milepost.errors import RunError
from milepost.sessions import Prompt
from milepost.tasks import RewardPool
from milepost.trace import Episode, Group, Span, Trace

T = TypeVar("T")


@dataclass(frozen=True)
class Rollout:
    engine: Engine
    rewards: RewardPool
    decode: Callable[[list[int]], str]
    sampling: Sampling
    samples_per_prompt: int
    context_tokens: int
    seed: int

    async def collect(
        self, prompts: Sequence[tuple[int, Prompt]], report: Callable[[str], None]
    ) -> list[Group]:
        """A group for each (epoch, prompt). Each episode is scored as soon as it ends."""
        finished = 0

        async def run_episode(epoch: int, prompt: Prompt, root: Span, sample: int) -> Episode:
            nonlocal finished
            episode = await self._generate(epoch, prompt, root, sample)
            episode = dataclasses.replace(episode, score=await self.rewards.score(episode))
            finished += 1
            report(f"rolling out: {finished} of {len(prompts) * self.samples_per_prompt} episodes scored")
            return episode

        async def run_group(epoch: int, prompt: Prompt) -> Group:
            root = Span(prompt.tokens)
            episodes = await _all(run_episode(epoch, prompt, root, n) for n in range(self.samples_per_prompt))
            return Group(_group_id(epoch, prompt), tuple(episodes))

        report("rolling out")
        groups = await _all(run_group(epoch, prompt) for epoch, prompt in prompts)
        self.rewards.check_rewards_work([episode.score for group in groups for episode in group.episodes])
        return groups

    async def _generate(self, epoch: int, prompt: Prompt, root: Span, sample: int) -> Episode:
        episode_id = f"{_group_id(epoch, prompt)}/{sample}"
        room = min(self.sampling.max_new_tokens, self.context_tokens - len(prompt.tokens))
        seed = sample_seed(self.seed, prompt.example.id, epoch, sample)
        sampling = dataclasses.replace(self.sampling, max_new_tokens=room)
        reply = await self.engine.generate(Request(episode_id, prompt.tokens, seed, sampling))
        if reply.finish == "abort":
            raise RunError(f"The engine aborted episode {episode_id}, and a fragment cannot be scored.")

        tokens = reply.tokens.tolist()
        text = self.decode(tokens[:-1] if tokens[-1] in sampling.stop_tokens else tokens)
        trace = Trace((Span(reply.tokens, root, reply.sampled),))
        return Episode(episode_id, prompt.example, trace, text, reply.finish, usage=reply.usage)


def sample_seed(seed: int, example_id: str, epoch: int, sample: int) -> int:
    """From who the sample is, never from the batch that it sits in."""
    identity = json.dumps([seed, example_id, epoch, sample]).encode()
    return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())


def _group_id(epoch: int, prompt: Prompt) -> str:
    return f"{epoch}/{prompt.example.id}"


async def _all(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
