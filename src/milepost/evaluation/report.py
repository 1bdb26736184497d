"""Tells evals.jsonl and the terminal what came of each point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from milepost.evaluation.results import Measured, Result, Skipped
from milepost.evaluation.summary import Row, describe_result
from milepost.observe import Progress


class Report:
    def __init__(
        self, write: Callable[[Mapping[str, Any]], None], progress: Progress, earlier: Sequence[Row]
    ) -> None:
        """`earlier` holds the rows that a resumed run wrote before."""
        self.earlier = earlier
        self._write, self._progress = write, progress
        self._first_rows = {row["name"]: row for row in reversed(earlier) if "skipped" not in row}

    def point(self, step: int, results: Sequence[Result], *, lag_steps: int, is_last: bool) -> None:
        for result in results:
            row = {"step": step, **result.row()}
            match result:
                case Skipped():
                    self._write(row)
                    self._progress.warn(describe_result(result, step))
                case Measured():
                    self._write(row | {"lag_steps": lag_steps})
                    first = self._first_rows.get(result.name)
                    self._progress.note(describe_result(result, step, first, replies=is_last or not first))
                    self._first_rows.setdefault(result.name, row)

    def waiting_for(self, steps: Sequence[int]) -> None:
        self._progress.phase(f"waiting for the evaluation of step {', then '.join(map(str, steps))}")
