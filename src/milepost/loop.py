"""The only driver: roll out, train, update the weights."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from milepost.assembly import Run, assemble
from milepost.config import Config
from milepost.hardware import explaining_out_of_memory


def train(config: Config) -> Path:
    with explaining_out_of_memory(), assemble(config) as run:
        _run_to_end(_steps(run, config.run.steps, config.rollout.prompts_per_step))
    return config.run.dir


async def _steps(run: Run, steps: int, prompts_per_step: int) -> None:
    recorder = run.recorder
    await _evaluate(run, step=0)
    for step in range(1, steps + 1):
        with recorder.timing("rollout"):
            groups = await run.rollout.collect(
                list(islice(run.prompts, prompts_per_step)), recorder.progress.phase
            )
        with recorder.timing("train"):
            lesson = run.learner.learn(groups)
        with recorder.timing("update"):
            await run.engine.update_weights(step, run.trainer.weights())
        recorder.step(step, groups, lesson)

    with recorder.folder.final() as folder:
        run.export(folder)
    await _evaluate(run, step=steps)
    recorder.finish()


async def _evaluate(run: Run, step: int) -> None:
    if held_out := run.held_out:
        groups = await held_out.rollout.collect(held_out.prompts, run.recorder.progress.phase)
        run.recorder.evaluation(step, held_out.name, groups)


def _run_to_end(steps: Coroutine[Any, Any, None]) -> None:
    """`asyncio.run`, also from a notebook, whose thread already has an event loop and allows no second."""
    if not _inside_event_loop():
        asyncio.run(steps)
        return
    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
        task = loop.create_task(steps)
        try:
            thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # An interrupt reaches only this thread.


def _inside_event_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False
