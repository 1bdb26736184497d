"""Weights as safetensors files, in Hugging Face's layout."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

FILE_BYTES = 2**31


def plan_files(sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """From each weight's bytes to each file's weights."""
    split = split_state_dict_into_shards_factory(
        {name: [sizes[name]] for name in sorted(sizes)},
        get_storage_size=sum,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=FILE_BYTES,
    )
    return split.filename_to_tensors


def write_weights(tensors: Mapping[str, Tensor], casts: Mapping[str, torch.dtype], folder: Path) -> None:
    """They are copied a file at a time, and keep their dtypes unless `casts` has others."""
    dtypes = {name: casts.get(name, tensor.dtype) for name, tensor in tensors.items()}
    sizes = {name: tensor.numel() * dtypes[name].itemsize for name, tensor in tensors.items()}
    write_index(sizes, folder)
    for file, names in plan_files(sizes).items():
        write_file({name: tensors[name].to("cpu", dtypes[name]) for name in names}, folder / file)


def write_index(sizes: Mapping[str, int], folder: Path) -> None:
    """A single file needs none."""
    if len(files := plan_files(sizes)) > 1:
        weight_map = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def write_file(tensors: dict[str, Tensor], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors ignores the umask.
    try:
        save_file(tensors, path, metadata={"format": "pt", **(metadata or {})})
    except SafetensorError as error:  # It reports a full disk as an error of its own.
        raise OSError(str(error)) from error
    path.chmod(usual_mode)
