"""A Hugging Face model folder whose trained tensors can be written in place."""

import json
import mmap
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from milepost.models import Pretrained
from milepost.models.quantisation.checkpoints import plain_among, section_for
from milepost.models.shard_files import plan_files, write_file, write_index
from milepost.weights.shards import Spec

_HEADER_LENGTH_BYTES = 8


def lay_out(model: Pretrained | None, specs: Sequence[Spec], folder: Path) -> dict[str, Tensor]:
    """Replaces the folder. Returns the trained tensors, mapped from their files, with no values yet."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    untrained = model.untrained if model else {}
    if model:
        _describe(model, specs, folder)
    # Every byte is written once, so that a full disk is an error here and not SIGBUS in a later patch.
    trained = {spec.name: spec for spec in specs}
    sizes = {name: item.nbytes for name, item in (untrained | trained).items()}
    write_index(sizes, folder)
    data: dict[str, Tensor] = {}
    for file, names in plan_files(sizes).items():
        tensors = {name: _blank(trained[name]) if name in trained else untrained[name] for name in names}
        write_file(tensors, folder / file)
        data.update(_map_bytes(folder / file))
    return {name: data[name].view(spec.torch_dtype).view(spec.shape) for name, spec in trained.items()}


def _describe(model: Pretrained, specs: Sequence[Spec], folder: Path) -> None:
    hollow = {spec.name: _blank(spec, "meta") for spec in specs}
    largest = max((plain_among(hollow) or hollow).values(), key=lambda tensor: tensor.nbytes)
    model.write_description(model.stop_tokens, largest.dtype, folder, section_for(model.untrained | hollow))


def _blank(spec: Spec, device: str = "cpu") -> Tensor:
    return torch.empty(spec.shape, dtype=spec.torch_dtype, device=device)


def _map_bytes(path: Path) -> Iterator[tuple[str, Tensor]]:
    """safetensors itself maps files only privately. The mapping lasts as long as any of the tensors."""
    with path.open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")))
        data = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)[file.tell() :]
    del header["__metadata__"]
    return ((name, data[slice(*entry["data_offsets"])]) for name, entry in header.items())
