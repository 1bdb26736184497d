"""Reinforcement-learning post-training that trains on exactly what it sampled.

What this module exports is public. Everything else is private unless the docs name it.
"""

import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from milepost.errors import BadRequest, ContextFull, InputError, LimitReached, RunError, SandboxError
from milepost.images import Image
from milepost.schedule.buffer import Buffer
from milepost.trace import Episode, Example, Group

if TYPE_CHECKING:
    from milepost.algorithms.own import EpisodeTokens
    from milepost.config import Config
    from milepost.diffusion.losses import DenoisingStep
    from milepost.diffusion.rewards.clip import ClipScorer
    from milepost.diffusion.trace import DiffusionEpisode
    from milepost.sandboxes import Sandbox
    from milepost.sessions.chat import Reply
    from milepost.tasks.session import Session
    from milepost.tasks.tool_loop import run_tools
    from milepost.workbench import Workbench

__all__ = [
    "BadRequest",
    "Buffer",
    "ClipScorer",
    "ContextFull",
    "DenoisingStep",
    "DiffusionEpisode",
    "Episode",
    "EpisodeTokens",
    "Example",
    "Group",
    "Image",
    "InputError",
    "LimitReached",
    "Reply",
    "RunError",
    "Sandbox",
    "SandboxError",
    "Session",
    "Workbench",
    "run_tools",
    "train",
]
_IMPORTED_ON_USE = {
    "ClipScorer": "diffusion.rewards.clip",
    "DenoisingStep": "diffusion.losses",
    "DiffusionEpisode": "diffusion.trace",
    "EpisodeTokens": "algorithms.own",
    "Reply": "sessions.chat",
    "Sandbox": "sandboxes",
    "Session": "tasks.session",
    "Workbench": "workbench",
    "run_tools": "tasks.tool_loop",
}


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module 'milepost' has no attribute {name!r}")
    return getattr(importlib.import_module(f"milepost.{_IMPORTED_ON_USE[name]}"), name)


def train(
    config: "str | os.PathLike[str] | Mapping[str, Any] | Config", overrides: Sequence[str] = ()
) -> Path:
    """Trains as a TOML file, or a mapping of its sections, describes. Returns `run.dir`.

    Raises InputError for bad config or data, and RunError when a run cannot go on.
    """
    # Imported here so that reward workers, `--help` and a bad config's message need no PyTorch.
    from milepost.config import load_runs

    configs = load_runs(config, overrides)

    from milepost import loop

    return loop.train(configs)
