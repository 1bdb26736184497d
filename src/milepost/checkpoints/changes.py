"""Which settings may differ when a run is resumed."""

import json
import os
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from pydantic_core import to_jsonable_python

from milepost.config import Config
from milepost.config.datasets import DATASETS
from milepost.config.distill import is_url
from milepost.config.keys import KEYS

# Whatever is not listed here must stay, so a new setting is fixed until someone decides otherwise.
_MAY_CHANGE = (
    "run.dir",
    "run.steps",
    "run.saved_episodes",
    "run.save_routes",
    "run.save_images",
    "run.trackers",
    "model.device",
    "task.reward_timeout_s",
    "task.reward_workers",
    "task.episode_timeout_s",
    "sandbox.*",
    "rollout.backend",
    "rollout.take_turns",
    "rollout.engines",
    "rollout.gpus",
    "rollout.engine_timeout_s",
    "rollout.max_running_requests",
    "rollout.kv_cache_tokens",
    "schedule.max_refused_groups",
    "train.backend",
    "train.ranks",
    "train.replicas",
    "train.pipeline_ranks",
    "train.tensor_ranks",
    "train.transformer_engine",
    "train.sequence_ranks",
    "train.expert_ranks",
    "train.gpus",
    "train.rank_timeout_s",
    "train.optimizer_state",
    "train.paused_state",
    "train.scratch_dir",
    "train.tokens_per_microbatch",
    "train.recompute_activations",
    "train.share_prefixes",
    "distill.timeout_s",
    "diffusion.samples_per_pass",
    "diffusion.eval_steps",
    "weights.*",
    "sglang.*",
    "cluster.*",
    "checkpoint.*",
    "eval.*",
)
_DECIDE_SCORES = (
    "eval.temperature",
    "eval.pass_reward",
    "eval.function",
    "eval.command",
    "diffusion.eval_steps",
)
_CODE_THAT_MAY_MOVE = (
    "task.reward",
    "task.group_reward",
    "task.agent",
    "task.source",
    "schedule.buffer",
    "algorithm.advantage",
    "algorithm.loss",
)


def forbidden_changes(saved: Mapping[str, Any], config: Config, fingerprinted: Collection[str]) -> list[str]:
    """A line for each. The inputs under `fingerprinted` keys may move, since their content is checked."""
    # A setting that was added after the run began had, in effect, its default, unless its section was off.
    off = tuple(
        f"{name}." for name, field in Config.model_fields.items() if not (field.default or saved.get(name))
    )
    places = {"": ("",), **{f"{DATASETS}.{name}.": ("data.", "task.") for name in saved.get(DATASETS) or ()}}
    defaults = {
        place + key: to_jsonable_python(field.get_default(call_default_factory=True))
        for place, sections in places.items()
        for key, field in KEYS.items()
        if not field.is_required() and key.startswith(sections) and not key.startswith(off)
    }
    before, now = defaults | flatten(saved), flatten(config.model_dump(mode="json"))
    lines = []
    for key in now | before:
        old, new = before.get(key), now.get(key)
        setting = key.split(".", 2)[-1] if key.startswith(f"{DATASETS}.") else key
        if key in fingerprinted or any(fnmatchcase(setting, pattern) for pattern in _MAY_CHANGE):
            continue
        if setting not in (*KEYS, "weight"):
            lines.append(f"{key} was {_show(old)}, and is not a setting in this version of Milepost")
        elif _what_matters(setting, old) != _what_matters(setting, new):
            lines.append(f"{key} was {_show(old)}, and is now {_show(new)}")
    return lines


def changes_to_scores(saved: Mapping[str, Any], config: Config) -> list[str]:
    """The settings that now give another result under an evaluation's old name."""
    before, now = flatten(saved), flatten(config.model_dump(mode="json"))
    if "eval.data" not in before.keys() & now.keys():
        return []
    keys = [key for key in _DECIDE_SCORES if key in now and before.get(key, now[key]) != now[key]]
    same_files = all(now["eval.data"].get(name, path) == path for name, path in before["eval.data"].items())
    return keys if same_files else [*keys, "eval.data"]


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Tables of settings, as JSON values under dotted keys."""
    flat = {
        f"{section}.{name}": to_jsonable_python(value)
        for section, table in settings.items()
        if isinstance(table, Mapping) and section != DATASETS
        for name, value in table.items()
    }
    for name, own in (settings.get(DATASETS) or {}).items():
        keys = {"weight": own.get("weight"), **flatten(own)}
        flat |= {f"{DATASETS}.{name}.{key}": value for key, value in keys.items()}
    return flat


def _what_matters(key: str, value: Any) -> Any:
    if key == "distill.teacher" and isinstance(value, dict):  # A server may start again elsewhere.
        return {name: "served" if is_url(place) else place for name, place in value.items()}
    return os.path.basename(value) if key in _CODE_THAT_MAY_MOVE and value else value


def _show(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
