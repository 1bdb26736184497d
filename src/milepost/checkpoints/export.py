"""From a run's checkpoint to a model folder like its `final/`."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from milepost.checkpoints.adapter_export import SavedAdapter, merge_folder
from milepost.checkpoints.checkpoint import Checkpoint, newest_intact
from milepost.checkpoints.packed_export import Precisions, SavedPacked
from milepost.checkpoints.pipeline_export import SavedPipeline
from milepost.errors import InputError
from milepost.models.description import Description
from milepost.models.files import ADAPTER_CONFIG, CONFIG, ModelFiles
from milepost.models.lora.peft import holds_adapter
from milepost.models.repository import PIPELINE_INDEX
from milepost.models.shard_files import write_weights
from milepost.observe.ownership import read_marker
from milepost.observe.run_folder import CHECKPOINTS, writing
from milepost.observe.steps import list_steps, read_model_step, write_model_step
from milepost.runtime import atomic


class _SavedModel(NamedTuple):
    """Held in memory and in mapped files, which outlive the checkpoint's folder."""

    description: Description
    weights: Mapping[str, Tensor]
    trained: list[str]
    """These are held as fp32 masters, and the rest as the model has them."""
    dtype: torch.dtype

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        files, saved = ModelFiles(str(checkpoint.path)), checkpoint.saved_state()
        return cls(
            Description(files), dict(files.tensors()), list(saved.read().masters), saved.position.dtype
        )

    def write(self, folder: Path) -> None:
        # The checkpoint's own files already list the run's stop tokens.
        self.description.write((), self.dtype, folder)
        write_weights(self.weights, dict.fromkeys(self.trained, self.dtype), folder)


class _Opened(NamedTuple):
    step: int
    saved: _SavedModel | SavedAdapter | SavedPacked | SavedPipeline
    newer_damage: list[str]


def export_run(
    run_dir: Path,
    out: Path,
    step: int | None,
    warn: Callable[[str], None] = warnings.warn,
    merge_as: torch.dtype | None = None,
    trusts_code: bool = False,
    packed: bool = False,
) -> int:
    """Exports `step`, or else the newest intact checkpoint, and returns its step. The run may be going."""
    model = run_dir if holds_adapter(run_dir) or list_steps(run_dir / CHECKPOINTS) else run_dir / "final"
    # Merging and packing need no master weights, and so no checkpoint.
    own_step = read_model_step(model) if packed or (merge_as and holds_adapter(model)) else None
    if own_step is None and not read_marker(run_dir):
        runs = sorted(path.parent.name for path in run_dir.glob("*/run.json"))
        remedy = f"one of those in it: {', '.join(runs)}" if runs else "the folder that run.dir named"
        raise InputError(f"{run_dir} is not a Milepost run's folder. Give {remedy}.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Export to a new one.")
    precisions = Precisions.of(run_dir) if packed else None
    if own_step is not None:
        if step not in (None, own_step):
            raise InputError(f"{model} holds step {own_step}, not {step}.")
        if merge_as:
            return _write(partial(merge_folder, model, merge_as, trusts_code, warn), own_step, out)
        assert precisions
        return _write(partial(SavedPacked.of_folder(precisions, model).write, warn), own_step, out)
    opened = _open_beside_a_live_run(run_dir.absolute(), step, precisions)
    for sentence in opened.newer_damage:
        warn(sentence)
    saved = opened.saved
    write: Callable[[Path], None] = (
        partial(saved.write, warn) if isinstance(saved, SavedPacked) else saved.write
    )
    if merge_as:
        if not isinstance(saved, SavedAdapter) and not (
            isinstance(saved, SavedPipeline) and saved.is_adapter
        ):
            raise InputError(f"The run {run_dir} trained a whole model, so there is no adapter to --merge.")
        write = partial(saved.merge, merge_as, trusts_code, warn)
    return _write(write, opened.step, out)


def _write(write: Callable[[Path], None], step: int, out: Path) -> int:
    with writing(out), _filling(out.resolve()) as folder:
        write(folder)
        write_model_step(folder, step)
    return step


@contextmanager
def _filling(out: Path) -> Iterator[Path]:
    """A folder that exists is not replaced, since it may be a mount point or a shell's working directory."""
    staged = out / "export" if out.exists() else out
    with atomic.new_folder(staged) as folder:
        yield folder
    if staged != out:
        # Without its config, no reader takes the folder for a whole model.
        for path in sorted(
            staged.iterdir(), key=lambda path: path.name in (CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX)
        ):
            path.rename(out / path.name)
        staged.rmdir()


def _open_beside_a_live_run(run_dir: Path, step: int | None, precisions: Precisions | None) -> _Opened:
    """A checkpoint that is retired while it is read looks damaged, or lacks files unnoticed: choose again."""
    while True:
        paths = _candidates(run_dir, step)
        try:
            opened = _open(paths, precisions)
        except Exception:
            if all(path.exists() for path in paths.values()):
                raise
        else:
            if paths[opened.step].exists():
                return opened


def _candidates(run_dir: Path, step: int | None) -> dict[int, Path]:
    paths = list_steps(run_dir / CHECKPOINTS)
    if not paths:
        raise InputError(f"The run {run_dir} has no checkpoint. A finished run's model is in its final/.")
    if step is not None and step not in paths:
        raise InputError(
            f"The run {run_dir} has no checkpoint of step {step}. It has: {', '.join(map(str, paths))}."
        )
    return paths if step is None else {step: paths[step]}


def _open(paths: dict[int, Path], precisions: Precisions | None) -> _Opened:
    checkpoint, damage = newest_intact(paths)
    if not checkpoint:
        raise InputError("\n  ".join(["There is nothing intact to export.", *damage]))
    if precisions:
        return _Opened(checkpoint.manifest.step, SavedPacked.of(precisions, checkpoint), damage)
    if checkpoint.manifest.config.get("diffusion"):
        return _Opened(checkpoint.manifest.step, SavedPipeline.of(checkpoint), damage)
    kind = SavedAdapter if holds_adapter(checkpoint.path) else _SavedModel
    return _Opened(checkpoint.manifest.step, kind.of(checkpoint), damage)
