"""Copies of a run's metrics in TensorBoard and in Weights & Biases. The run's own files are the record."""

import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from milepost.config import RunConfig
from milepost.errors import InputError
from milepost.runtime import atomic
from milepost.runtime.extras import import_extra


class Tracker(Protocol):
    """Constructing one writes nothing, and refuses what would keep it from starting."""

    def start(self, settings: Mapping[str, Any], resumed_step: int) -> None: ...

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        """An evaluation's step may be earlier than the last call's."""

    def close(self, has_failed: bool) -> None: ...


class Trackers:
    """One that fails is left behind with a warning, since a run is worth more than its copy."""

    def __init__(self, config: RunConfig, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._wanted = {name: _KINDS[name](config.dir) for name in config.trackers}
        self._started: dict[str, Tracker] = {}

    def start(self, settings: Mapping[str, Any], resumed_step: int) -> None:
        for name, tracker in self._wanted.items():
            with self._trying(name):
                tracker.start(settings, resumed_step)
                self._started[name] = tracker

    def log_step(self, row: Mapping[str, Any]) -> None:
        self._log(row, prefix="")

    def log_evaluation(self, row: Mapping[str, Any]) -> None:
        self._log(row, prefix=f"eval/{row.get('name')}/")

    def close(self, has_failed: bool) -> None:
        while self._started:
            name, tracker = self._started.popitem()
            with self._trying(name):
                tracker.close(has_failed)

    def _log(self, row: Mapping[str, Any], prefix: str) -> None:
        numbers = {prefix + k: v for k, v in row.items() if k != "step" and isinstance(v, int | float)}
        for name, tracker in list(self._started.items()):
            with self._trying(name):
                tracker.log(row["step"], numbers)

    @contextmanager
    def _trying(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._started.pop(name, None)
            self._warn(f"{name} failed, and gets no more of this run: {type(error).__name__}: {error}")


class _TensorBoard:
    def __init__(self, run: Path) -> None:
        import_extra("tensorboard", "tensorboard")
        self._folder = run / "tensorboard"

    def start(self, settings: Mapping[str, Any], resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Readers then leave out what an earlier start wrote for the steps that this one runs again.
        self._writer = SummaryWriter(str(self._folder), purge_step=resumed_step + 1)

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self, has_failed: bool) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, run: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Its reports would go to a third party.
        self._wandb, self._folder = import_extra("wandb", "wandb"), run
        if self._wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
            return
        try:
            if not self._wandb.login(verify=True):
                raise InputError("no key was given")
        except Exception as error:
            raise InputError(
                f"run.trackers: cannot log in to Weights & Biases: {error}\n"
                "Run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline to upload later."
            ) from None

    def start(self, settings: Mapping[str, Any], resumed_step: int) -> None:
        self._run = self._wandb.init(
            project=os.environ.get("WANDB_PROJECT", "milepost"),
            name=os.environ.get("WANDB_NAME", self._folder.name),
            id=self._lasting_id(),
            resume="allow",
            reinit="create_new",
            dir=self._folder,
            config=dict(settings),
            allow_val_change=True,
            settings=self._wandb.Settings(console="off", save_code=False, disable_git=True, quiet=True),
        )
        # Its own counter never goes back, so it could take neither a late evaluation nor a repeated step.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        self._run.log({"step": step, **numbers})

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))

    def _lasting_id(self) -> str:
        """So that a resume goes on with the same curves."""
        if not (path := self._folder / "wandb" / "id").exists():
            path.parent.mkdir(exist_ok=True)
            atomic.write_file(path, secrets.token_hex(8).encode())
        return path.read_text().strip()


_KINDS: dict[str, Callable[[Path], Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}
