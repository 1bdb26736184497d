"""Reinforcement-learning post-training that trains on exactly what it sampled.

What this module exports is public. Everything else is private unless the docs name it.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from milepost.errors import InputError, RunError
from milepost.schedule.buffer import Buffer
from milepost.trace import Episode, Group

if TYPE_CHECKING:
    from milepost.config import Config

__all__ = ["Buffer", "Episode", "Group", "InputError", "RunError", "train"]


def train(
    config: "str | os.PathLike[str] | Mapping[str, Any] | Config", overrides: Sequence[str] = ()
) -> Path:
    """Trains as a TOML file, or a mapping of its sections, describes. Returns the run's folder.

    Raises InputError for bad config or data, and RunError when a run cannot go on.
    """
    # Imported here so that reward workers and `--help` start without PyTorch.
    from milepost.config import load_config

    settings = load_config(config, overrides)

    from milepost import loop

    return loop.train(settings)
