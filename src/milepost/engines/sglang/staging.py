"""Model folders that a run writes for its servers, where they cannot read `model.path` or a snapshot."""

import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from milepost.engines.sglang.scales import renames_scales, section_for_renamed_scales
from milepost.engines.sglang.witnesses import map_folder
from milepost.errors import InputError
from milepost.models import NamedWeights, Pretrained, shard_files
from milepost.models.quantisation.checkpoints import section_for
from milepost.models.quantisation.plan import Quantisation
from milepost.weights.delta.scratch import Scratch

_REMEDY = "Free some space, or set weights.dir to another folder that every engine's machine shares."


class Staging:
    """A run's fleets share one. Each enters it, and the last to leave removes the folders."""

    def __init__(self, model: Pretrained, plan: Quantisation | None, dtype: torch.dtype, home: Path) -> None:
        """Without a `plan`, the model is an FP8 checkpoint that the servers are to hold in `dtype`."""
        self.plan, self.home = plan, home.absolute()
        self.renames_scales = renames_scales(model)
        self._model, self._dtype, self._made_home = model, dtype, not home.exists()
        self._scratch: Scratch | None = None
        self._users = 0
        self._packed_snapshot: tuple[int, Path] | None = None
        self._packing = threading.Lock()

    def __enter__(self) -> Self:
        self._scratch, self._users = self._scratch or Scratch(self.home), self._users + 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._users -= 1
        if self._scratch and not self._users:
            self._scratch.remove()
            if self._made_home:
                with suppress(OSError):  # Someone else's files are in it.
                    self.home.rmdir()

    @cached_property
    def start(self) -> Path:
        """Version 0, which is written on first use, and stays for the servers that replace lost ones."""
        model, folder = self._model, self._folder("start")
        try:
            with model.reading_weights():
                self._write(chain(model.weights(), model.untrained.items()), folder)
        except OSError as error:
            raise InputError(f"Cannot write the servers' model to {folder}: {error}. {_REMEDY}") from error
        return folder

    def as_served(self, version: int, snapshot: Path) -> Path:
        """Blocks, on any thread, and may raise ValueError. Only the latest is kept."""
        if not self.plan:
            return snapshot
        with self._packing:  # All the servers ask at once.
            folder = self._folder("snapshot")
            if self._packed_snapshot != (version, snapshot):
                self._packed_snapshot = None
                try:
                    self._write(map_folder(snapshot).items(), folder)
                except OSError as error:
                    raise ValueError(f"it could not be packed into {folder}: {error}. {_REMEDY}") from error
                self._packed_snapshot = version, snapshot
            return folder

    def _folder(self, name: str) -> Path:
        assert self._scratch
        return self._scratch.path / name

    def _write(self, weights: NamedWeights, folder: Path) -> None:
        """A file at a time, since an FP8 checkpoint's matrices arrive in fp32 and would not all fit."""
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        weights = ((name, self._narrowed(tensor)) for name, tensor in weights)
        if self.plan:
            weights = self.plan.pack(weights, self._dtype, torch.device("cpu"))
        for number, tensors in enumerate(_by_file(weights)):
            shard_files.write_file(tensors, folder / f"model-{number:05}.safetensors")
        section = section_for(map_folder(folder))
        if section and self.renames_scales:
            section = section_for_renamed_scales(section)
        self._model.write_description(self._model.stop_tokens, self._dtype, folder, section)

    def _narrowed(self, tensor: Tensor) -> Tensor:
        """Vectors stay as they are, since some are held in fp32 at any precision."""
        return tensor.to(self._dtype) if tensor.ndim > 1 and tensor.is_floating_point() else tensor


def _by_file(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    tensors, size = dict[str, Tensor](), 0
    for name, tensor in weights:
        if tensors and size + tensor.nbytes > shard_files.FILE_BYTES:
            yield tensors
            tensors, size = {}, 0
        tensors[name], size = tensor.contiguous(), size + tensor.nbytes
    yield tensors
