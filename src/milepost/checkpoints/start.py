"""Deciding where a run starts. Nothing here writes to disk, so a refusal changes nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from milepost.checkpoints.changes import changes_to_scores, flatten, forbidden_changes
from milepost.checkpoints.checkpoint import Checkpoint, newest_intact
from milepost.config import Config
from milepost.config.file import read_settings
from milepost.errors import InputError
from milepost.observe import RunFolder
from milepost.observe.steps import list_steps
from milepost.trainers import Trainable


@dataclass(frozen=True)
class Start:
    _config: Config
    _warn: Callable[[str], None]
    _checkpoint: Checkpoint | None = None
    finished: bool = False
    """`final/` already holds the last step, so there is nothing to do."""

    @property
    def step(self) -> int:
        """The last step that is done."""
        if self.finished:
            return self._config.run.steps
        return self._checkpoint.manifest.step if self._checkpoint else 0

    @property
    def parts(self) -> dict[str, Any]:
        return self._checkpoint.manifest.parts if self._checkpoint else {}

    @property
    def fingerprints(self) -> dict[str, str]:
        return self._checkpoint.manifest.fingerprints if self._checkpoint else {}

    def check_input(self, key: str, fingerprint: str, changed_part: str = "") -> None:
        """Refuses an input whose content is not what the checkpoint was trained on, wherever it now lies."""
        if not self._checkpoint:
            return
        saved = self._checkpoint.manifest
        if saved.fingerprints.get(key, fingerprint) != fingerprint:
            old, new = flatten(saved.config)[key], flatten(self._config.model_dump())[key]
            raise InputError(
                f"Cannot resume {self._config.run.dir}: {key} is {new}, whose content differs from what "
                f"{old} held when step {saved.step} was saved{changed_part and f', in {changed_part}'}. "
                "Restore the original, or set run.dir to a new folder."
            )

    def restore(self, trainer: Trainable, critic: Trainable | None = None) -> None:
        if not self._checkpoint:
            return
        trainer.restore(saved := self._checkpoint.saved_state())
        if critic:
            critic.restore(self._checkpoint.saved_state(of_critic=True))
        # An automatic precision follows the hardware, which may have changed.
        if (dtype := saved.position.dtype) != trainer.dtype:
            self._warn(f"The run has computed in {dtype} so far, and goes on in {trainer.dtype} here.")


def find_start(folder: RunFolder, config: Config, warn: Callable[[str], None]) -> Start:
    if not folder.has_results():
        return Start(config, warn)
    final_step = folder.final_step()
    checkpoint, damage = newest_intact(list_steps(folder.checkpoints))
    start = Start(config, warn, checkpoint, finished=final_step == config.run.steps)

    if damage and not checkpoint and not start.finished:
        raise _refusal(
            folder,
            "none of its checkpoints is intact",
            damage,
            "Restore one from a backup, or set run.dir to a new folder",
        )
    _check_settings(folder, config, checkpoint, steps_done=max(start.step, final_step or 0))
    if final_step and not checkpoint and not start.finished:
        raise _refusal(
            folder,
            f"it finished at step {final_step}, and has no checkpoint to go on from",
            [],
            "To train its model further, set model.path to its final/ and run.dir to a new folder",
        )

    for sentence in damage:
        warn(sentence if start.finished else f"{sentence} It is set aside, and step {start.step} is used.")
    if checkpoint and not start.finished and (keys := changes_to_scores(checkpoint.manifest.config, config)):
        warn(f"Evaluations from here on do not compare with earlier ones, since {', '.join(keys)} changed.")
    if not start.step:
        warn("The run ended before its first checkpoint, so it starts again from the beginning.")
    elif final_step and start.step < final_step:
        warn(
            f"The run finished at step {final_step}, but must go on from the checkpoint of step {start.step}."
        )
    return start


def _check_settings(
    folder: RunFolder, config: Config, checkpoint: Checkpoint | None, steps_done: int
) -> None:
    if checkpoint:
        changes = forbidden_changes(checkpoint.manifest.config, config, checkpoint.manifest.fingerprints)
    else:
        changes = forbidden_changes(_read_saved_settings(folder), config, fingerprinted=())
    if config.run.steps < steps_done:
        changes.append(f"run.steps is {config.run.steps}, but the run has already done {steps_done}")
    if changes:
        raise _refusal(
            folder,
            "its settings have changed",
            changes,
            "Change them back to resume it, or set run.dir to a new folder to start another run",
        )


def _read_saved_settings(folder: RunFolder) -> dict[str, Any]:
    try:
        return read_settings(folder.config_file)
    except InputError as error:
        reason = f"its {folder.config_file.name} is missing or damaged"
        raise _refusal(folder, reason, [], "Set run.dir to a new folder") from error


def _refusal(folder: RunFolder, reason: str, details: list[str], remedy: str) -> InputError:
    listed = "".join(f"\n  {line}" for line in details)
    return InputError(f"Cannot resume {folder.path}: {reason}.{listed}\n{remedy}.")
