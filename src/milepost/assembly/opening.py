"""A run's folder, and where in it the run begins."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from milepost.assembly.inputs import fingerprint
from milepost.checkpoints import Start, find_start
from milepost.config import Config, DataFile, TrainConfig
from milepost.errors import InputError
from milepost.observe import Progress, RunFolder
from milepost.trace import Example

WORKBENCH = "workbench"


@dataclass(frozen=True)
class Opened:
    adapter: str
    is_workbench: bool
    config: Config
    start: Start
    folder: RunFolder
    progress: Progress

    @property
    def weights_dir(self) -> Path:
        return self.config.weights.dir or self.folder.weights

    @property
    def placement(self) -> dict[str, object]:
        """Where its trainers' state lies, as changes to `[train]`."""
        train = self.config.resolved_train
        uses_disk = "disk" in (train.optimizer_state, train.paused_state)
        folder = (train.scratch_dir or self.folder.scratch) if uses_disk else None
        return {"paused_state": train.paused_state, "scratch_dir": folder}

    @property
    def train(self) -> TrainConfig:
        return self.config.train.model_copy(update=self.placement)

    def check_data(self, examples_of: Callable[[DataFile], Sequence[Example]]) -> dict[str, str]:
        """Refuses other data than a resumed run had. Returns fingerprints, by the setting that names each."""
        fingerprints = {}
        for file in self.config.training_files:
            key = f"datasets.{file.dataset}.data.path" if file.dataset else "data.path"
            fingerprints[key] = fingerprint(examples_of(file))
            self.start.check_input(key, fingerprints[key])
        return fingerprints


def open_runs(configs: Mapping[str, Config], stack: ExitStack, is_workbench: bool) -> Iterator[Opened]:
    """Those that are not finished. Their folders stay locked until `stack` closes."""
    first = None
    for name, config in configs.items():
        progress = Progress(config.run.steps, name, beside=first)
        first = first or stack.enter_context(progress)
        progress.phase("checking the run folder")
        folder = stack.enter_context(RunFolder(config.run, progress.warn))
        start = find_start(folder, config, progress.warn)
        if start.step and (WORKBENCH in start.parts) != is_workbench:
            owner = "`milepost train`" if is_workbench else "a Workbench"
            raise InputError(f"{folder.path} holds a run of {owner}. Set run.dir to a new folder.")
        if start.finished:
            progress.note(
                f"This run has done its {start.step} steps, and its model is in {folder.path / 'final'}\n"
                "Raise run.steps to train on, or set run.dir to a new folder."
            )
            continue
        yield Opened(name, is_workbench, config, start, folder, progress)
