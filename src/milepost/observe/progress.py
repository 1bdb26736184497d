"""A run's progress: lines that stay, and on a terminal a live status line below them."""

import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from statistics import fmean
from typing import Self

import rich.progress
from rich.console import Console
from rich.table import Column

from milepost.observe.text import print_text, printable

# Metric, label and format. A line fits 80 columns.
_STEP_COLUMNS = (
    ("reward/mean", "reward", "{:.3f}"),
    ("loss", "loss", "{:.3g}"),
    ("grad_norm", "grad", "{:.3g}"),
    ("logprob_gap/max", "gap", "{:.2g}"),
    ("reply/tokens_mean", "tokens", "{:.0f}"),
    ("time/step", "time", "{:.1f}s"),
)


class Progress:
    """Prints to standard output, and warnings to standard error. Use it in a `with` block."""

    def __init__(self, steps: int, name: str = "", beside: "Progress | None" = None) -> None:
        """A name starts each line. `beside` another, it shares that one's display and `with` block."""
        self._steps, self._label = steps, name and f"{name}: "
        self._recent_step_seconds: deque[float] = deque(maxlen=20)
        self._status: rich.progress.Progress = beside._status if beside else _status_line()
        self._task = self._status.add_task("", total=steps, time_left="")

    def __enter__(self) -> Self:
        self._status.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._status.disable:
            with suppress(OSError):  # The terminal may have closed.
                self._status.stop()

    def note(self, text: str) -> None:
        print_text(self._label + text, sys.stdout)

    def warn(self, text: str) -> None:
        print_text(f"warning: {self._label}{text}", sys.stderr)

    def diagnose(self, text: str) -> None:
        print_text(f"diagnosis: {self._label}{text}", sys.stderr)

    def phase(self, text: str) -> None:
        """Say what the run is doing now. Cheap: a terminal shows it at its next redraw."""
        self._status.update(self._task, description=printable(self._label + " ".join(text.split())))

    def step(self, metrics: Mapping[str, float | int | None]) -> None:
        step = int(metrics.get("step") or self._status.tasks[self._task].completed + 1)
        if (seconds := metrics.get("time/step")) is not None:
            self._recent_step_seconds.append(seconds)
        self._status.update(self._task, completed=step, time_left=self._time_left(step))

        cells = [f"step {step}/{self._steps}"]
        for name, label, form in _STEP_COLUMNS:
            if name == "reply/tokens_mean" and "train/loss_steps" in metrics:  # Images have none.
                continue
            value = metrics.get(name)
            cells.append(f"{label} {'-' if value is None else form.format(value)}")
        self.note("  ".join(cells))

    def _time_left(self, step: int) -> str:
        if not self._recent_step_seconds or step >= self._steps:
            return ""
        return f"{timedelta(seconds=round(fmean(self._recent_step_seconds) * (self._steps - step)))} left"


def _status_line() -> rich.progress.Progress:
    """While it runs, rich moves whatever is printed to the terminal above it."""
    console = Console(soft_wrap=True)
    return rich.progress.Progress(
        rich.progress.SpinnerColumn("line"),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.fields[time_left]}"),
        rich.progress.TextColumn(
            "{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)
        ),
        console=console,
        expand=True,
        transient=True,
        refresh_per_second=4,
        redirect_stderr=sys.stderr.isatty(),
        disable=not sys.stdout.isatty() or console.is_dumb_terminal,
    )
