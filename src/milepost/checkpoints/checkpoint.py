"""One checkpoint on disk: a Hugging Face folder of the master weights, with the moments and a manifest."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from milepost.checkpoints.manifest import Damaged, Manifest, verify, write_manifest
from milepost.models import NamedWeights
from milepost.models.pretrained import write_shards
from milepost.trainers import TrainerState

Export = Callable[[NamedWeights, Path], None]
"""Writes weights into an empty folder, as a Hugging Face model."""

_MEANS, _SQUARES = "optimizer/means", "optimizer/squares"


class RunState(NamedTuple):
    """What a checkpoint holds besides the trainer's state. All of it is JSON."""

    step: int
    config: dict[str, Any]
    fingerprints: dict[str, str]
    parts: dict[str, Any]


def write_checkpoint(folder: Path, run: RunState, state: TrainerState, export: Export) -> None:
    export(state.masters.items(), folder)
    for name, moment in [(_MEANS, state.means), (_SQUARES, state.squares)]:
        (folder / name).mkdir(parents=True)
        write_shards(moment, torch.float32, folder / name)
    manifest = Manifest(
        **run._asdict(),
        dtype=str(state.dtype).removeprefix("torch."),
        trainer={"updates": state.updates, "microbatch_tokens": state.microbatch_tokens},
    )
    write_manifest(folder, manifest)


@dataclass(frozen=True)
class Checkpoint:
    """One that was found intact."""

    path: Path
    manifest: Manifest
    files: list[Path]

    def trainer_state(self) -> TrainerState:
        """Its tensors are mapped from their files, so they take no memory of their own."""
        return TrainerState(
            masters=self._tensors(self.path),
            means=self._tensors(self.path / _MEANS),
            squares=self._tensors(self.path / _SQUARES),
            updates=self.manifest.trainer["updates"],
            microbatch_tokens=self.manifest.trainer["microbatch_tokens"],
            dtype=getattr(torch, self.manifest.dtype),
        )

    def _tensors(self, folder: Path) -> dict[str, Tensor]:
        shards = [file for file in self.files if file.parent == folder and file.suffix == ".safetensors"]
        return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}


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
