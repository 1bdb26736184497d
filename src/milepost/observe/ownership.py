"""Making sure that a folder is a run's, and that only one run uses it at a time."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from milepost.errors import InputError
from milepost.observe.text import json_line
from milepost.runtime import atomic

FORMAT_VERSION = 1
_MARKER, _LOCK = "run.json", "run.lock"


class Ownership:
    """Constructing one checks the folder, and locks it if it is already a run's."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # The system drops this lock when its process dies, so a killed run never blocks the next.
        self._lock = FileLock(path / _LOCK, blocking=False, thread_local=False)
        with self._refusing():
            self._check_writable()
            self._check_is_ours()
            if read_marker(path):
                self._lock.acquire()

    @property
    def is_held(self) -> bool:
        return self._lock.is_locked

    def take(self) -> None:
        """Creates, locks and marks the folder."""
        with self._refusing():
            self._path.mkdir(parents=True, exist_ok=True)
            self._check_is_ours()  # It may have changed since it was first checked.
            self._lock.acquire()
            if not read_marker(self._path):
                marker = {"format_version": FORMAT_VERSION, "milepost_version": version("milepost")}
                atomic.write_file(self._path / _MARKER, json_line(marker))

    def release(self) -> None:
        self._lock.release(force=True)

    def refusal(self, reason: str, remedy: str = "Set run.dir to a new folder") -> InputError:
        return InputError(f"The run folder {self._path} {reason}. {remedy}.")

    def _check_writable(self) -> None:
        nearest = next(path for path in (self._path, *self._path.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise self.refusal(f"cannot be created, because {nearest} is a file")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise self.refusal(f"cannot be written, because {nearest} is read-only to you")

    def _check_is_ours(self) -> None:
        marker = read_marker(self._path)
        left_by_a_killed_claim = {_LOCK, _MARKER + atomic.PARTIAL}
        if not marker and self._path.exists() and set(os.listdir(self._path)) - left_by_a_killed_claim:
            raise self.refusal("holds files that are not a Milepost run's")
        if marker and (refusal := too_new(marker)):
            raise self.refusal(*refusal)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            raise self.refusal(
                "is in use by a run that is still going", "Stop that run, or set run.dir to a new folder"
            ) from None
        except OSError as error:
            raise self.refusal(f"cannot be written: {error.strerror}") from None


def read_marker(folder: Path) -> dict[str, Any] | None:
    """None unless the folder is a run's."""
    try:
        marker = json.loads((folder / _MARKER).read_bytes())
    except (OSError, ValueError):
        return None
    return marker if isinstance(marker, dict) and "milepost_version" in marker else None


def too_new(marker: dict[str, Any]) -> tuple[str, str] | None:
    """The reason and the remedy, if this Milepost cannot read that run."""
    if marker.get("format_version") == FORMAT_VERSION:
        return None
    return (
        f"has format version {marker.get('format_version')}, which is newer than this Milepost reads",
        f"Upgrade to Milepost {marker['milepost_version']} or later",
    )
