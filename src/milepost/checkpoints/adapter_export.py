"""From the checkpoint of a LoRA run to an adapter like its `final/`, or to a merged model."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from milepost.checkpoints.checkpoint import CRITIC, Checkpoint
from milepost.checkpoints.fingerprints import model_fingerprint
from milepost.config import LoraConfig, ModelConfig
from milepost.errors import InputError
from milepost.models import Architecture, Pretrained
from milepost.models.description import GENERATION, as_list
from milepost.models.lora.merging import write_merged
from milepost.models.lora.peft import ADAPTER_WEIGHTS, read_adapter, read_settings
from milepost.models.lora.targets import adapted
from milepost.models.shard_files import write_file
from milepost.weights.checksum import fp32_checksums

_NOTABLE_ROUNDING = 0.05


@dataclass(frozen=True)
class SavedAdapter:
    """Held in memory and in mapped files, which outlive the checkpoint's folder."""

    _checkpoint: Checkpoint
    _factors: Mapping[str, Tensor]
    _stored: Mapping[str, Tensor]
    """The same, as PEFT names them and lays them out."""
    _other_files: Mapping[Path, bytes]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        folder = checkpoint.path
        others = [file for file in checkpoint.files if file.suffix != ".safetensors"]
        contents = {file.relative_to(folder): file.read_bytes() for file in others}
        contents = {
            path: data for path, data in contents.items() if path.parts[0] not in ("optimizer", CRITIC)
        }
        return cls(checkpoint, read_adapter(folder), load_file(folder / ADAPTER_WEIGHTS), contents)

    def write(self, folder: Path) -> None:
        for path, data in self._other_files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_bytes(data)
        write_file(self._as_computed(self._stored), folder / ADAPTER_WEIGHTS)

    def merge(self, dtype: torch.dtype, trusts_code: bool, warn: Callable[[str], None], folder: Path) -> None:
        config, base = self._checkpoint.manifest.config, self._open_base(trusts_code)
        shape = adapted(base, base.architecture, LoraConfig.model_validate(config["lora"]))
        _merge(
            base,
            shape,
            self._as_computed(self._factors),
            self._other_files[Path(GENERATION)],
            dtype,
            warn,
            folder,
        )

    def _as_computed(self, masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        dtype = self._checkpoint.saved_state().position.dtype
        return {name: master.to(dtype) for name, master in masters.items()}

    def _open_base(self, trusts_code: bool) -> Pretrained:
        """Whether its code is run is for whoever exports to say, not for the checkpoint."""
        manifest = self._checkpoint.manifest
        model = ModelConfig.model_validate(manifest.config["model"])
        base = Pretrained(model.path, trusts_code, model.image_args)
        with base.reading_weights():
            checksums = fp32_checksums(base.weights(), torch.device("cpu"))
        if model_fingerprint(base, checksums) != manifest.fingerprints["model.path"]:
            raise InputError(
                f"Cannot merge: {model.path} no longer holds the model that this adapter was trained on. "
                "Put that model back there, or export the adapter alone."
            )
        return base


def merge_folder(
    adapter: Path, dtype: torch.dtype, trusts_code: bool, warn: Callable[[str], None], folder: Path
) -> None:
    """Of an adapter that Milepost wrote, which unlike a checkpoint has no hash of its base."""
    name, config = read_settings(adapter)
    base = Pretrained(name, trusts_code)
    warn(
        f"{adapter} is no checkpoint, so nothing shows that {name} is still the model that it was trained on."
    )
    shape = adapted(base, base.architecture, config)
    _merge(base, shape, read_adapter(adapter), (adapter / GENERATION).read_bytes(), dtype, warn, folder)


def _merge(
    base: Pretrained,
    shape: Architecture,
    factors: Mapping[str, Tensor],
    generation: bytes,
    dtype: torch.dtype,
    warn: Callable[[str], None],
    folder: Path,
) -> None:
    base.write_description(as_list(json.loads(generation).get("eos_token_id")), dtype, folder)
    warn_of_rounding(write_merged(base, shape, factors, dtype, folder), warn)


def warn_of_rounding(rounding: float, warn: Callable[[str], None]) -> None:
    if rounding > _NOTABLE_ROUNDING:
        warn(
            f"Rounding the merged weights changed them by {rounding:.0%} of what was learnt. To keep "
            "that, use the adapter as it is, or merge in fp32 and load the model in fp32."
        )
