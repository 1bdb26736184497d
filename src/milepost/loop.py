"""The only driver: roll out, train, update the weights."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from milepost.assembly import Run, assemble
from milepost.config import Config


def train(config: Config) -> Path:
    with assemble(config) as run:
        steps = _steps(run, config.run.steps, config.rollout.prompts_per_step)
        if _inside_event_loop():  # As in a notebook, which allows no second loop on its thread.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, steps).result()
        else:
            asyncio.run(steps)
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
    recorder.progress.note(f"The trained model is in {recorder.folder.path / 'final'}")


async def _evaluate(run: Run, step: int) -> None:
    if held_out := run.held_out:
        groups = await held_out.rollout.collect(held_out.prompts, run.recorder.progress.phase)
        run.recorder.evaluation(step, held_out.name, groups)


def _inside_event_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False
