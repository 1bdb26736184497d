"""Says when a symptom begins and when it ends, and nothing in between."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from milepost.config import Config
from milepost.observe.symptoms import SYMPTOMS, WINDOW_STEPS, Case, Row, Window
from milepost.observe.traits import Traits


class Finding(NamedTuple):
    name: str
    text: str | None
    """None when the symptom has gone."""


class Diagnoses:
    def __init__(
        self, config: Config, traits: Traits, metrics: Sequence[Row], findings: Sequence[Row]
    ) -> None:
        """`metrics` and `findings` are the rows that a resumed run wrote before."""
        self._config, self._traits = config, traits
        self._first, self._recent = list(metrics[:WINDOW_STEPS]), list(metrics[-2 * WINDOW_STEPS :])
        last_words = {row["name"]: row["text"] for row in findings}
        self._lasting = {name for name, text in last_words.items() if text}

    def after(self, step: Row) -> Iterator[Finding]:
        self._first = [*self._first, step][:WINDOW_STEPS]
        self._recent = [*self._recent, step][-2 * WINDOW_STEPS :]
        for name, symptom in SYMPTOMS.items() if self._config.rolls_out else ():
            if name not in self._lasting and (text := symptom(self._case(steps_ago=0))):
                self._lasting.add(name)
                yield Finding(name, text)
            # Absent for a whole window, or one that is near its limit would flicker.
            elif name in self._lasting and not any(symptom(self._case(ago)) for ago in range(WINDOW_STEPS)):
                self._lasting.remove(name)
                yield Finding(name, None)

    def _case(self, steps_ago: int) -> Case:
        latest = self._recent[: max(0, len(self._recent) - steps_ago)][-WINDOW_STEPS:]
        return Case(self._config, self._traits, Window(self._first), Window(latest))
