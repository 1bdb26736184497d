"""Saves checkpoints while training goes on, and retires old ones."""

import asyncio
import json
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from milepost.checkpoints.checkpoint import Export, HeldState, RunState, write_checkpoint
from milepost.config import Config
from milepost.observe import RunFolder
from milepost.observe.steps import list_steps, step_name
from milepost.runtime import atomic
from milepost.trainers import Trainable


class Checkpointer:
    """Enter it once the folder has begun. `warn` is called on the event loop's thread."""

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        trainer: Trainable,
        export: Export,
        fingerprints: Mapping[str, str],
        warn: Callable[[str], None],
        critic: Trainable | None = None,
    ) -> None:
        self._folder, self._config, self._trainer, self._critic = folder, config, trainer, critic
        self._export, self._fingerprints, self._warn = export, dict(fingerprints), warn
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: asyncio.Future[None] | None = None

    async def __aenter__(self) -> Self:
        # Until then, the newest checkpoint may be a damaged one, and retiring would remove the intact one.
        assert self._folder.has_begun
        self._loop = asyncio.get_running_loop()
        await self._loop.run_in_executor(self._thread, self._retire)
        return self

    async def __aexit__(self, *exception: object) -> None:
        with self._thread:
            await self.flush()

    def is_due(self, step: int) -> bool:
        every, keep = self._config.checkpoint.every, self._config.checkpoint.keep
        return keep > 0 and (step % every == 0 or step == self._config.run.steps)

    async def save(self, step: int, parts: Mapping[str, Any]) -> None:
        """Call it once the step's metrics are written. The trainer must not step until it returns."""
        parts_now = json.loads(json.dumps(dict(parts)))  # The schedule moves on during the waits below.
        saved_step = await self.flush()
        if not self._config.checkpoint.keep or step in (0, saved_step):
            return
        run = RunState(step, self._config.model_dump(mode="json"), self._fingerprints, parts_now)
        policy, critic, is_copy = await self._loop.run_in_executor(self._thread, self._hold_state)
        self._writing = self._loop.run_in_executor(self._thread, self._write, run, policy, critic)
        if not is_copy:
            await self.flush()

    async def flush(self) -> int | None:
        """Waits for the write under way, and returns the step of the newest complete checkpoint."""
        if self._writing:
            await asyncio.shield(self._writing)
        return self._newest_step()

    def _newest_step(self) -> int | None:
        return max(list_steps(self._folder.checkpoints), default=None)

    def _hold_state(self) -> tuple[HeldState, HeldState | None, bool]:
        policy, is_copy = _hold(self._trainer)
        critic, is_critic_a_copy = _hold(self._critic) if self._critic else (None, True)
        return policy, critic, is_copy and is_critic_a_copy

    def _write(self, run: RunState, policy: HeldState, critic: HeldState | None) -> None:
        try:
            with atomic.new_folder(self._folder.checkpoints / step_name(run.step)) as partial:
                write_checkpoint(partial, run, policy, critic, self._export)
                self._folder.sync()
        except OSError as error:
            safe = self._newest_step()
            fallback = f"The checkpoint of step {safe} is still safe" if safe else "There is no earlier one"
            self._warn_from_thread(f"The checkpoint of step {run.step} was not saved: {error}. {fallback}.")
        else:
            self._retire()

    def _retire(self) -> None:
        """Removes the checkpoints beyond those to keep, and what a killed run left half done."""
        checkpoints, keep = self._folder.checkpoints, self._config.checkpoint.keep
        surplus = list(list_steps(checkpoints).values())[:-keep] if keep else []
        try:
            for partial in list(checkpoints.glob(f"step-*{atomic.PARTIAL}")):
                shutil.rmtree(partial)
            for checkpoint in surplus:
                atomic.remove_folder(checkpoint)
        except OSError as error:
            self._warn_from_thread(f"An old checkpoint could not be removed: {error}.")

    def _warn_from_thread(self, message: str) -> None:
        self._loop.call_soon_threadsafe(self._warn, message)


def _hold(trainer: Trainable) -> tuple[HeldState, bool]:
    """With whether it is a copy."""
    copy = trainer.can_copy_state()
    return HeldState(trainer.position(), trainer.snapshot(whole_state=True, copy=copy)), copy
