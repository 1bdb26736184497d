"""Which columns hold the prompt, the label and the id."""

import difflib
import re
from collections.abc import Callable, Sequence
from typing import Any

from milepost.data.listing import listing
from milepost.data.row import Row, fold, is_empty, unpack
from milepost.errors import InputError

Ranking = tuple[tuple[str, ...], ...]
"""Usual names, best first. Names in one tuple have an equal claim."""

PROMPT_NAMES: Ranking = (
    ("prompt",),
    ("messages", "conversation", "conversations"),
    ("question", "problem", "query"),
    ("instruction", "input"),
    ("text",),
)
CAPTION_NAMES: Ranking = (("prompt",), ("caption", "text"), ("description",), ("messages",))
LABEL_NAMES: Ranking = (
    ("reward_model.ground_truth",),
    ("ground_truth", "final_answer", "expected_answer", "correct_answer"),
    ("answer", "label"),
    ("answers", "target", "gold", "reference"),
    ("solution",),
    ("output", "completion", "response"),
)
IMAGE_NAMES: Ranking = (
    ("decoded_image",),
    ("images", "image"),
    ("image_paths", "image_path", "image_file", "image_urls", "image_url", "img"),
)
ID_NAMES = ("id", "unique_id", "uid", "uuid", "task_id", "problem_id", "idx", "index", "extra_info.index")


class Columns:
    """The column names of a file. A key that this class returns is spelled as the rows spell it."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows
        self.names = list(dict.fromkeys(name for row in rows for name in row.cells))

    def find(self, key: str) -> str | None:
        """The file's spelling of a key, if it has that key."""
        if key in self.names:
            return key
        head, dot, rest = key.partition(".")
        for name in self.names:
            if fold(name) == fold(key):
                return name
            nested = f"{name}.{rest}"
            if dot and fold(name) == fold(head) and any(row.get(nested) is not None for row in self._rows):
                return nested
        return None

    def prompt_key(self, given: str | None, *, label_key: str | None, ranking: Ranking = PROMPT_NAMES) -> str:
        if given is not None:
            return self._require(given, "prompt_key")
        if key := self._best(ranking, "prompt_key", taken=label_key):
            return key
        raise InputError(
            f"found no prompt among the columns {listing(self.names)}. Set prompt_key to the prompt's column."
            + self._suggest([name for rank in ranking for name in rank])
        )

    def label_key(self, given: str | None, *, prompt_key: str, ranking: Ranking = LABEL_NAMES) -> str | None:
        if given is not None:
            return self._require(given, "label_key") if given else None
        return self._best(ranking, "label_key", taken=prompt_key)

    def image_key(self, given: str | None, holds_images: Callable[[Any], bool]) -> str | None:
        if given is not None:
            return self._require(given, "image_key") if given else None
        ranking = tuple(
            tuple(name for name in rank if self.any_cell(name, holds_images)) for rank in IMAGE_NAMES
        )
        return self._best(ranking, "image_key", taken=None)

    def any_cell(self, name: str, test: Callable[[Any], bool]) -> bool:
        key = self.find(name)
        return key is not None and any(test(row.get(key)) for row in self._rows)

    def ids(self, positions: Sequence[int]) -> list[str]:
        """Ids for the rows at these positions: from a column that tells them apart, else the positions."""
        for key in filter(None, map(self.find, ID_NAMES)):
            values = [self._rows[position].get(key) for position in positions]
            # pandas and spreadsheets turn 12 into 12.0 once a column has a gap.
            ids = [re.sub(r"^(\d+)\.0$", r"\1", str(value).strip()) for value in values]
            if len(set(ids)) == len(ids) and not any(map(is_empty, values)):
                return ids
        return [str(position) for position in positions]

    def _require(self, key: str, setting: str) -> str:
        if found := self.find(key):
            return found
        raise InputError(
            f"{setting} is {key!r}, which no row has. Set it to one of the columns {listing(self.names)}."
            + self._suggest([key])
        )

    def _best(self, ranking: Ranking, setting: str, *, taken: str | None) -> str | None:
        taken = taken and self.find(taken)
        for rank in ranking:
            keys = [key for key in map(self.find, rank) if key and key != taken]
            filled = [key for key in keys if not all(is_empty(row.get(key)) for row in self._rows)]
            for rival in filled[1:]:
                self._check_agreement(filled[0], rival, setting)
            if keys:
                return (filled or keys)[0]
        return None

    def _check_agreement(self, key: str, rival: str, setting: str) -> None:
        for row in self._rows:
            if str(row.get(key)).strip() != str(row.get(rival)).strip():
                raise InputError(
                    f"both {key!r} and {rival!r} could be meant, and they differ at {row.where}. "
                    f"Set {setting} to one of them."
                )

    def _suggest(self, wanted: Sequence[str]) -> str:
        keys = list(self.names)
        for name, value in self._rows[0].cells.items():
            if isinstance(nested := unpack(value), dict):
                keys += [f"{name}.{inner}" for inner in nested]

        def likeness(key: str) -> float:
            spellings = fold(key), fold(key).rpartition(".")[2]
            return max(difflib.SequenceMatcher(None, a, fold(b)).ratio() for a in spellings for b in wanted)

        nearest = max(keys, key=likeness, default="")
        return f" Did you mean {nearest!r}?" if likeness(nearest) >= 0.6 else ""
