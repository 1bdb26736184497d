"""A trainer's tensors on their way to a folder, and back. The files do not depend on the number of ranks."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from milepost.models.lora.peft import holds_adapter, read_adapter
from milepost.models.shard_files import plan_files, write_file, write_index
from milepost.weights.buckets import fill_buckets
from milepost.weights.shards import GatheredWeights

MODEL, MEANS, SQUARES = ".", "optimizer/means", "optimizer/squares"
"""Where the weights and Adam's two moments lie in a folder."""
MASTERS = "optimizer/masters"
"""If the model is an average of the weights that the optimizer moves, those lie here."""
_GATHERED_BYTES = 2**28
"""At a time. A mixture of experts has too many weights for a collective each."""
COPY_SHARE = 0.5
"""The most of a host's free memory that a copy of the state may take. Training needs some meanwhile."""


class Position(NamedTuple):
    """What training has changed besides tensors."""

    updates: int
    """Those applied so far. It is Adam's count for every weight, and the learning rate's position."""
    microbatch_tokens: int
    stretched_tokens: int
    """These two decide the order in which gradients are summed, and so their last bits."""
    dtype: torch.dtype
    """What the model computed in."""


class TrainerState(NamedTuple):
    """Of the trained weights: in fp32, under their Hugging Face names."""

    masters: Mapping[str, Tensor]
    means: Mapping[str, Tensor]
    squares: Mapping[str, Tensor]


class SavedState(NamedTuple):
    folder: Path
    files: Sequence[Path]
    position: Position

    def read(self) -> TrainerState:
        """The tensors are mapped from their files, so they take no memory of their own."""
        masters, means, squares = (self._tensors(self.folder / part) for part in (MASTERS, MEANS, SQUARES))
        return TrainerState(masters or self.read_model(), means, squares)

    def read_model(self) -> dict[str, Tensor]:
        """Of its weights, those that are trained."""
        weights = read_adapter(self.folder) if holds_adapter(self.folder) else self._tensors(self.folder)
        trained = {name for part in (MEANS, SQUARES) for name in self._tensors(self.folder / part)}
        return {name: weight for name, weight in weights.items() if name in trained}

    def _tensors(self, folder: Path) -> dict[str, Tensor]:
        files = [file for file in self.files if file.parent == folder and file.suffix == ".safetensors"]
        return {name: tensor for file in files for name, tensor in load_file(file).items()}


class RankSnapshot:
    """The files that one rank writes. Ranks take them in turn, so that none holds more than its share."""

    def __init__(
        self,
        parts: Mapping[str, GatheredWeights],
        untrained: Mapping[str, Tensor],
        copy: bool,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        """Without a copy, tensors are gathered as they are written, which all ranks must then do at once."""
        self._parts, self._untrained, self._rank, self._ranks = parts, untrained, rank, ranks
        self._sizes = {part: {spec.name: spec.nbytes for spec in parts[part].specs} for part in parts}
        self._sizes[MODEL] |= {name: tensor.nbytes for name, tensor in untrained.items()}
        self.nbytes = sum(sum(sizes.values()) for sizes in self._sizes.values())
        self.dtype = parts[MODEL].specs[0].torch_dtype
        self._files = _draining(list(self._gather(copy))) if copy else self._gather(copy)

    def write(self, folder: Path) -> dict[Path, str]:
        hashes = {}
        try:
            for part, sizes in self._sizes.items():
                (folder / part).mkdir(parents=True, exist_ok=True)
                if self._rank == 0:
                    write_index(sizes, folder / part)
            for file, tensors in self._files:
                write_file(tensors, folder / file)
                hashes[folder / file] = hash_file(folder / file, sync=self._ranks > 1)
                tensors.clear()  # Before the next file's are gathered.
        except OSError:
            for _ in self._files:  # The other ranks are still gathering theirs.
                pass
            raise
        return hashes

    def _gather(self, copy: bool) -> Iterator[tuple[Path, dict[str, Tensor]]]:
        """In rounds of a file for each rank. Were one written sooner, the others would wait for it."""
        files = [(part, *file) for part, sizes in self._sizes.items() for file in plan_files(sizes).items()]
        specs = {part: {spec.name: spec for spec in weights.specs} for part, weights in self._parts.items()}
        for first in range(0, len(files), self._ranks):
            ours = []
            for rank, (part, file, names) in enumerate(files[first : first + self._ranks]):
                tensors = {name: self._untrained[name] for name in names if name not in specs[part]}
                gathered = [specs[part][name] for name in names if name not in tensors]
                for bucket in fill_buckets(gathered, _GATHERED_BYTES):
                    wholes = self._parts[part].gather(own := [spec.name for spec in bucket])
                    for name, tensor in zip(own, wholes, strict=True) if rank == self._rank else ():
                        tensors[name] = tensor.to("cpu", copy=copy or self._ranks > 1)
                ours += [(Path(part, file), tensors)] * (rank == self._rank)
            yield from ours


def _draining(files: list[tuple[Path, dict[str, Tensor]]]) -> Iterator[tuple[Path, dict[str, Tensor]]]:
    """Each file's memory is let go once it has been written."""
    while files:
        yield files.pop()


def hash_file(path: Path, sync: bool = False) -> str:
    with path.open("rb") as file:
        if sync:  # No other machine can push out what this one has cached.
            os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()
