"""One checkpoint on disk: a Hugging Face folder of the master weights, with the moments and a manifest."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from milepost.checkpoints.manifest import Damaged, Manifest, verify, write_manifest
from milepost.trainers import Position, SavedState, Snapshot

CRITIC = "critic"
_COUNTS = ("updates", "microbatch_tokens", "stretched_tokens")
Export = Callable[[Snapshot, Path], dict[Path, str]]
"""Writes a snapshot into an empty folder, as a Hugging Face model. Returns the hashes of its large files."""


class RunState(NamedTuple):
    """What a checkpoint holds besides the trainer's state. All of it is JSON."""

    step: int
    config: dict[str, Any]
    fingerprints: dict[str, str]
    parts: dict[str, Any]


class HeldState(NamedTuple):
    """A trainer's."""

    position: Position
    snapshot: Snapshot


def write_checkpoint(
    folder: Path, run: RunState, policy: HeldState, critic: HeldState | None, export: Export
) -> None:
    counts, hashes = _counts(policy.position), export(policy.snapshot, folder)
    if critic:
        counts |= _counts(critic.position, f"{CRITIC}/")
        hashes |= critic.snapshot.write(folder / CRITIC)
    dtype = str(policy.position.dtype).removeprefix("torch.")
    write_manifest(folder, Manifest(**run._asdict(), dtype=dtype, trainer=counts), hashes)


def _counts(position: Position, prefix: str = "") -> dict[str, int]:
    return {f"{prefix}{name}": getattr(position, name) for name in _COUNTS}


@dataclass(frozen=True)
class Checkpoint:
    """One that was found intact."""

    path: Path
    manifest: Manifest
    files: list[Path]

    def saved_state(self, of_critic: bool = False) -> SavedState:
        prefix = f"{CRITIC}/" if of_critic else ""
        updates, tokens, stretched = (self.manifest.trainer.get(prefix + name, 0) for name in _COUNTS)
        position = Position(updates, tokens, stretched, getattr(torch, self.manifest.dtype))
        return SavedState(self.path / prefix, self.files, position)


def newest_intact(paths: dict[int, Path]) -> tuple[Checkpoint | None, list[str]]:
    """Of the checkpoints of these steps. With it comes a sentence on each newer one's damage."""
    damage = []
    for step, path in sorted(paths.items(), reverse=True):
        try:
            manifest, files = verify(path)
            if manifest.step != step:
                raise Damaged(f"it holds step {manifest.step}")
        except Damaged as error:
            damage.append(f"The checkpoint {path} is damaged: {error}.")
        else:
            return Checkpoint(path, manifest, files), damage
    return None, damage
