"""From the `task.reward` setting to a function, or to a message that says what is wrong with it."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from milepost.errors import InputError
from milepost.tasks.tracebacks import user_traceback
from milepost.trace import Episode

if TYPE_CHECKING:  # Workers start sooner without pydantic.
    from milepost.config.sections import TaskConfig

Reward = Callable[[Episode], object]

_BUILT_IN = {"math": "milepost.tasks.math_reward:reward"}
_TRL_PARAMETERS = {"prompts", "completions", "completion_ids"}


def needs_labels(config: TaskConfig) -> bool:
    """Whether the reward is known to be useless on examples without a label."""
    return config.reward == "math"


def load_reward(setting: str) -> Reward:
    """Runs the user's module, so only a worker calls this."""
    source, _, name = _BUILT_IN.get(setting, setting).rpartition(":")
    if not source or not name:
        raise InputError('Write "math", "file.py:function" or "package.module:function".')
    module = _import(source)
    if not hasattr(module, name):
        raise InputError(f"{source} has no `{name}`. {_suggest(module, name)}")
    reward: Reward = getattr(module, name)
    if not callable(reward):
        raise InputError(f"`{name}` is of type {type(reward).__name__}, not a function.")
    _check_signature(reward, name)
    return reward


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"There is no file {source}.")
    try:
        return _import_file(Path(source)) if is_file else _import_module(source)
    except BaseException as error:  # A script may well call sys.exit as it is imported.
        raise InputError(f"Importing {source} failed:\n{user_traceback(error)}") from None


def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    # A file named math.py must not take the place of the module that others have imported.
    name = f"{path.stem}_reward" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.append(os.getcwd())  # An installed command does not look there by itself.
    return importlib.import_module(name)


def _suggest(module: ModuleType, name: str) -> str:
    callables = {key: value for key, value in vars(module).items() if callable(value)}
    if nearest := difflib.get_close_matches(name, callables, n=1):
        return f"Did you mean `{nearest[0]}`?"
    own = [key for key, value in callables.items() if inspect.getmodule(value) is module]
    return f"It defines: {', '.join(own)}." if own else "It defines no functions."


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
