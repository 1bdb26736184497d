"""A config's task: how an episode is played, and how it and its group are scored."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import zip_longest
from typing import Self

from milepost.config import SandboxConfig, TaskConfig
from milepost.runtime.user_code import load_function
from milepost.runtime.workers import Cluster
from milepost.sessions.prompts import Prompt
from milepost.tasks.agents import Agent, Agents
from milepost.tasks.pool import RewardPool
from milepost.tasks.remote.relay import relays
from milepost.tasks.seat import Played, Seat
from milepost.tasks.session import Session
from milepost.tasks.single_turn import reply_once
from milepost.trace import Episode, Example, Score


class Task:
    """A context manager. Entering loads all the user's code, or raises InputError."""

    def __init__(
        self,
        config: TaskConfig,
        sandbox: SandboxConfig,
        warn: Callable[[str], None],
        cluster: Cluster | None = None,
        needs_reward: bool = True,
    ) -> None:
        """Unless it `needs_reward`, an episode that nothing scores gets 0."""
        self.config, self._warn, self._cluster, self._needs_reward = config, warn, cluster, needs_reward
        self.agents = Agents(config, sandbox, warn)

    def __enter__(self) -> Self:
        config = self.config
        self._agent = (
            load_function("task.agent", config.agent, "example", "session") if config.agent else None
        )
        self.source = (
            load_function("task.source", config.source, "example", "rollout") if config.source else None
        )
        with ExitStack() as stack:
            self._reward, self._group_reward = (
                self._open_pool(setting, stack) if setting else None
                for setting in (config.reward, config.group_reward)
            )
            if config.has_sessions:
                stack.enter_context(self.agents)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _open_pool(self, setting: str, stack: ExitStack) -> RewardPool:
        pool = stack.enter_context(RewardPool(self.config, setting))
        if self._cluster and (hosts := self._cluster.other_machines()):
            stack.enter_context(relays(hosts, self.config, setting, pool.queue, self._warn))
        return pool

    async def play(
        self, seat: Seat, prompt: Prompt, agent: Agent | None = None, example: Example | None = None
    ) -> Played:
        """A source may choose the agent and example."""
        if (agent := agent or self._agent) or example:
            return await self.agents.play(seat, agent or _one_chat, example or prompt.example)
        return Played(await reply_once(seat, prompt, self.config.max_episode_tokens))

    async def score(self, played: Played) -> Episode:
        episode, earned, was_stopped = played
        score = episode.score
        if score.reward is None and not score.failure:
            if self._reward:
                score = await self._reward.score(episode)
            # An agent that was stopped gets a score, or else stalling would be a way out of a bad one.
            elif earned or was_stopped or not self._needs_reward:
                score = Score(0.0)
        if score.reward is not None and earned:
            turns = [sum(pair) for pair in zip_longest(score.turns, earned, fillvalue=0.0)]
            score = replace(score, reward=math.fsum([score.reward, *earned]), turns=turns)
        return replace(episode, score=score)

    async def score_group(self, episodes: Sequence[Episode], held_out: bool) -> tuple[Episode, ...]:
        """`on_limit` shapes training. An evaluation that left out long episodes would flatter the model."""
        sound = [episode for episode in episodes if not episode.score.failure]
        if self._group_reward and sound:
            scores = iter(await self._group_reward.score_group(sound))
            episodes = [e if e.score.failure else replace(e, score=next(scores)) for e in episodes]
        return tuple(episodes if held_out else map(self._after_limit, episodes))

    def _after_limit(self, episode: Episode) -> Episode:
        score, penalty = episode.score, self.config.limit_penalty
        if not episode.limit or score.reward is None or self.config.on_limit == "score":
            return episode
        if self.config.on_limit == "mask":
            return replace(episode, score=Score(None))
        parts = {**score.parts, "limit": -penalty}
        return replace(episode, score=replace(score, reward=score.reward - penalty, parts=parts))


async def _one_chat(example: Example, session: Session) -> None:
    await session.chat(example.messages, example.tools)
