"""Making the paths in a table of settings absolute."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from milepost.config.adapters import ADAPTERS
from milepost.config.datasets import DATASETS


def anchor_paths(settings: dict[str, Any], folder: Path) -> None:
    """Start relative paths from `folder`. Values that are not paths are left for validation to report."""
    for (section, name), anchor in _ANCHORS.items():
        table = settings.get(section)
        if isinstance(table, dict) and name in table:
            table[name] = _anchor_each(table[name], anchor, folder)
    for tables in (settings.get(ADAPTERS), settings.get(DATASETS)):
        for own in tables.values() if isinstance(tables, dict) else ():
            if isinstance(own, dict):
                anchor_paths(own, folder)


def _anchor_each(value: Any, anchor: Callable[[str, Path], str], folder: Path) -> Any:
    if isinstance(value, dict):
        return {name: _anchor_each(item, anchor, folder) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_anchor_each(item, anchor, folder) for item in value]
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    return anchor(path, folder) if path and "\0" not in path else value


def _absolute(path: str, folder: Path) -> str:
    # Links in `path` are not followed: a link's name often carries the file type that its target's lacks.
    return os.path.normpath(folder.resolve() / os.path.expanduser(path))


def _model(name: str, folder: Path) -> str:
    if ".py:" in name:
        return _code(name, folder)
    path = _absolute(name, folder)
    cannot_be_hub_name = name.startswith((".", "~"))
    return path if cannot_be_hub_name or os.path.isdir(path) else name


def _code(setting: str, folder: Path) -> str:
    source, _, name = setting.rpartition(":")
    return f"{_absolute(source, folder)}:{name}" if source.endswith(".py") else setting


def _argument(argument: str, folder: Path) -> str:
    """Only one that starts with `./` or `../` is known to be a path."""
    return _absolute(argument, folder) if argument.startswith(("./", "../")) else argument


_ANCHORS: dict[tuple[str, str], Callable[[str, Path], str]] = {
    ("run", "dir"): _absolute,
    ("model", "path"): _model,
    ("data", "path"): _absolute,
    ("task", "reward"): _code,
    ("task", "group_reward"): _code,
    ("task", "agent"): _code,
    ("task", "source"): _code,
    ("rollout", "replay"): _absolute,
    ("schedule", "buffer"): _code,
    ("algorithm", "advantage"): _code,
    ("algorithm", "loss"): _code,
    ("train", "scratch_dir"): _absolute,
    ("distill", "teacher"): _model,
    ("weights", "dir"): _absolute,
    ("sglang", "command"): _argument,
    ("sglang", "args"): _argument,
    ("sglang", "router_command"): _argument,
    ("eval", "data"): _absolute,
    ("eval", "function"): _code,
    ("eval", "command"): _argument,
}
