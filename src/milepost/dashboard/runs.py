"""The runs under the folders that were named, and what each says of itself."""

import os
import time
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from milepost.dashboard.tail import MetricsTail
from milepost.errors import InputError
from milepost.observe.ownership import read_marker, too_new
from milepost.observe.rows import read_rows
from milepost.observe.run_folder import CONFIG, DIAGNOSES, EVALS, FINAL, METRICS

_MAX_DEPTH = 2
"""A folder of experiments, each with a run for each of its adapters."""


class ViewedRun:
    def __init__(self, path: Path) -> None:
        self.path, self.metrics = path, MetricsTail(path / METRICS)

    def pulse(self) -> dict[str, Any]:
        """Cheap. Its `revision` changes whenever `describe` would."""
        stats = []
        for name in (CONFIG, METRICS, EVALS, DIAGNOSES, FINAL):
            with suppress(OSError):
                stats.append((self.path / name).stat())
        return {
            "revision": " ".join(f"{stat.st_size}@{stat.st_mtime_ns}" for stat in stats),
            # Not whether its lock is held: to try that would refuse a run that started in the same moment.
            "quiet_s": time.time() - max((stat.st_mtime for stat in stats), default=time.time()),
        }

    def describe(self) -> dict[str, Any]:
        columns = self.metrics.columns()
        return {
            "step": columns["step"].max(initial=0),
            "is_finished": (self.path / FINAL).exists(),
            "metrics": sorted(name for name, values in columns.items() if not np.isnan(values).all()),
            "evals": read_rows(self.path / EVALS),
            "diagnoses": self._diagnoses(),
            "settings": self._settings(),
        }

    def _diagnoses(self) -> list[dict[str, Any]]:
        found, lasting = [], dict[Any, dict[str, Any]]()
        for row in read_rows(self.path / DIAGNOSES):
            if row.get("text"):
                found.append(row | {"ended": None})
                lasting[row.get("name")] = found[-1]
            elif beginning := lasting.pop(row.get("name"), None):
                beginning["ended"] = row["step"]
        return found

    def _settings(self) -> dict[str, Any]:
        try:
            return dict(_flat(tomllib.loads((self.path / CONFIG).read_text("utf-8"))))
        except (OSError, ValueError):  # A run writes them once its model has loaded.
            return {}


class Runs:
    """Constructing one refuses a folder that has nothing to show, and never will."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders, self._runs = list(dict.fromkeys(folders)), dict[str, ViewedRun]()
        for folder in self._folders:
            if not folder.is_dir():
                problem = "is a file" if folder.exists() else "does not exist"
                raise InputError(f"{folder} {problem}. Give a run's folder, which is its config's run.dir.")
            runs = list(_runs_in(folder))
            if not runs and _entries(folder):
                raise InputError(f"{folder} holds no Milepost run. Give a run's folder, or a folder of runs.")
            for path, marker in runs:
                if refusal := too_new(marker):
                    raise InputError(f"The run folder {path} {refusal[0]}. {refusal[1]}.")

    def look(self) -> dict[str, ViewedRun]:
        """By name, with those that have started since the last look."""
        found = [run for folder in self._folders for run in _runs_in(folder)]
        paths = {str(path): path for path, marker in found if not too_new(marker)}
        self._runs = {name: self._runs.get(name) or ViewedRun(path) for name, path in paths.items()}
        return self._runs

    def named(self, name: str) -> ViewedRun | None:
        return self._runs.get(name) or self.look().get(name)


def _runs_in(folder: Path, depth: int = _MAX_DEPTH) -> Iterator[tuple[Path, dict[str, Any]]]:
    if marker := read_marker(folder):
        yield folder, marker
    elif depth:
        for name in _entries(folder):
            yield from _runs_in(folder / name, depth - 1)


def _entries(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return []


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
