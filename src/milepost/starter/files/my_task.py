"""A task to begin from: its questions, and the reward for a reply."""

import re
from collections.abc import Iterator

from milepost import Episode


def reward(episode: Episode) -> float:
    """1 when the reply ends by itself and its last number is right.

    It may also be async, return a dict of named parts, or return None to leave an episode unscored.
    """
    numbers = re.findall(r"\d+", episode.text)
    return float(episode.finish == "stop" and numbers[-1:] == [episode.label])


def questions() -> list[dict[str, str]]:
    return list(_sums(are_held_out=False))


def held_out() -> list[dict[str, str]]:
    return list(_sums(are_held_out=True))


def _sums(are_held_out: bool) -> Iterator[dict[str, str]]:
    for a in range(1, 21):
        for b in range(1, 21):
            if ((a * b + a + b) % 5 == 0) == are_held_out:  # The same for b + a, which would give it away.
                yield {"question": f"What is {a} + {b}?", "answer": str(a + b)}
