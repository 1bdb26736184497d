"""An evaluator's process, and the files that take its output."""

import os
from collections.abc import Sequence
from pathlib import Path

from milepost.runtime import LocalProcess, python_command

_CHILD = Path(__file__).with_name("child.py")
_READ_BYTES = 2**20
_SHOWN_LINES = 10
_SHOWN_CHARACTERS = 2000


def function_command(setting: str) -> list[str]:
    """Checks the function. With a model folder as one more argument, it calls it."""
    return [*python_command(f"import runpy; runpy.run_path({str(_CHILD)!a}, run_name='__main__')"), setting]


class Program:
    def __init__(self, command: Sequence[str], log: Path) -> None:
        """Starts it. Standard output goes to `log` with the suffix .out, and standard error with .err."""
        self._stdout, self._stderr = log.with_suffix(".out"), log.with_suffix(".err")
        log.parent.mkdir(parents=True, exist_ok=True)
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.process = LocalProcess(command, stdout=stdout, stderr=stderr)

    def last_line(self) -> str | None:
        """Of standard output."""
        lines = _last_lines(self._stdout)
        return lines[-1] if lines else None

    def errors(self) -> str:
        return _tail(self._stderr)

    def describe_output(self) -> str:
        tails = {path: _tail(path) for path in (self._stdout, self._stderr)}
        return "".join(f"\nThe end of {path}:\n{tail}" for path, tail in tails.items() if tail)


def _tail(path: Path) -> str:
    return "\n".join(_last_lines(path)[-_SHOWN_LINES:])[-_SHOWN_CHARACTERS:]


def _last_lines(path: Path) -> list[str]:
    """Without the blank ones. A log may be too large to read whole."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _READ_BYTES))
        return [line.decode(errors="replace") for line in file.read().splitlines() if line.strip()]
