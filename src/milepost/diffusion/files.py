"""A diffusers pipeline's files."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from milepost.errors import InputError
from milepost.models.repository import PIPELINE_INDEX, Repository
from milepost.runtime.extras import import_extra
from milepost.trainers.snapshots import hash_file

TRANSFORMER = "transformer"
WEIGHTS_STEM = "diffusion_pytorch_model"
ADAPTER_FILE = "pytorch_lora_weights.safetensors"
_LIBRARIES = ("diffusers", "transformers")
_SETTING = "model.path"
_VARIANTS = (".fp16", ".bf16", ".non_ema")


def diffusers() -> Any:
    import_extra("accelerate", "diffusion")
    return import_extra("diffusers", "diffusion")


class PipelineFiles(Repository):
    def __init__(self, name: str) -> None:
        self.name = name
        if not Path(name, PIPELINE_INDEX).exists():
            if Path(name, ADAPTER_FILE).exists() or Path(name, "final", ADAPTER_FILE).exists():
                raise self.refusal(
                    "it holds an adapter, not a pipeline. Make one with "
                    "`milepost export RUN_DIR OUT --merge fp32`"
                )
            if Path(name).is_dir() and not Path(name, "final", PIPELINE_INDEX).exists():
                raise self.refusal(
                    f"it has no {PIPELINE_INDEX}. Give a whole diffusers pipeline's folder, or for a "
                    "language model remove [diffusion]"
                )
        super().__init__(name, PIPELINE_INDEX, f"{TRANSFORMER}/{WEIGHTS_STEM}.safetensors")
        self.index = self.read_json(PIPELINE_INDEX)
        entries = {part: e for part, e in self.index.items() if isinstance(e, list) and len(e) == 2}
        self.absent = [part for part, (library, _) in entries.items() if library is None]
        self.parts: dict[str, tuple[str, str]] = {
            part: (library, kind) for part, (library, kind) in entries.items() if library is not None
        }
        """Each with its library and class."""

    def check_parts(self) -> None:
        for part, (library, _) in self.parts.items():
            if library not in _LIBRARIES or not part.isidentifier():
                raise self.refusal(
                    f"its {part!r} is not of diffusers or transformers, and no other code is run"
                )

    def config_of(self, part: str, file: str = "config.json") -> dict[str, Any]:
        if not (config := self.read_json(f"{part}/{file}")):
            raise self.refusal(f"it has no {part}/{file}. Download the whole pipeline again")
        return config

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The transformer's, mapped from their files."""
        return self._stored()

    @cached_property
    def whole(self) -> Path:
        """Its folder, once all of it has been downloaded."""
        if Path(self.name).is_dir():
            return self.folder
        try:
            return Path(diffusers().DiffusionPipeline.download(self.name, use_safetensors=True))
        except (OSError, ValueError) as error:
            raise self.refusal(f"the hub did not supply all of it: {error}") from error

    def frozen_files(self) -> list[Path]:
        """All that loading needs but the transformer's weights, relative to `whole`."""
        files = []
        for part in self.parts:
            names = sorted(path.name for path in (self.whole / part).glob("*") if path.is_file())
            is_network = any(name.endswith(".safetensors") for name in names)
            files += [Path(part, name) for name in names if _is_needed(name, is_network)]
        return [Path(PIPELINE_INDEX), *(file for file in files if not _is_trained(file))]

    def fingerprints(self) -> dict[str, str]:
        """How a checkpoint knows its run's pipeline, wherever that now lies: as a whole, and file by file."""
        paths = {file.as_posix(): self.whole / file for file in self.frozen_files()}
        paths |= {f"{TRANSFORMER}/{path.name}": path for path in self.weight_files()}
        try:
            with ThreadPoolExecutor() as threads:
                digests = dict(zip(paths, threads.map(hash_file, paths.values()), strict=True))
        except OSError as error:
            raise InputError(f"model.path: {error.filename} cannot be read: {error.strerror}.") from error
        whole = hashlib.blake2b(json.dumps(digests, sort_keys=True).encode(), digest_size=16).hexdigest()
        return {_SETTING: whole} | {f"{_SETTING}/{name}": digest for name, digest in digests.items()}


def changed_file(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """One that differs between two `fingerprints`, or else nothing."""
    keys = (key for key in sorted({*before, *now}) if before.get(key) != now.get(key))
    return next((key.partition("/")[2] for key in keys if key.startswith(f"{_SETTING}/")), "")


def _is_needed(name: str, is_network: bool) -> bool:
    """Whether others are there depends on how the pipeline was downloaded."""
    if name.startswith(".") or name.endswith(".md") or any(variant in name for variant in _VARIANTS):
        return False
    return (
        not is_network or name == "config.json" or name.endswith((".safetensors", ".safetensors.index.json"))
    )


def _is_trained(file: Path) -> bool:
    return file.parts[0] == TRANSFORMER and ".safetensors" in file.name
