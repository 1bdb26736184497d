"""A user's own advantage and loss. Both run in the driver and see whole episodes, however ranks cut those."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from milepost.errors import InputError, RunError
from milepost.models import TokenScores
from milepost.runtime.tracebacks import user_traceback
from milepost.runtime.user_code import load_function
from milepost.trace import Episode, Group


@dataclass(frozen=True)
class EpisodeTokens:
    """What a loss receives. Each tensor is fp32 on the CPU, with an entry for each sampled token."""

    episode: Episode
    logprobs: Tensor
    """Under the current weights. The gradient goes through these and `entropies`."""
    entropies: Tensor
    advantages: Tensor
    start_logprobs: Tensor
    """Under the weights at the start of the step."""
    sampled_logprobs: Tensor
    reference_logprobs: Tensor | None = None
    """Under the starting model, if `algorithm.kl_coef` is set."""


class UsersFunction:
    def __init__(self, key: str, function: Callable[..., Any]) -> None:
        self._key, self._function = key, function
        if inspect.iscoroutinefunction(function):
            raise InputError(f"{key}: {function.__name__} is async. Make it a plain function.")

    def _call(self, argument: object) -> Any:
        try:
            return self._function(argument)
        except (Exception, SystemExit) as error:
            raise RunError(f"{self._key} failed:\n{user_traceback(error)}") from None


class OwnAdvantage(UsersFunction):
    @classmethod
    def load(cls, setting: str) -> Self:
        return cls("algorithm.advantage", load_function("algorithm.advantage", setting, "groups"))

    def __call__(self, groups: Sequence[Group]) -> dict[str, list[float]]:
        """By episode id and turn."""
        if not (scored := [replace(group, episodes=group.scored) for group in groups if group.scored]):
            return {}
        result = self._call(tuple(scored))  # Not a list, which it could sort under us.
        try:
            return {
                episode.id: by_turn(episode, value)
                for group, values in zip(scored, _in_order(result), strict=True)
                for episode, value in zip(group.episodes, _in_order(values), strict=True)
            }
        except (TypeError, ValueError) as error:
            raise RunError(
                f"algorithm.advantage returned {result!r:.200} ({error}). Return a list for each group, with "
                "a finite number for each of its episodes, or a list of one for each of that episode's turns."
            ) from None


def _in_order(values: Any) -> Any:
    if isinstance(values, Mapping | Set):
        raise TypeError(f"a {type(values).__name__} is no list")
    return values


def by_turn(episode: Episode, value: Any) -> list[float]:
    value, turns = value.tolist() if hasattr(value, "tolist") else value, len(episode.turns) or 1
    numbers = list(value) if isinstance(value, list | tuple) else [value] * turns
    if len(numbers) != turns or not all(map(math.isfinite, numbers)):
        raise ValueError(f"episode {episode.id} has {turns} turns, and got {value!r:.80}")
    return list(map(float, numbers))


class OwnLoss(UsersFunction):
    @classmethod
    def load(cls, setting: str) -> Self:
        return cls("algorithm.loss", load_function("algorithm.loss", setting, "tokens"))

    @torch.enable_grad()
    def linearised(
        self, episodes: Sequence[Episode], now: TokenScores, inputs: Mapping[str, Tensor], weights: Tensor
    ) -> dict[str, Tensor]:
        """Each token's loss, and the slopes of their weighted sum, which a trainer carries on."""
        lengths = [episode.trace.sampled_tokens for episode in episodes]
        names = [name for name in inputs if name in EpisodeTokens.__annotations__]
        columns = [
            column.split(lengths)
            for column in (now.logprobs, now.entropies, weights, *(inputs[name] for name in names))
        ]
        parts = []
        for episode, logprobs, entropies, own_weights, *given in zip(episodes, *columns, strict=True):
            leaves = [column.clone().requires_grad_() for column in (logprobs, entropies)]
            copies = {name: column.clone() for name, column in zip(names, given, strict=True)}
            losses = self._losses(EpisodeTokens(episode, *leaves, **copies))
            slopes = torch.autograd.grad((losses * own_weights).sum(), leaves, materialize_grads=True)
            parts.append((losses.detach(), *slopes))
        joined = map(torch.cat, zip(*parts, strict=True))
        return dict(zip(("losses", "logprob_slopes", "entropy_slopes"), joined, strict=True))

    def _losses(self, tokens: EpisodeTokens) -> Tensor:
        losses = self._call(tokens)
        if not isinstance(losses, Tensor) or losses.shape != tokens.logprobs.shape:
            what = f"a tensor of {list(losses.shape)}" if isinstance(losses, Tensor) else f"{losses!r:.80}"
            raise RunError(
                f"{self._key} returned {what} for {len(tokens.logprobs)} tokens. Return a tensor with a "
                "loss for each, and leave the averaging to Milepost."
            )
        if not losses.requires_grad:
            raise RunError(
                f"{self._key} returned a tensor without a gradient. Compute it from tokens.logprobs or "
                "tokens.entropies, and to leave an episode out, return 0 * tokens.logprobs."
            )
        return losses.float()
