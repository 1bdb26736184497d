"""The data that flows through a run: examples in, trees of sampled tokens out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Message = dict[str, Any]
Finish = Literal["stop", "length"]
Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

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


@dataclass(frozen=True, eq=False)
class Span:
    """A run of tokens that continues its parent: either given to the model, or sampled and trained on.

    Spans compare by identity. Two sequences share a prefix when they hold the same span,
    never because their tokens happen to be equal.
    """

    tokens: Ints
    parent: Span | None = None
    sampled: Sampled | None = None

    def __post_init__(self) -> None:
        if not len(self.tokens):
            raise ValueError("a span holds at least one token")
        if self.sampled and self.parent is None:
            raise ValueError("a sampled span needs a context")
        if self.sampled and len(self.sampled.logprobs) != len(self.tokens):
            raise ValueError("a sampled span needs one log-probability per token")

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

    def sampled_spans(self) -> Iterator[tuple[Span, Sampled]]:
        """Each sampled span once, parents first. Per-token arrays over a trace follow this order."""
        spans = dict.fromkeys(span for leaf in self.leaves for span in leaf.path())
        return ((span, span.sampled) for span in spans if span.sampled)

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


@dataclass(frozen=True)
class Usage:
    """What drawing an episode cost the engine."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that were not computed again."""
    preemptions: int = 0


@dataclass(frozen=True)
class Episode:
    """One attempt at an example. This is what a reward function receives."""

    id: str
    example: Example
    trace: Trace
    text: str
    """The reply, without the token that ended it."""
    finish: Finish
    score: Score = Score(None)
    usage: Usage = Usage()

    @property
    def messages(self) -> list[Message]:
        """The prompt's messages, then the reply."""
        return [*self.example.messages, {"role": "assistant", "content": self.text}]

    @property
    def label(self) -> Any:
        return self.example.label

    @property
    def metadata(self) -> dict[str, Any]:
        return self.example.metadata


@dataclass(frozen=True)
class Group:
    """The episodes of one example that are compared with each other."""

    id: str
    episodes: tuple[Episode, ...]
    attempt: int = 0
    """How often its prompt has been sampled before in this epoch, and refused."""

    @property
    def rewards(self) -> list[float]:
        """Of the scored episodes."""
        return [episode.score.reward for episode in self.episodes if episode.score.reward is not None]

    @property
    def is_flat(self) -> bool:
        """Whether its rewards are all equal, so that it teaches nothing."""
        rewards = self.rewards or [0.0]
        return math.isclose(min(rewards), max(rewards), rel_tol=_ROUNDING, abs_tol=_ROUNDING**2)

    @cached_property
    def version(self) -> int:
        """Of the weights that drew its oldest token."""
        records = (sampled for episode in self.episodes for _, sampled in episode.trace.sampled_spans())
        return min(int(record.versions.min()) for record in records)
