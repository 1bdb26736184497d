"""An adapter as the folder that PEFT reads."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from milepost.config import LoraConfig
from milepost.models.files import ADAPTER_CONFIG
from milepost.models.lora.layers import DOWN, EXPERTS, UP, Adapter
from milepost.models.shard_files import write_file

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_WRAPPERS = {f".{EXPERTS}.gate_up_proj": f".{EXPERTS}.base_layer", f".{EXPERTS}.down_proj": f".{EXPERTS}"}
"""PEFT wraps the experts' module once for each of its two tensors, the first innermost."""


def write_adapter(factors: Mapping[str, Tensor], adapter: Adapter, base: str, folder: Path) -> None:
    # Whole names, since PEFT would also find a short one in a vision tower, or among the experts.
    matrices = {
        name.removesuffix(DOWN): factors[name].ndim for name in sorted(factors) if name.endswith(DOWN)
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        "target_modules": [name for name, axes in matrices.items() if axes == 2],
    }
    if stacks := [name for name, axes in matrices.items() if axes == 3]:
        config["target_parameters"] = stacks
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    write_file(dict(_stored(*factor) for factor in factors.items()), folder / ADAPTER_WEIGHTS)


def holds_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def read_settings(folder: Path) -> tuple[str, LoraConfig]:
    """The base and the settings of an adapter that `write_adapter` wrote."""
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    experts = (name.rpartition(".")[0] for name in config.get("target_parameters", ()))
    targets = (*config["target_modules"], *experts)
    return config["base_model_name_or_path"], LoraConfig(
        rank=config["r"], alpha=config["lora_alpha"], targets=targets
    )


def read_adapter(folder: Path) -> dict[str, Tensor]:
    """The factors that `write_adapter` was given."""
    rank = json.loads((folder / ADAPTER_CONFIG).read_bytes())["r"]
    return dict(_held(name, tensor, rank) for name, tensor in load_file(folder / ADAPTER_WEIGHTS).items())


def _stored(name: str, factor: Tensor) -> tuple[str, Tensor]:
    """PEFT has no axis for experts. They are the outer part of A's rows, and the inner of B's columns."""
    for ours, theirs in _WRAPPERS.items():
        if name.endswith(ours + DOWN):
            name, factor = name.replace(ours, theirs), factor.flatten(0, 1)
        elif name.endswith(ours + UP):
            name, factor = name.replace(ours, theirs), factor.permute(1, 2, 0).flatten(1)
    return _PREFIX + name, factor.contiguous()


def _held(name: str, stored: Tensor, rank: int) -> tuple[str, Tensor]:
    name = name.removeprefix(_PREFIX)
    for ours, theirs in _WRAPPERS.items():
        if name.endswith(theirs + DOWN):
            return name.replace(theirs, ours), stored.unflatten(0, (-1, rank))
        if name.endswith(theirs + UP):
            return name.replace(theirs, ours), stored.unflatten(1, (rank, -1)).permute(2, 0, 1).contiguous()
    return name, stored
