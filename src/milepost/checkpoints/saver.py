"""Decides when a run is saved: on schedule, and as it ends, provided that its parts agree on the step."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from copy import deepcopy
from typing import Any, Protocol, Self

from milepost.checkpoints.checkpointer import Checkpointer
from milepost.checkpoints.start import Start
from milepost.errors import RankLost
from milepost.observe import Progress


class Part(Protocol):
    """What a resume needs beside the trainer. Its state is JSON."""

    def state(self) -> dict[str, Any]: ...

    def load_state(self, state: dict[str, Any]) -> None: ...


class Saver:
    def __init__(
        self, checkpointer: Checkpointer, parts: Mapping[str, Part], start: Start, progress: Progress
    ) -> None:
        """Puts the parts back as they were at `start`."""
        self._checkpointer, self._parts, self._progress = checkpointer, parts, progress
        self._step: int | None = start.step
        """None in the middle of a step."""
        self._states = start.parts
        """As that step left them. The schedule moves on with the next batch, before training does."""
        for name, state in start.parts.items():
            parts[name].load_state(state)

    async def __aenter__(self) -> Self:
        await self._checkpointer.__aenter__()
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        saved_step = None
        try:
            self._progress.phase("saving")
            if error_type is not RankLost:
                await self.save()
        except Exception as error:
            if not error_type:
                raise
            self._progress.warn(
                f"the last step could not be saved: {error}"
            )  # The first failure matters more.
        finally:
            with suppress(RankLost) if error_type else nullcontext():
                await self._checkpointer.__aexit__()
                saved_step = await self._checkpointer.flush()
        if error_type not in (None, RankLost) and saved_step:
            self._progress.note(f"Step {saved_step} is saved. The same command resumes from there.")

    def begin_step(self) -> None:
        """Until `end_step`, the trainer is between two steps, and nothing is saved."""
        self._step = None

    def end_step(self, step: int) -> None:
        self._step, self._states = step, deepcopy({name: part.state() for name, part in self._parts.items()})

    def is_due(self) -> bool:
        return self._step is not None and self._checkpointer.is_due(self._step)

    async def save(self) -> None:
        if self._step:
            await self._checkpointer.save(self._step, self._states)
