"""The folder in which a run keeps its settings, metrics, samples and final model."""

import asyncio
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Self

import tomli_w

from milepost.config import Config, RunConfig
from milepost.errors import RunError
from milepost.observe.ownership import Ownership
from milepost.observe.rows import cut_rows, read_rows
from milepost.observe.samples import (
    GRID_SUFFIX,
    HELD_OUT,
    IMAGES,
    KEPT_SUFFIX,
    ROUTES_SUFFIX,
    TOKENIZER,
    encode_sequences,
    write_images,
    write_samples,
)
from milepost.observe.steps import list_steps, read_model_step, step_name, write_model_step
from milepost.observe.text import json_line
from milepost.observe.timeline import timeline_lines
from milepost.observe.trackers import Trackers
from milepost.runtime import atomic
from milepost.trace import Group, Stretch

CHECKPOINTS, FINAL, SAMPLES, TIMELINE = "checkpoints", "final", "samples", "timeline"
CONFIG, METRICS, EVALS, DIAGNOSES = "config.toml", "metrics.jsonl", "evals.jsonl", "diagnoses.jsonl"
_HEAD_START_S = 0.2
"""For the trainer, to queue up enough work that the GPU does not notice."""
_PREPARING_PAUSE_S = 0.001
"""Between two episodes, so that a trainer's thread has the GIL for most of the time."""


class RunFolder:
    """Constructing one writes nothing. An existing run's folder is locked until the `with` block ends."""

    def __init__(self, config: RunConfig, warn: Callable[[str], None] = warnings.warn) -> None:
        self.trackers = Trackers(config, warn)
        self.path = config.dir
        self.config_file = self.path / CONFIG
        self.checkpoints = self.path / CHECKPOINTS
        self.logs = self.path / "logs"
        self.scratch = self.path / "scratch"
        self.snapshots = self.path / "snapshots"
        self.weights = self.path / "weights"
        self.saved_episodes, self.has_begun = config.saved_episodes, False
        self._config = config
        self._metrics = self.path / METRICS
        self._evals = self.path / EVALS
        self._diagnoses = self.path / DIAGNOSES
        self._timeline = self.path / TIMELINE
        self._superseded = self.path / "superseded.jsonl"
        self.samples = self.path / SAMPLES
        self._final = self.path / FINAL
        self._ownership = Ownership(self.path)
        self._encoded: dict[str, list[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.trackers.close(has_failed=exception[0] is not None)
        self._ownership.release()

    def has_results(self) -> bool:
        return bool(self._final.exists() or list_steps(self.checkpoints) or read_rows(self._metrics))

    def final_step(self) -> int | None:
        """The step that `final/` holds, or None if there is no `final/`."""
        if not self._final.exists():
            return None
        if (step := read_model_step(self._final)) is None:
            raise self._ownership.refusal("holds a final/ that does not say which step it is from")
        return step

    def claim(self) -> None:
        """Creates, locks and marks the folder."""
        was_held = self._ownership.is_held
        self._ownership.take()
        if not was_held and self.has_results():
            raise self._ownership.refusal(
                "was used by another run while this one was starting",
                "Start again to resume that run, or set run.dir to a new folder",
            )

    def begin(self, config: Config, step: int) -> None:
        """Takes a claimed folder back to the moment of the checkpoint at `step`, and records the config.

        Each change is atomic and can be repeated, so the next start finishes what a kill interrupts.
        """
        assert self._ownership.is_held
        with writing(self.path):
            # These go first, so that no model stays in use without the rows that led to it.
            self._set_aside_models_after(step)
            cut_rows(self._metrics, step, self._superseded)
            is_measured_again = not step or (config.eval and config.eval.is_due(step, config.run.steps))
            cut_rows(self._evals, step - 1 if is_measured_again else step, self._superseded)
            cut_rows(self._diagnoses, step, self._superseded)
            self._remove_leftovers_after(step)
            settings = config.model_dump(exclude_none=True)
            settings["run"]["dir"] = "."  # So that a copy's config resumes the copy.
            atomic.write_file(self.config_file, tomli_w.dumps(settings).encode())
        self.trackers.start(settings, step)
        self.has_begun = True

    def write_metrics(self, metrics: Mapping[str, float | int | None]) -> None:
        self._append(self._metrics, [json_line(metrics)])
        self.trackers.log_step(metrics)

    def write_eval(self, record: Mapping[str, Any]) -> None:
        self._append(self._evals, [json_line(record)])
        self.trackers.log_evaluation(record)

    def write_diagnosis(self, record: Mapping[str, Any]) -> None:
        self._append(self._diagnoses, [json_line(record)])

    def write_timeline(self, step: int, trainer: Sequence[Stretch], groups: Sequence[Group] = ()) -> None:
        """Adds to what that step has already."""
        lines = timeline_lines(trainer, groups, self._config.saved_episodes)
        with writing(self._timeline):
            self._timeline.mkdir(exist_ok=True)
        self._append(self._timeline / f"{step_name(step)}.jsonl", lines)

    def write_tokenizer(self, tokenizer: Any) -> None:
        """Of those that transformers has, only the ones that run on `tokenizers` are a single file."""
        if self.saved_episodes and (backend := getattr(tokenizer, "backend_tokenizer", None)):
            with writing(path := self.samples / TOKENIZER):
                self.samples.mkdir(exist_ok=True)
                atomic.write_file(path, backend.to_str().encode())

    def read_metrics(self) -> list[dict[str, Any]]:
        return read_rows(self._metrics)

    def read_evals(self) -> list[dict[str, Any]]:
        return read_rows(self._evals)

    def read_diagnoses(self) -> list[dict[str, Any]]:
        return read_rows(self._diagnoses)

    async def prepare_samples(self, groups: Sequence[Group]) -> None:
        """Does most of the work of `write_samples` ahead, a little at a time. Cancel it at any point."""
        self._encoded = {}
        await asyncio.sleep(_HEAD_START_S)
        for episode in islice((e for group in groups for e in group.episodes), self._config.saved_episodes):
            await asyncio.sleep(_PREPARING_PAUSE_S)
            self._encoded[episode.id] = encode_sequences(episode)

    def write_samples(
        self, step: int, groups: Sequence[Group], advantages: Mapping[str, Sequence[float]]
    ) -> None:
        """`advantages` is keyed by episode id, and lacks unscored episodes."""
        limit, encoded, self._encoded = self._config.saved_episodes, self._encoded, {}
        if not limit:
            return
        path = self.samples / f"{step_name(step)}.jsonl"
        with writing(path):
            self.samples.mkdir(exist_ok=True)
            write_samples(path, groups, advantages, limit, self._config.save_routes, encoded)
        if self._config.save_images:
            with writing(self.path / IMAGES):
                write_images(self.path / IMAGES, groups, limit)

    def sync(self) -> None:
        """Returns once the metrics and evaluations so far would outlast a power cut."""
        for path in (self._metrics, self._evals, self._diagnoses, self.path):
            if path.exists():
                atomic.sync(path)

    @contextmanager
    def final(self) -> Iterator[Path]:
        """A folder to save the last step's model in. It becomes `final/` only once it is complete."""
        with writing(self._final), atomic.new_folder(self._final) as folder:
            yield folder
            write_model_step(folder, self._config.steps)
            self.sync()

    def _append(self, path: Path, lines: Iterable[bytes]) -> None:
        with writing(path), path.open("ab") as file:
            file.writelines(lines)

    def _set_aside_models_after(self, step: int) -> None:
        if (final_step := self.final_step()) is not None:
            atomic.set_aside(self._final, self.path / f"final-{step_name(final_step)}")
        # A run goes on from its newest intact checkpoint, so any later one is damaged.
        for saved_step, checkpoint in list_steps(self.checkpoints).items():
            if saved_step > step:
                atomic.set_aside(checkpoint, checkpoint, ".damaged")

    def _remove_leftovers_after(self, step: int) -> None:
        for saved_step, samples in list_steps(self.samples, ".jsonl").items():
            if saved_step > step:
                for suffix in (KEPT_SUFFIX, ROUTES_SUFFIX, GRID_SUFFIX):
                    samples.with_suffix(suffix).unlink(missing_ok=True)
                samples.unlink()
        grids = [(folder, GRID_SUFFIX) for folder in (self.samples / HELD_OUT).glob("*")]
        for folder, suffix in [*grids, (self._timeline, ".jsonl")]:
            for saved_step, file in list_steps(folder, suffix).items():
                if saved_step > step:
                    file.unlink()
        for folder in (self.snapshots, *self.path.glob(f"final*{atomic.PARTIAL}")):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error}") from error
