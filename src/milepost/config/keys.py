"""The settings by their dotted names, and the nearest right name for a wrong one."""

from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from milepost.config.datasets import DATASETS
from milepost.config.values import Section
from milepost.config.whole import Config


def plain_type(annotation: Any) -> Any:
    """A type without its constraints and its `| None`."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return plain_type(next(part for part in get_args(annotation) if part is not NoneType))
    return annotation


SECTIONS: dict[str, type[Section]] = {
    name: plain_type(field.annotation) for name, field in Config.model_fields.items() if name != DATASETS
}
KEYS: dict[str, FieldInfo] = {
    f"{section}.{name}": field
    for section in SECTIONS
    for name, field in SECTIONS[section].model_fields.items()
}

# What other frameworks call a setting, where spelling alone would not lead to ours.
_OTHER_NAMES = {
    "adv_estimator": "algorithm.advantage",
    "batch_size": "rollout.prompts_per_step",
    "beta": "algorithm.kl_coef",
    "dataset": "data.path",
    "dtype": "model.precision",
    "epsilon": "algorithm.clip_low",
    "epsilon_high": "algorithm.clip_high",
    "gamma": "algorithm.discount",
    "guidance_scale": "diffusion.guidance",
    "num_inference_steps": "diffusion.steps",
    "num_frames": "diffusion.frames",
    "gradient_checkpointing": "train.recompute_activations",
    "group_size": "rollout.samples_per_prompt",
    "lora_alpha": "lora.alpha",
    "lora_rank": "lora.rank",
    "loss_agg_mode": "algorithm.average",
    "loss_type": "algorithm.name",
    "lam": "algorithm.gae_lambda",
    "learning_rate": "train.lr",
    "max_completion_length": "rollout.max_new_tokens",
    "max_steps": "run.steps",
    "max_tokens": "rollout.max_new_tokens",
    "model_name": "model.path",
    "model_name_or_path": "model.path",
    "num_generations": "rollout.samples_per_prompt",
    "output_dir": "run.dir",
    "r": "lora.rank",
    "save_steps": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
    "target_modules": "lora.targets",
}


def nearest_key(section: str | None, name: str) -> str | None:
    """The key that was probably meant. Of keys with one name, that in `section` wins, or else the first."""
    keys_by_name: dict[str, str] = {}
    for key in sorted(KEYS, key=lambda key: not key.startswith(f"{section}.")):
        keys_by_name.setdefault(key.partition(".")[2], key)
    keys_by_name = _OTHER_NAMES | keys_by_name
    matches = get_close_matches(name.lower(), keys_by_name, n=1, cutoff=0.7)
    return keys_by_name[matches[0]] if matches else None


def nearest_section(name: str) -> str | None:
    return next(iter(get_close_matches(name.lower(), [*SECTIONS, DATASETS, "adapters"], n=1)), None)
