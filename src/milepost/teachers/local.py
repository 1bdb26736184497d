"""A teacher in this process. It packs trees as the trainer does, so it computes a shared history once."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property

import torch

from milepost.config import TrainConfig
from milepost.errors import RunError
from milepost.hardware import free_bytes, make_current
from milepost.models import Model, TokenScores, Wanted
from milepost.trace import Trace
from milepost.trainers.batching import micro_batches
from milepost.trainers.memory import plan_budget
from milepost.trainers.scoring import score_traces


@dataclass(frozen=True)
class LocalTeacher:
    name: str
    model: Model
    config: TrainConfig
    thread: Executor
    """The trainer's, so that their passes never need memory at the same time."""
    sees_images: bool
    make_room: Callable[[], None] | None = None
    """If the trainer's ranks are other processes. Each side then frees its memory for the other."""

    @property
    def vocab_size(self) -> int:
        return self.model.architecture.vocab_size

    async def score(self, traces: Sequence[Trace], wanted: Wanted) -> TokenScores:
        if not self.sees_images and any(span.images for trace in traces for span in trace.spans()):
            raise RunError(
                f"An episode holds an image, and the teacher {self.name} lacks the student's processor."
            )
        return await asyncio.wrap_future(self.thread.submit(self._score, traces, wanted))

    @cached_property
    def _budget_tokens(self) -> int:
        """With no backward pass, it holds less than a trainer that recomputes."""
        config = self.config.model_copy(update={"recompute_activations": True, "sequence_ranks": 1})
        return plan_budget(self.model, config, free_bytes(self.model.device)).tokens

    def _score(self, traces: Sequence[Trace], wanted: Wanted) -> TokenScores:
        if self.make_room:
            self.make_room()
        make_current(self.model.device)  # Beside ranks, nothing else has chosen this thread's GPU.
        batches = micro_batches(traces, self.config, self.model.architecture, self._budget_tokens)
        scores = score_traces(self.model, traces, batches, wanted, replay=False)
        if self.make_room:
            torch.cuda.empty_cache()
        return scores
