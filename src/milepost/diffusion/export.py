"""Trained weights as folders that diffusers loads: a pipeline, or an adapter for `load_lora_weights`."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from milepost.diffusion.blueprint import Blueprint
from milepost.diffusion.files import ADAPTER_FILE, TRANSFORMER, WEIGHTS_STEM, PipelineFiles
from milepost.models.lora.layers import DOWN
from milepost.models.shard_files import write_file
from milepost.trainers import Snapshot

Write = Callable[[Path], object]
"""Writes weights into a folder, under the names that transformers gives its files."""
_STEM, _PREFIX = "model", f"{TRANSFORMER}."


def export(blueprint: Blueprint, weights: Snapshot, folder: Path, is_brief: bool = False) -> dict[Path, str]:
    """A folder that `is_brief` only links to the parts that are not trained."""
    if blueprint.design.adapter:
        write_adapter(blueprint, weights.write, folder)
    else:
        write_pipeline(blueprint.files, weights.write, folder, is_brief)
    return {}


def write_pipeline(base: PipelineFiles, write: Write, folder: Path, links: bool = False) -> None:
    (trained := folder / TRANSFORMER).mkdir()
    write(trained)
    for path in list(trained.iterdir()):
        if path.suffix == ".json":
            index = json.loads(path.read_bytes())
            index["weight_map"] = {name: _renamed(file) for name, file in index["weight_map"].items()}
            path.write_text(json.dumps(index, indent=2) + "\n")
        path.rename(trained / _renamed(path.name))
    for file in base.frozen_files():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        if links and file.suffix == ".safetensors":
            (folder / file).symlink_to((base.whole / file).resolve())
        else:
            shutil.copyfile(base.whole / file, folder / file)


def write_adapter(blueprint: Blueprint, write: Write, folder: Path) -> None:
    adapter = blueprint.design.adapter
    assert adapter
    with tempfile.TemporaryDirectory(
        dir=folder
    ) as shares:  # Ranks write theirs, and diffusers takes one file.
        write(Path(shares))
        factors = {
            n: t for path in sorted(Path(shares).glob("*.safetensors")) for n, t in load_file(path).items()
        }
        modules = sorted(name.removesuffix(DOWN) for name in factors if name.endswith(DOWN))
        settings = {"r": adapter.rank, "lora_alpha": adapter.alpha, "target_modules": modules}
        metadata = {
            "lora_adapter_metadata": json.dumps({_PREFIX + key: own for key, own in settings.items()})
        }
        write_file({_PREFIX + name: own for name, own in factors.items()}, folder / ADAPTER_FILE, metadata)


def read_trained(folder: Path, is_adapter: bool) -> Iterator[tuple[str, Tensor]]:
    """What `export` was given."""
    if not is_adapter:
        return PipelineFiles(str(folder)).weights()
    return ((name.removeprefix(_PREFIX), own) for name, own in load_file(folder / ADAPTER_FILE).items())


def _renamed(file: str) -> str:
    return WEIGHTS_STEM + file.removeprefix(_STEM)
