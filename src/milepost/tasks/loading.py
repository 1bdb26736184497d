"""From the `task.reward` setting to a function, or to a message that says what is wrong with it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

from milepost.errors import InputError
from milepost.runtime.user_code import load_callable
from milepost.trace import Episode

if TYPE_CHECKING:  # Workers start sooner without pydantic.
    from milepost.config.sections import TaskConfig

Reward = Callable[[Episode], object]

_BUILT_IN = {
    "math": "milepost.tasks.math_reward:reward",
    "jpeg": "milepost.diffusion.rewards.jpeg:reward",
    "pickscore": "milepost.diffusion.rewards.pickscore:reward",
}
_TRL_PARAMETERS = {"prompts", "completions", "completion_ids"}


def needs_labels(config: TaskConfig) -> bool:
    """Whether the reward is known to be useless on examples without a label."""
    return config.reward == "math"


def holds_a_model(setting: str) -> bool:
    """Whether each of the reward's workers is known to load gigabytes."""
    return setting == "pickscore"


def load_reward(setting: str) -> Reward:
    """Runs the user's module, so only a worker calls this."""
    setting = _BUILT_IN.get(setting, setting)
    source, _, name = setting.rpartition(":")
    if not source or not name:
        raise InputError(
            'Write "math", "jpeg", "pickscore", "file.py:function" or "package.module:function".'
        )
    reward: Reward = load_callable(setting)
    _check_signature(reward, name)
    return reward


def _check_signature(reward: Reward, name: str) -> None:
    try:
        # A decorator may supply some arguments of the function that it wraps.
        signature = inspect.signature(reward, follow_wrapped=False)
    except ValueError:  # Compiled functions may not declare one.
        return
    remedy = f"Write `def {name}(episode)`, and read episode.text, .messages, .label and .metadata."
    if _TRL_PARAMETERS & signature.parameters.keys():
        raise InputError(
            f"`{name}{signature}` takes a batch, as in TRL. A reward scores one episode. {remedy}"
        )
    try:
        signature.bind("episode")
    except TypeError:
        raise InputError(f"`{name}{signature}` cannot be called with one argument. {remedy}") from None
