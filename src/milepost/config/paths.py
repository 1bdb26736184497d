"""Making the paths in a table of settings absolute."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any


def anchor_paths(settings: dict[str, Any], folder: Path) -> None:
    """Start relative paths from `folder`. Values that are not paths are left for validation to report."""
    for (section, name), anchor in _ANCHORS.items():
        table = settings.get(section)
        if isinstance(table, dict) and isinstance(value := table.get(name), str | os.PathLike) and value:
            table[name] = anchor(os.fspath(value), folder)


def _absolute(path: str, folder: Path) -> str:
    # Links in `path` are not followed: a link's name often carries the file type that its target's lacks.
    return os.path.normpath(folder.resolve() / os.path.expanduser(path))


def _model(name: str, folder: Path) -> str:
    path = _absolute(name, folder)
    cannot_be_hub_name = name.startswith((".", "~"))
    return path if cannot_be_hub_name or os.path.isdir(path) else name


def _reward(reward: str, folder: Path) -> str:
    source, _, function = reward.rpartition(":")
    return f"{_absolute(source, folder)}:{function}" if source.endswith(".py") else reward


_ANCHORS: dict[tuple[str, str], Callable[[str, Path], str]] = {
    ("run", "dir"): _absolute,
    ("model", "path"): _model,
    ("data", "path"): _absolute,
    ("task", "reward"): _reward,
    ("eval", "data"): _absolute,
}
