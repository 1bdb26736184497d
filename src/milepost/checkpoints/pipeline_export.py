"""From the checkpoint of a diffusion model's run to a folder like its `final/`, or to a merged pipeline."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from milepost.checkpoints.adapter_export import warn_of_rounding
from milepost.checkpoints.checkpoint import Checkpoint
from milepost.config import Config, load_config
from milepost.diffusion.blueprint import Blueprint, FlowSettings
from milepost.diffusion.export import write_adapter, write_pipeline
from milepost.diffusion.files import changed_file
from milepost.errors import InputError
from milepost.models.lora.layers import DOWN, UP
from milepost.models.shard_files import write_weights


@dataclass(frozen=True)
class SavedPipeline:
    """A checkpoint holds only what is trained, so the rest comes from the run's `model.path`."""

    _checkpoint: Checkpoint
    _weights: Mapping[str, Tensor]
    """Mapped from files, which outlive the checkpoint's folder."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        files = [f for f in checkpoint.files if f.parent == checkpoint.path and f.suffix == ".safetensors"]
        return cls(checkpoint, {name: weight for file in files for name, weight in load_file(file).items()})

    @property
    def is_adapter(self) -> bool:
        return bool(self._checkpoint.manifest.config["lora"])

    def write(self, folder: Path) -> None:
        base = self._open_base()
        write = partial(write_weights, self._weights, _dtypes(base))
        if self.is_adapter:
            write_adapter(base, write, folder)
        else:
            write_pipeline(base.files, write, folder)

    def merge(self, dtype: torch.dtype, trusts_code: bool, warn: Callable[[str], None], folder: Path) -> None:
        base = self._open_base()
        adapter, dtypes = base.design.adapter, _dtypes(base)
        assert adapter
        weights, learnt, lost = dict(base.files.weights()), 0.0, 0.0
        for module in (name.removesuffix(DOWN) for name in self._weights if name.endswith(DOWN)):
            up, down = (self._weights[name].to(dtypes[name]).float() for name in (module + UP, module + DOWN))
            update, name = up @ down * (adapter.alpha / adapter.rank), f"{module}.weight"
            weights[name] = (exact := weights[name].float() + update).to(dtype)
            learnt += update.square().sum().item()
            lost += (weights[name] - exact).square().sum().item()
        write_pipeline(base.files, partial(write_weights, weights, {}), folder)
        warn_of_rounding(math.sqrt(lost / learnt) if learnt else 0.0, warn)

    def _open_base(self) -> Blueprint:
        manifest, file = self._checkpoint.manifest, self._checkpoint.path.parents[1] / "config.toml"
        config = Config.model_validate(manifest.config)
        path = load_config(file).model.path if file.exists() else config.model.path  # It may have moved.
        config = config.model_copy(update={"model": config.model.model_copy(update={"path": path})})
        remedy = f"Its other parts are needed. Put it back, or correct model.path in {file}."
        try:
            base = Blueprint(FlowSettings.of(config, getattr(torch, manifest.dtype)))
        except InputError as error:
            raise InputError(f"{error} {remedy}") from None
        if changed := changed_file(manifest.fingerprints, base.files.fingerprints()):
            raise InputError(
                f"Cannot export: {path} no longer holds the pipeline that this run began with, since "
                f"{changed} differs. {remedy}"
            )
        return base


def _dtypes(base: Blueprint) -> dict[str, torch.dtype]:
    """As the engines held them."""
    return {name: weight.dtype for name, weight in base.hollow.published_weights().items()}
