"""What workers will need of their machines, checked before any of them starts."""

import importlib.util
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from milepost.assembly.layout import Layout
from milepost.config import Config, TrainConfig, WeightsConfig
from milepost.config.lora import LORA_LR
from milepost.engines.sglang.entry import NO_SGLANG
from milepost.errors import InputError
from milepost.models.files import CONFIG
from milepost.models.repository import PIPELINE_INDEX
from milepost.runtime.workers import Slot

_READ_BY = {"dir": ("disk", "disk-delta"), "bucket_mib": ("broadcast", "p2p")}
_OF_ROLLOUT = ("task", "sandbox", "rollout", "schedule", "weights", "sglang")
_OF_SAMPLED_EVALUATION = ("samples_per_prompt", "temperature", "pass_reward")
_ALSO_SUPERVISED = ("rollout.prompts_per_step", "rollout.max_context_tokens", "rollout.stop_token_ids")


def check_programs(config: Config, layout: Layout) -> None:
    """On a cluster, SGLang may be on the engines' machines alone, and is looked for as they start."""
    sglang = config.sglang
    launches_here = config.rollout.backend == "sglang" and layout.rollout.slots and not layout.cluster
    if launches_here and not sglang.command and not importlib.util.find_spec("sglang"):
        raise InputError(NO_SGLANG)
    commands = {"router_command": sglang.router_command, "command": sglang.command if launches_here else ()}
    for name, command in commands.items():
        if command and not shutil.which(command[0]):
            raise InputError(
                f"sglang.{name}: there is no program {command[0]!r}. Give its path, and then each argument "
                "as an entry of its own."
            )


def check_supervised_settings(config: Config, warn: Callable[[str], None]) -> None:
    """No error, so that one config can serve for supervised training and for what follows it."""
    changed = config.model_dump(exclude_defaults=True)
    keys = [f"{section}.{name}" for section in _OF_ROLLOUT for name in changed.get(section, ())]
    keys += [f"eval.{name}" for name in changed.get("eval", ()) if name in _OF_SAMPLED_EVALUATION]
    keys += ["train.paused_state"] * (config.train.paused_state != "device")
    if idle := [key for key in keys if key not in _ALSO_SUPERVISED]:
        warn(f'{" and ".join(idle)} {"has" if len(idle) == 1 else "have"} no effect under "sft".')
    if config.train.lr == (LORA_LR if config.lora else TrainConfig().lr):
        usual = "2e-4" if config.lora else "2e-5"
        warn(f'train.lr has its default, which suits reinforcement learning. Under "sft", try {usual}.')


def check_folders(
    config: Config, layout: Layout, weights_dir: Path, stages_there: bool, warn: Callable[[str], None]
) -> None:
    transport = layout.rollout.transport
    for name, readers in _READ_BY.items():
        # No error, since `auto` may choose one of those once the same config has other counts.
        is_read = transport in readers or (name == "dir" and stages_there)
        if not is_read and getattr(config.weights, name) != getattr(WeightsConfig(), name):
            warn(f"weights.{name} has no effect, since this run uses neither {' nor '.join(readers)}.")
    if transport in _READ_BY["dir"] and (config.weights.dir or layout.cluster):
        check_shared("weights.dir", weights_dir, [*layout.trainer, *layout.rollout.slots])
    if layout.cluster:
        evaluation = layout.evaluation.slots if layout.evaluation else ()
        check_shared("run.dir", config.run.dir, [*layout.trainer, *evaluation])
        if (model := Path(config.model.path)).is_absolute():
            _check_seen(
                "model.path",
                model / (PIPELINE_INDEX if config.diffusion else CONFIG),
                [*layout.trainer, *layout.rollout.slots, *evaluation],
            )


def check_shared(key: str, folder: Path, slots: Sequence[Slot]) -> None:
    """A folder of the same name on another machine's own disk would pass a simpler check."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe = tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-")  # noqa: SIM115 - entered below
    except OSError as error:
        raise InputError(
            f"{key}: {folder} cannot be written to: {error.strerror}. Choose another."
        ) from error
    with probe:
        _check_seen(key, Path(probe.name), slots)


def _check_seen(key: str, path: Path, slots: Sequence[Slot]) -> None:
    for address, host in {slot.place.address: slot.host for slot in slots}.items():
        if not host.has(path):
            raise InputError(
                f"{key}: the machine {address} does not see {path.parent}. "
                "Put it on a file system that the cluster shares, at the same path."
            )
