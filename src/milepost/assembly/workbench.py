"""What a run needs in order to be driven call by call, from plain code."""

import asyncio
import signal
import threading
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from typing import Any, Self, TypeVar

from milepost.assembly.run import TextRun
from milepost.config import AlgorithmConfig, Config, ScheduleConfig
from milepost.errors import InputError
from milepost.hardware import explaining_out_of_memory, make_current
from milepost.observe import Progress
from milepost.runtime.threads import LoopThread

T = TypeVar("T")
_OF_EACH_TOKEN = {"kl_coef", "kl_estimator", "entropy_coef", "correction", "correction_limit"}
"""The settings of `[algorithm]` that mean the same however a step is cut into calls."""


def for_own_loop(config: Config) -> Config:
    """Without what the user's loop decides. It only warns of that, so that one config serves both."""
    refused = {
        f'algorithm.name "{config.algorithm.name}"': not config.needs_reward,
        'algorithm.kl_coef with "k1"': config.algorithm.kl_coef
        and config.algorithm.recipe.kl_estimator == "k1",
        "[diffusion]": config.diffusion,
        "rollout.replay": config.rollout.replay,
        "rollout.take_turns": config.rollout.take_turns,
    }
    for setting in filter(refused.get, refused):
        raise InputError(f"{setting} cannot be used with a Workbench. Remove it.")
    changed = config.model_dump(exclude_defaults=True)
    idle = [f"algorithm.{key}" for key in changed.get("algorithm", ()) if key not in _OF_EACH_TOKEN]
    idle += [f"[{section}]" for section in ("schedule", "distill", "eval") if section in changed]
    idle += ["train.updates_per_step"] * (config.train.updates_per_step > 1)
    idle += [f"datasets.{name}.weight" for name, own in (config.datasets or {}).items() if own.weight != 1]
    if idle:
        Progress(steps=0).warn(f"A Workbench leaves to your loop, and does not read: {', '.join(idle)}.")
    return config.model_copy(
        update={
            "algorithm": AlgorithmConfig(**config.algorithm.model_dump(include=_OF_EACH_TOKEN)),
            "train": config.train.model_copy(update={"updates_per_step": 1}),
            "schedule": ScheduleConfig(),
            "distill": None,
            "eval": None,
        }
    )


@contextmanager
def _raising_on_termination() -> Iterator[None]:
    """So that a scheduler's SIGTERM leaves the user's `with` block, which saves."""

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A wrapper may forward it again, during the save.
        raise SystemExit("Stopped by SIGTERM.")

    is_ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if is_ours:
        signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class BackgroundRun:
    """Keeps a run started on an event loop of its own, so that engines are watched between calls too."""

    def __init__(self, run: TextRun) -> None:
        self._run, self._running, self._turn = run, AsyncExitStack(), asyncio.Lock()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(_raising_on_termination())
            self._loop = stack.enter_context(LoopThread("workbench")).loop
            stack.callback(lambda: self.call(self._running.aclose()))
            self.call(self._start(), may_cancel=True)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def call(self, work: Coroutine[Any, Any, T], may_cancel: bool = False) -> T:
        """Work that Ctrl-C may not cancel runs to its end, ahead of any later call."""

        async def in_turn() -> T:
            async with self._turn:
                return await work

        result = asyncio.run_coroutine_threadsafe(in_turn(), self._loop)
        try:
            with explaining_out_of_memory():
                return result.result()
        finally:
            if may_cancel:
                result.cancel()

    async def _start(self) -> None:
        make_current(self._run.device)
        await self._run.start(self._running)
