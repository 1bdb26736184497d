"""The built-in `math` reward: 1 when the reply's final answer equals the label, else 0."""

import logging
import math
import re
from decimal import Decimal
from functools import lru_cache

from math_verify import LatexExtractionConfig, parse, verify

from milepost.trace import Episode

# Only a number that ends its line: "#### 2. Add them" is a Markdown heading.
_MARKED_NUMBER = re.compile(r"####[ \t]*\$?(-?\$?\d[\d,]*(?:[./]\d+)?)\.?[ \t\r]*$", re.MULTILINE)
_PLAIN_NUMBER = re.compile(r"-?(?:\d+|\d{1,3}(?:,\d{3})+)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?")
_DELIMITER = re.compile(r"\\?\$|^\\[\[(]|\\[\])]$")
_LATEX_TEXT = re.compile(r"\\(?:text|mbox|mathrm)\w*\s*\{[^}]*\}")
_SENTENCE = re.compile(r"(?<![\\\w])[A-Za-z]{2,} [A-Za-z]{2,} [A-Za-z]{2,}")


def reward(episode: Episode) -> float:
    accepted = _accepted_answers(episode)
    answer = _final_answer(episode.text)
    return float(any(verify(expected, answer) for expected in accepted))


# math-verify's own timeouts give 0, but they cannot interrupt everything that a reply can set off.
reward.on_timeout = 0.0  # type: ignore[attr-defined]


def _accepted_answers(episode: Episode) -> list[list[object]]:
    labels = episode.label if isinstance(episode.label, list | tuple) else [episode.label]
    answers = [_parse_label(label) for label in labels]
    if not answers or not all(answers):
        where = episode.example.where or f"example {episode.example.id}"
        raise ValueError(
            f"The label at {where} is not a maths answer: {episode.label!r:.200}. "
            r"Give a number, LaTeX, or a solution with \boxed{...} or '#### ...'."
        )
    return answers


def _parse_label(label: object) -> list[object]:
    """The readings of one label: none if it has no answer."""
    if isinstance(label, bool) or not isinstance(label, str | int | float | Decimal):
        return []
    if isinstance(label, float) and not math.isfinite(label):
        return []
    return _parse_label_text(str(label))


@lru_cache(maxsize=4096)
def _parse_label_text(text: str) -> list[object]:
    if r"\boxed" not in text:
        text = text.rpartition("####")[2].strip()
        # As LaTeX, a sentence is a product of letters, which no reply would ever equal.
        if _SENTENCE.search(_LATEX_TEXT.sub("", text)):
            return []
        text = _boxed(text)
    # Only the box: if it is broken, some other formula of the solution must not stand in for it.
    box_first = LatexExtractionConfig(boxed_match_priority=0)
    readings: list[object] = parse(text, [box_first], extraction_mode="first_match")
    # What math-verify cannot parse, it hands back as a string.
    return [] if all(isinstance(reading, str) for reading in readings) else readings


def _final_answer(reply: str) -> list[object]:
    if r"\boxed" not in reply and (marked := _MARKED_NUMBER.findall(reply)):
        reply = _boxed(marked[-1])
    readings: list[object] = parse(reply)
    return readings


def _boxed(answer: str) -> str:
    answer = _DELIMITER.sub("", answer).strip()
    if _PLAIN_NUMBER.fullmatch(answer):
        answer = format(Decimal(answer.replace(",", "")), "f").removesuffix(".0")
    return rf"\boxed{{{answer}}}"


# It would print each reply that times out, in full.
logging.getLogger("math_verify").setLevel(logging.ERROR)
# The first parse builds the grammar. Doing it here keeps that off the first episode's clock.
parse(r"\boxed{\frac{1}{2}}")
