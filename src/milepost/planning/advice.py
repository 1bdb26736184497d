"""Searches for settings with which a run fits."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from milepost.config import Config
from milepost.errors import InputError
from milepost.planning.forecast import Forecast
from milepost.planning.planner import Planner
from milepost.planning.remedies import (
    SERVER_GPUS,
    Change,
    Remedies,
    adding_gpus,
    as_arguments,
    rearranging,
    training_less,
)

_WAYS = ([rearranging], [adding_gpus], [adding_gpus, rearranging], [training_less, rearranging])
_MOST_STEPS = 12
_LEAST_GAIN = 0.05
"""Of what lacks. Or ranks would be doubled to their limit for what no number of them can divide."""

_Attempt = Callable[[Change], Forecast | None]


class Advice(NamedTuple):
    arguments: list[str]
    """To add to the command."""
    forecast: Forecast


def advise(
    planner: Planner, now: Forecast, load: Callable[[Sequence[str]], Mapping[str, Config]]
) -> list[Advice]:
    """`load` gives the configs with further overrides, so advice is checked just as it would be typed."""

    @cache
    def plan(overrides: tuple[str, ...], server_gpus: int | None) -> Forecast | None:
        try:
            return planner.forecast(now.machines._replace(server_gpus=server_gpus), load(overrides))
        except InputError:
            return None

    def attempt(change: Change) -> Forecast | None:
        settings = {key: value for key, value in change.items() if key != SERVER_GPUS}
        return plan(tuple(sorted(as_arguments(settings))), change.get(SERVER_GPUS, now.machines.server_gpus))

    found: list[Change] = []
    for way in _WAYS:
        if (change := _descend(now, way, attempt)) and (change := _pruned(change, attempt)) not in found:
            found.append(change)
    return [Advice(as_arguments(change), planned) for change in found if (planned := attempt(change))]


def _descend(now: Forecast, way: Sequence[Remedies], attempt: _Attempt) -> Change | None:
    """Each step takes the remedy that leaves the least lacking, and of equal ones the first."""
    change: Change = {}
    for _ in range(_MOST_STEPS):
        trials = (change | remedy for remedies in way for remedy in remedies(now))
        better = [
            (trial, planned)
            for trial in trials
            if (planned := attempt(trial)) and planned.lacking_bytes < (1 - _LEAST_GAIN) * now.lacking_bytes
        ]
        if not better:
            return None
        change, now = min(better, key=lambda pair: pair[1].lacking_bytes)
        if now.fits:
            return change
    return None


def _pruned(change: Change, attempt: _Attempt) -> Change:
    """Without what later steps made needless."""
    for needless in list(change):
        rest = {key: value for key, value in change.items() if key != needless}
        if (planned := attempt(rest)) and planned.fits:
            change = rest
    return change
