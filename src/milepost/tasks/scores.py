"""From whatever a reward returned to a Score."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

from milepost.trace import Episode, Score


def to_score(result: object, turns: int = 1) -> Score:
    if result is None:
        return Score(None)
    if (earned := _as_list(result)) is not None:
        return _sum_turns(earned, turns, _describe(result))
    if isinstance(result, Mapping) and result:
        return _sum_parts(result)
    if (number := finite_number(result)) is not None:
        return Score(number)
    return Score(
        None,
        failure=f"The reward returned {_describe(result)}. "
        "It must return a finite number, a dict of them, a list with one for each turn, or None.",
    )


def to_group_scores(result: object, episodes: Sequence[Episode]) -> list[Score] | Score:
    """A single Score is every episode's."""
    if result is None:
        return Score(None)
    if (results := _as_list(result)) is None or len(results) != len(episodes):
        wanted = f"It must return a list with a reward for each of its {len(episodes)} episodes."
        return Score(None, failure=f"The group reward returned {_describe(result)}. {wanted}")
    return [to_score(one, len(episode.turns)) for one, episode in zip(results, episodes, strict=True)]


def _as_list(result: Any) -> list[object] | None:
    return list(result) if isinstance(result, list | tuple) or getattr(result, "ndim", None) == 1 else None


def _sum_turns(results: list[object], turns: int, described: str) -> Score:
    earned = [number for result in results if (number := finite_number(result)) is not None]
    if not turns and results:  # An image has none, and a scorer often gives an array of one.
        if len(earned) == len(results) == 1:
            return Score(earned[0])
        return Score(None, failure=f"The reward returned {described}. It must return one finite number.")
    if not len(earned) == len(results) == turns:
        wanted = f"A list must hold a finite number for each of the episode's turns, which are {turns}."
        return Score(None, failure=f"The reward returned {described}. {wanted}")
    return Score(math.fsum(earned), turns=earned)


def _sum_parts(result: Mapping[object, object]) -> Score:
    parts = {}
    for name, value in result.items():
        if (number := finite_number(value)) is None:
            failure = f"The reward's part {name!r} is {_describe(value)}. Each part must be a finite number."
            return Score(None, failure=failure)
        parts[str(name)] = number
    return Score(math.fsum(parts.values()), parts)


def finite_number(value: Any) -> float | None:
    if getattr(value, "ndim", None) == 0:  # A scalar of numpy, PyTorch or the like.
        value = value.item()
    return float(value) if isinstance(value, Real | Decimal) and math.isfinite(value) else None


def _describe(value: object) -> str:
    return f"{reprlib.repr(value)} ({type(value).__name__})"
