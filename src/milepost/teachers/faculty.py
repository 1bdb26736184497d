"""A run's teachers: which one an example has, and what its loss needs of them."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from milepost.config.distill import DEFAULT_TEACHER, DistillConfig
from milepost.data.row import Row, is_empty
from milepost.errors import RunError
from milepost.models import NO_ID, TokenScores, Wanted
from milepost.teachers.protocol import Teacher
from milepost.teachers.vocabulary import within
from milepost.trace import Episode, Example, Trace

Student = Callable[[Sequence[Trace], Wanted], Awaitable[TokenScores]]
_LOGPROB_OF_A_LACKED_ID = -20.0
"""The true minus infinity would leave no other token of its step any weight."""


def teacher_of(config: DistillConfig, example: Example) -> str:
    """By its column, or else by its dataset. Raises ValueError."""
    if list(config.teacher) == [DEFAULT_TEACHER]:
        return DEFAULT_TEACHER
    if is_empty(named := Row("", example.metadata).get(config.teacher_key)):
        if name := next(
            (name for name in (example.dataset, DEFAULT_TEACHER) if name in config.teacher), None
        ):
            return name
    elif (name := str(named).strip()) in config.teacher:
        return name
    holds = "nothing" if is_empty(named) else f"{named!r:.80}"
    raise ValueError(
        f"its column {config.teacher_key!r} holds {holds}, and the teachers are {', '.join(config.teacher)}. "
        f'Name one there, or check distill.teacher_key. One called "{DEFAULT_TEACHER}" takes empty cells'
    )


@dataclass(frozen=True)
class Faculty:
    config: DistillConfig
    teachers: Mapping[str, Teacher]
    vocab_size: int
    """The student's."""

    async def logprobs(self, episodes: Sequence[Episode]) -> dict[str, Tensor]:
        """By episode id: its teacher's, of its sampled tokens."""
        found: dict[str, Tensor] = {}
        for teacher, own in self._classes(episodes):
            logprobs = await _logprobs(teacher, [episode.trace for episode in own])
            found |= _by_episode(own, logprobs)
        return found

    async def inputs(self, episodes: Sequence[Episode], student: Student) -> dict[str, dict[str, Tensor]]:
        """By episode id: the columns that `policy_loss` reads."""
        found: dict[str, dict[str, Tensor]] = {episode.id: {} for episode in episodes}
        for teacher, own in self._classes(episodes):
            traces = [episode.trace for episode in own]
            if self.config.over == "sampled":
                columns = {"teacher_logprobs": await _logprobs(teacher, traces)}
            else:
                columns = await self._over_sets(teacher, student, traces)
            columns["teacher_coefs"] = torch.full((len(columns["teacher_logprobs"]),), self.config.coef)
            for name, column in columns.items():
                for episode_id, part in _by_episode(own, column).items():
                    found[episode_id][name] = part
        return found

    async def _over_sets(self, teacher: Teacher, student: Student, traces: list[Trace]) -> dict[str, Tensor]:
        """An id that one of the two lacks, or that both name, is left out of a position's set."""
        over, shared = self.config.over, min(self.vocab_size, teacher.vocab_size)
        top_k = min(self.config.top_k, shared)
        ours = None if over == "teacher" else (await student(traces, Wanted(top_k=top_k))).ids
        wanted = Wanted(None if ours is None else ours.where(ours < shared, 0), top_k * (over != "student"))
        scores = await _score(teacher, traces, wanted)
        assert scores.ids is not None
        assert scores.id_logprobs is not None
        ids = scores.ids[:, : wanted.top_k]
        if ours is not None:
            is_repeated = torch.zeros_like(ours, dtype=torch.bool)
            for theirs in ids.unbind(1):
                is_repeated |= ours == theirs[:, None]
            ids = torch.cat([ids, ours.masked_fill(is_repeated, NO_ID)], dim=1)
        return {"ids": ids.where(ids < shared, NO_ID), "teacher_logprobs": scores.id_logprobs}

    def _classes(self, episodes: Sequence[Episode]) -> list[tuple[Teacher, list[Episode]]]:
        classes: dict[str, list[Episode]] = {}
        for episode in episodes:
            try:
                classes.setdefault(teacher_of(self.config, episode.example), []).append(episode)
            except ValueError as error:  # A source may make up examples.
                raise RunError(f"The example of episode {episode.id} has no teacher: {error}.") from None
        return [(self.teachers[name], own) for name, own in classes.items()]


async def _score(teacher: Teacher, traces: Sequence[Trace], wanted: Wanted) -> TokenScores:
    scores = await teacher.score([within(trace, teacher.vocab_size) for trace in traces], wanted)
    if not scores.logprobs.isfinite().all():
        raise RunError("A teacher's log-probabilities are not finite. Its weights may be damaged.")
    return scores


async def _logprobs(teacher: Teacher, traces: Sequence[Trace]) -> Tensor:
    tokens = np.concatenate([span.tokens for trace in traces for span, _ in trace.sampled_spans()])
    logprobs = (await _score(teacher, traces, Wanted())).logprobs
    return logprobs.masked_fill(torch.from_numpy(tokens >= teacher.vocab_size), _LOGPROB_OF_A_LACKED_ID)


def _by_episode(episodes: Sequence[Episode], column: Tensor) -> dict[str, Tensor]:
    parts = column.split([episode.trace.sampled_tokens for episode in episodes])
    return {episode.id: part for episode, part in zip(episodes, parts, strict=True)}
