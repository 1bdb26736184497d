"""From a quantised run's weights to a model folder with the codes and scales that its engines held."""

import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from milepost.checkpoints.checkpoint import Checkpoint
from milepost.config import ModelConfig, RolloutConfig
from milepost.errors import InputError
from milepost.kernels.formats import Fp8
from milepost.models import Pretrained
from milepost.models.architecture import dtype_of
from milepost.models.quantisation.checkpoints import section_for
from milepost.models.quantisation.plan import Quantisation
from milepost.models.quantisation.selection import quantised
from milepost.models.shard_files import write_weights

_EMBEDDING = "model.embed_tokens.weight"


class Precisions(NamedTuple):
    """A run's settings, which no resume can change."""

    model: ModelConfig
    for_rollout: str | None

    @classmethod
    def of(cls, run_dir: Path) -> Self:
        try:
            settings = tomllib.loads((file := run_dir / "config.toml").read_text(encoding="utf-8"))
            model = ModelConfig.model_validate(settings.get("model"))
            for_rollout = RolloutConfig.model_validate(settings.get("rollout")).precision
        except (OSError, ValueError) as error:
            raise InputError(f"--packed needs the run's settings, and cannot read {file}: {error}") from error
        if not (model.is_quantised or for_rollout):
            raise InputError(f"The run {run_dir} used no low precision, so there is nothing to pack.")
        if "lora" in settings:
            raise InputError(
                f"The run {run_dir} trained an adapter, and packing would round most of it away. "
                "Export it without --packed."
            )
        return cls(model, for_rollout)


class SavedPacked(NamedTuple):
    """Held in memory and in mapped files, which outlive their folder."""

    pretrained: Pretrained
    weights: Mapping[str, Tensor]
    untrained: Mapping[str, Tensor]
    plan: Quantisation
    dtype: torch.dtype

    @classmethod
    def of(cls, precisions: Precisions, checkpoint: Checkpoint) -> Self:
        return cls.of_folder(precisions, checkpoint.path)._replace(
            dtype=checkpoint.saved_state().position.dtype
        )

    @classmethod
    def of_folder(cls, precisions: Precisions, folder: Path) -> Self:
        pretrained = Pretrained(str(folder))
        plan = quantised(pretrained, pretrained.architecture, *precisions).quantisation
        assert plan
        with pretrained.reading_weights():
            weights = dict(pretrained.weights())
        return cls(pretrained, weights, pretrained.untrained, plan, weights[_EMBEDDING].dtype)

    def write(self, warn: Callable[[str], None], folder: Path) -> None:
        if fault := _fault_of_transformers(self.plan, self.weights):
            warn(f"transformers 5.17 does not load this export correctly, and may not say so: {fault}.")
        plain = [name for name in self.weights if name not in self.plan.unit_of]
        tensors = {
            **self.untrained,
            **dict(self.plan.pack(self.weights.items(), self.dtype, torch.device("cpu"))),
        }
        # The run's own files already list its stop tokens.
        self.pretrained.write_description((), self.dtype, folder, section_for(tensors))
        write_weights(tensors, {name: dtype_of(name, self.dtype) for name in plain}, folder)


def _fault_of_transformers(plan: Quantisation, weights: Iterable[str]) -> str | None:
    if isinstance(plan.format, Fp8):
        for unit in plan.units:
            for name, rows in zip(unit.weights, unit.heights, strict=True):
                if any(side > Fp8.BLOCK and side % Fp8.BLOCK for side in (rows, unit.inputs)):
                    return f"where it unpacks FP8, as on a CPU, it takes the blocks of {name} to be equal"
        return None
    are_packed = {name in plan.unit_of for name in weights if ".experts." in name}
    if False in are_packed:
        return "it leaves out experts that are not quantised"
    if are_packed and plan.format.name in ("mxfp8", "nvfp4"):
        return f"it misreads the scales of experts in {plan.format.name}"
    return None
