"""The data that flows through a run: examples in, trees of sampled tokens out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from milepost.images import Images, lie_within

Message = dict[str, Any]
Finish = Literal["stop", "length"]
Limit = Literal["length", "turns", "tokens", "context", "time"]
Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Routes = NDArray[np.uint8 | np.int16]
"""`[tokens, mixture layers, chosen]`: the experts that each token went through, in the order of their sum."""

_NEWEST = 2**31 - 1
_ROUNDING = 1e-6
"""Rewards closer than this, relatively, differ by fp32 rounding alone. Scaling would make that a signal."""


@dataclass(frozen=True)
class Example:
    """One row of a user's data."""

    id: str
    messages: list[Message]
    label: Any = None
    tools: list[dict[str, Any]] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    where: str = field(default="", compare=False)
    """The place in its file, for messages: "line 12" or "row 12"."""
    dataset: str = ""
    """Its dataset's name in `[datasets]`. An id is unique within one."""

    @property
    def full_id(self) -> str:
        return f"{self.dataset}/{self.id}" if self.dataset else self.id


@dataclass(frozen=True, eq=False)
class Sampled:
    """How the tokens of a span were drawn. Arrays hold one entry per token."""

    logprobs: Floats
    versions: Ints
    """The weights that drew each token."""
    context_versions: Ints
    """The oldest weights that computed any key or value which the token saw."""
    temperature: float
    kept: tuple[Ints, ...] | None = None
    """Under top-p or top-k, the ids that each token was drawn from."""

    def __getitem__(self, part: slice) -> Sampled:
        arrays = self.logprobs[part], self.versions[part], self.context_versions[part]
        return Sampled(*arrays, self.temperature, self.kept and self.kept[part])


@dataclass(frozen=True, eq=False)
class Span:
    """A run of tokens that continues its parent: either given to the model, or sampled and trained on.

    Spans compare by identity. Two samples with equal tokens are two spans, and both are trained.
    """

    tokens: Ints
    parent: Span | None = field(default=None, repr=False)
    sampled: Sampled | None = None
    turn: int = 0
    """Which of its episode's turns sampled it. A branch may cut one turn into several spans."""
    routes: Routes | None = field(default=None, repr=False)
    """The last token of a reply that nothing continues has not been through the model, and has none."""
    images: Images = ()
    """Equal tokens with other images are another context."""

    def __post_init__(self) -> None:
        if not len(self.tokens):
            raise ValueError("a span holds at least one token")
        if self.sampled and self.parent is None:
            raise ValueError("a sampled span needs a context")
        if self.sampled and len(self.sampled.logprobs) != len(self.tokens):
            raise ValueError("a sampled span needs one log-probability per token")
        if self.routes is not None and len(self.tokens) - len(self.routes) not in (0, bool(self.sampled)):
            raise ValueError("a span needs the experts of each of its tokens")
        if self.images and (self.sampled or not lie_within(self.images, len(self.tokens))):
            raise ValueError("a span's images lie among its given tokens")

    def path(self) -> list[Span]:
        """The spans from the root down to this one."""
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return path[::-1]


@dataclass(frozen=True)
class Trace:
    """The tokens of one episode: a tree of spans, known by its leaves."""

    leaves: tuple[Span, ...]

    def spans(self) -> list[Span]:
        """Each once, leaf by leaf and parents first."""
        return list(dict.fromkeys(span for leaf in self.leaves for span in leaf.path()))

    def sampled_spans(self) -> Iterator[tuple[Span, Sampled]]:
        """Per-token arrays over a trace follow this order."""
        return ((span, span.sampled) for span in self.spans() if span.sampled)

    def turns_of_tokens(self) -> Ints:
        """For each sampled token, the turn that drew it."""
        spans = [span for span, _ in self.sampled_spans()]
        return np.array([span.turn for span in spans], np.int32).repeat([len(span.tokens) for span in spans])

    def oldest_versions(self) -> Iterator[Ints]:
        """For each sampled span, the oldest weights behind anything that a trainer uses for each token.

        Replayed experts stay those of their first pass, even where an engine has since chosen again.
        """
        oldest: dict[Span | None, int] = {}
        for span in self.spans():
            before = oldest[span] = oldest.get(span.parent, _NEWEST)
            if span.sampled:
                versions = span.sampled.context_versions
                if span.routes is not None:
                    versions = np.minimum.accumulate(versions).clip(max=before)
                    oldest[span] = int(versions[-1])
                yield versions

    def __getstate__(self) -> dict[str, Any]:
        # With parents first, pickle never recurses along a long episode's chain of spans.
        return {"spans": self.spans(), "leaves": self.leaves}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__["leaves"] = state["leaves"]

    @property
    def longest_sequence(self) -> int:
        return max((sum(len(span.tokens) for span in leaf.path()) for leaf in self.leaves), default=0)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(span.tokens) for span, _ in self.sampled_spans())


@dataclass(frozen=True)
class Score:
    """A reward's verdict. A failure is never a number: it leaves `reward` None."""

    reward: float | None
    parts: Mapping[str, float] = field(default_factory=dict)
    failure: str | None = None
    """Why the reward gave no verdict. None when it scored, or declined by returning None."""
    turns: Sequence[float] = ()
    """What of `reward` each turn earned, if any did. The rest is the outcome's."""


@dataclass(frozen=True)
class Usage:
    """What drawing an episode cost the engine."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that were not computed again."""
    preemptions: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.cached_tokens + other.cached_tokens,
            self.preemptions + other.preemptions,
        )


@dataclass(frozen=True)
class Turn:
    """One reply of the model, and the messages that led to it."""

    messages: Sequence[Message]
    """Those since the turn that it continues. The last is the reply."""
    continues: int | None = None
    """The index of that turn, if there is one."""
    finish: Finish = "stop"
    rerendered: bool = False
    """Whether it had to branch, because the chat template could not be appended to."""
    malformed_call: bool = False

    @property
    def text(self) -> str:
        return str(self.messages[-1]["content"])


@dataclass(frozen=True)
class Episode:
    """One attempt at an example. This is what a reward function receives."""

    id: str
    example: Example
    trace: Trace
    text: str
    """The last reply, without the token that ended it."""
    finish: Finish
    score: Score = Score(None)
    usage: Usage = Usage()
    turns: Sequence[Turn] = ()
    """On every branch, in the order in which they were asked for."""
    limit: Limit | None = None
    """The one that cut it short."""
    teacher_logprobs: Floats | None = None
    """Of its sampled tokens, in an evaluation under `[distill]`."""

    @property
    def messages(self) -> list[Message]:
        """The conversation that ends with the last reply."""
        return self.conversation(len(self.turns) - 1) if self.turns else list(self.example.messages)

    def conversation(self, turn: int) -> list[Message]:
        """The messages that end with this turn's reply."""
        chain = [self.turns[turn]]
        while (earlier := chain[-1].continues) is not None:
            chain.append(self.turns[earlier])
        return [message for link in reversed(chain) for message in link.messages]

    @cached_property
    def depths(self) -> list[int]:
        """For each turn, how many come before it in its conversation. Timing has no part in that."""
        depths: list[int] = []
        for turn in self.turns:
            depths.append(0 if turn.continues is None else depths[turn.continues] + 1)
        return depths

    def reward_from(self, depth: int) -> float:
        """What turns at this depth can take credit for: the reward, less what shallower ones earned."""
        assert self.score.reward is not None
        turns = zip(self.depths, self.score.turns, strict=False)
        return math.fsum([self.score.reward, *(-earned for own, earned in turns if own < depth)])

    def with_reward(self, reward: float | None) -> Episode:
        """A copy with this reward in place of its own. An episode that failed stays unscored."""
        if reward is not None and not math.isfinite(reward):
            raise ValueError(f"a reward is a finite number or None, not {reward}")
        score = Score(None if reward is None else float(reward))
        return self if self.score.failure else replace(self, score=score)

    @property
    def version(self) -> int | None:
        """Of the weights that drew its oldest token, if it has any."""
        return min((int(record.versions.min()) for _, record in self.trace.sampled_spans()), default=None)

    def versions(self) -> set[int]:
        """Of all the weights that had a part in it."""
        records = (record for _, record in self.trace.sampled_spans())
        return {
            version for r in records for own in (r.versions, r.context_versions) for version in own.tolist()
        }

    @property
    def is_truncated(self) -> bool:
        """One that failed before its first reply has not stopped, but nothing cut it off."""
        return self.finish == "length" and bool(self.limit or self.trace.leaves)

    @property
    def label(self) -> Any:
        return self.example.label

    @property
    def metadata(self) -> dict[str, Any]:
        return self.example.metadata


class Stretch(NamedTuple):
    """What an episode or the trainer did for a while. Times are seconds since the Unix epoch."""

    kind: str
    began: float
    ended: float
    versions: tuple[int, int] | None = None
    """Of the weights that it used first and last."""


@dataclass(frozen=True)
class Group:
    """The episodes of one example that are compared with each other."""

    id: str
    episodes: tuple[Episode, ...]
    attempt: int = 0
    """How often its prompt has been sampled before in this epoch, and refused."""
    began: int = 0
    """The version of the weights when it started."""
    stretches: Mapping[str, Sequence[Stretch]] = field(default_factory=dict, compare=False, repr=False)
    """Where each episode's time went, by its id."""

    @property
    def dataset(self) -> str:
        return self.episodes[0].example.dataset

    @property
    def scored(self) -> tuple[Episode, ...]:
        return tuple(episode for episode in self.episodes if episode.score.reward is not None)

    @property
    def rewards(self) -> list[float]:
        """Of the scored episodes."""
        return [episode.score.reward for episode in self.episodes if episode.score.reward is not None]

    @property
    def is_flat(self) -> bool:
        """Whether its rewards are all equal, at every turn, so that it teaches nothing."""
        return all(map(all_equal, self.returns()))

    def returns(self) -> list[list[float]]:
        """For each depth, what every scored episode earned from there on. Deeper turns have the last's."""
        scored = self.scored
        levels = max((max(episode.depths) + 1 for episode in scored if episode.score.turns), default=0)
        return [[episode.reward_from(depth) for episode in scored] for depth in range(levels + 1)]

    @cached_property
    def version(self) -> int:
        """Of the weights that drew its oldest token."""
        versions = (episode.version for episode in self.episodes)
        return min((version for version in versions if version is not None), default=self.began)


def split_routes(routes: Routes | None, tokens: int) -> tuple[Routes | None, Routes | None]:
    return (None, None) if routes is None else (routes[:tokens], routes[tokens:])


def all_equal(rewards: Sequence[float]) -> bool:
    lowest, highest = min(rewards, default=0.0), max(rewards, default=0.0)
    return math.isclose(lowest, highest, rel_tol=_ROUNDING, abs_tol=_ROUNDING**2)
