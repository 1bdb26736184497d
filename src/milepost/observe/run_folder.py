"""The folder in which a run keeps its settings, metrics, samples and final model."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import tomli_w
from filelock import FileLock, Timeout

from milepost.config import Config, RunConfig
from milepost.errors import InputError, RunError
from milepost.observe.samples import sample_records
from milepost.observe.text import json_line
from milepost.trace import Group

FORMAT_VERSION = 1


class RunFolder:
    """Constructing one only checks the folder. `start` claims it, until the `with` block ends."""

    def __init__(self, config: RunConfig) -> None:
        self.path = config.dir
        self._saved_episodes = config.saved_episodes
        self._marker = self.path / "run.json"
        self._lock_file = self.path / "run.lock"
        self._metrics = self.path / "metrics.jsonl"
        self._evals = self.path / "evals.jsonl"
        self._samples = self.path / "samples"
        self._final = self.path / "final"
        self._partial_final = self.path / "final.partial"
        # The system drops this lock when its process dies, so a killed run never blocks the next.
        self._lock = FileLock(self._lock_file, blocking=False, thread_local=False)

        with self._claiming():
            self._check_writable()
            self._check_is_ours()
            if self._lock_file.exists():
                self._lock.acquire()
                self._lock.release()
            self._check_has_no_results()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def start(self, config: Config) -> None:
        with self._claiming():
            self.path.mkdir(parents=True, exist_ok=True)
            # Loading a model takes minutes, in which the folder may have changed: check it again.
            self._check_is_ours()
            self._lock.acquire()
            self._check_has_no_results()
            self._marker.write_bytes(
                json_line({"format_version": FORMAT_VERSION, "milepost_version": version("milepost")})
            )
            self._clear_failed_start()
            (self.path / "config.toml").write_bytes(
                tomli_w.dumps(config.model_dump(exclude_none=True)).encode()
            )

    def write_metrics(self, metrics: Mapping[str, float | int | None]) -> None:
        self._append(self._metrics, metrics)

    def write_eval(self, record: Mapping[str, Any]) -> None:
        self._append(self._evals, record)

    def write_samples(self, step: int, groups: Sequence[Group], advantages: Mapping[str, float]) -> None:
        """`advantages` is keyed by episode id, and lacks unscored episodes."""
        if not self._saved_episodes:
            return
        path = self._samples / f"step-{step:06}.jsonl"
        with _writing(path):
            self._samples.mkdir(exist_ok=True)
            with path.open("wb") as file:
                file.writelines(map(json_line, sample_records(groups, advantages, self._saved_episodes)))

    @contextmanager
    def final(self) -> Iterator[Path]:
        """A folder to save the model in. It becomes `final/` only once it is complete."""
        with _writing(self._final):
            self._partial_final.mkdir()
            try:
                yield self._partial_final
            except BaseException:
                shutil.rmtree(self._partial_final, ignore_errors=True)
                raise
            self._partial_final.rename(self._final)

    def _append(self, path: Path, record: Mapping[str, Any]) -> None:
        with _writing(path), path.open("ab") as file:
            file.write(json_line(record))

    def _clear_failed_start(self) -> None:
        self._evals.unlink(missing_ok=True)
        for samples in self._samples.glob("step-*.jsonl"):
            samples.unlink()
        shutil.rmtree(self._partial_final, ignore_errors=True)

    def _check_writable(self) -> None:
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise self._refusal(f"cannot be created, because {nearest} is a file")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise self._refusal(f"cannot be written, because {nearest} is read-only to you")

    def _check_is_ours(self) -> None:
        is_empty = not self.path.exists() or set(self.path.iterdir()) <= {self._lock_file}
        if not is_empty and not self._has_marker():
            raise self._refusal("holds files that are not a Milepost run's")

    def _has_marker(self) -> bool:
        try:
            marker = json.loads(self._marker.read_bytes())
        except (FileNotFoundError, ValueError):
            return False
        return isinstance(marker, dict) and "milepost_version" in marker

    def _check_has_no_results(self) -> None:
        if self._final.exists() or (self._metrics.exists() and self._metrics.stat().st_size):
            raise self._refusal("holds an earlier run's results, which are never overwritten")

    @contextmanager
    def _claiming(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            raise self._refusal("is in use by a run that is still going") from None
        except OSError as error:
            raise self._refusal(f"cannot be written: {error.strerror}") from None

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"The run folder {self.path} {reason}. Set run.dir to a new folder.")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error}") from error
