"""The deterministic mode, which PyTorch keeps for a whole process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic

from milepost.config import ModelConfig


@contextmanager
def computing_as(config: ModelConfig) -> Iterator[None]:
    """Engines take it as well as trainers, since it decides which attention kernel a GPU runs."""
    settings, cudnn = torch.utils.deterministic, torch.backends.cudnn
    was_on = torch.are_deterministic_algorithms_enabled()
    before = settings.fill_uninitialized_memory, cudnn.benchmark  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(config.exact_logprobs)
    settings.fill_uninitialized_memory = cudnn.benchmark = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on)
        settings.fill_uninitialized_memory, cudnn.benchmark = before  # type: ignore[attr-defined]
