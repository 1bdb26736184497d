"""A step's timeline: a line for the trainer, and one for each saved episode."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from pydantic_core import to_json

from milepost.observe.text import joined, json_line
from milepost.trace import Group, Stretch

_DIGITS = 4


def timeline_lines(trainer: Sequence[Stretch], groups: Sequence[Group], max_episodes: int) -> Iterator[bytes]:
    yield _line(None, trainer)
    episodes = ((group, episode.id) for group in groups for episode in group.episodes)
    for group, episode in islice(episodes, max_episodes):
        if stretches := group.stretches.get(episode):
            yield _line(episode, stretches)


def _line(episode: str | None, stretches: Iterable[Stretch]) -> bytes:
    rows = [
        (kind, round(began, _DIGITS), round(ended, _DIGITS), versions)
        for kind, began, ended, versions in sorted(stretches, key=lambda stretch: stretch.began)
    ]
    return joined(json_line({"episode_id": episode}), to_json({"stretches": rows}) + b"\n")
