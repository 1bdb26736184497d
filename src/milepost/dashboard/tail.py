"""Follows `metrics.jsonl`, which a live run adds to and a resume cuts back, as a column for each metric."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost.observe.rows import parse_row

Column = NDArray[np.float64]
_CHUNK_BYTES = 2**22
_NUMBERS = (float, int)


class MetricsTail:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._forget()

    def columns(self) -> dict[str, Column]:
        """As of now. They are equally long, with NaN for a step that lacks the metric."""
        try:
            self._catch_up()
        except FileNotFoundError:
            self._forget()
        return self._columns

    def _forget(self) -> None:
        self._columns: dict[str, Column] = {"step": np.empty(0)}
        self._offset, self._last_line = 0, b""

    def _catch_up(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # A repeated step has other times.
                self._forget()
                file.seek(0)
            while lines := [line for line in file.readlines(_CHUNK_BYTES) if line.endswith(b"\n")]:
                self._add([row for line in lines if (row := parse_row(line))])
                self._offset, self._last_line = self._offset + sum(map(len, lines)), lines[-1]
                file.seek(self._offset)  # Back before a line that is still being written.

    def _add(self, rows: Sequence[dict[str, Any]]) -> None:
        absent = np.full(len(self._columns["step"]), np.nan)
        self._columns = {
            name: np.concatenate([self._columns.get(name, absent), _column(rows, name)])
            for name in set(self._columns).union(*rows)
        }


def _column(rows: Sequence[dict[str, Any]], name: str) -> Column:
    values = (row.get(name) for row in rows)
    return np.array([value if isinstance(value, _NUMBERS) else np.nan for value in values], np.float64)
