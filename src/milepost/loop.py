"""The only driver: take a batch, train, update the weights. Rollout goes on as far as staleness allows."""

import signal
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from milepost.assembly import Restarts, Run, assemble
from milepost.config import Config
from milepost.errors import RunError, naming
from milepost.hardware import explaining_out_of_memory
from milepost.runtime.interrupts import Interrupts


def train(configs: Mapping[str, Config]) -> Path:
    """Takes a config for each adapter, by its name, or else one with no name."""
    name, config = next(iter(configs.items()))
    interrupts, restarts = Interrupts(), Restarts()
    while not interrupts.received and restarts.is_due():
        with restarts.after_a_lost_rank(), explaining_out_of_memory(config), assemble(configs) as runs:
            if runs:
                restarts.begin(runs[0].first_step)
                interrupts.run(*(_train(run, interrupts) for run in runs))
    if interrupts.received == signal.SIGINT:
        raise KeyboardInterrupt
    if interrupts.received:
        raise RunError(f"Stopped by {interrupts.received.name}.")
    return config.run.dir.parent if name else config.run.dir


async def _train(run: Run[Any], interrupts: Interrupts) -> None:
    recorder, saver, stoppable = run.recorder, run.saver, interrupts.stoppable
    async with AsyncExitStack() as running:
        running.enter_context(naming("adapter", run.adapter))
        await stoppable(run.start(running))
        await stoppable(run.evaluate(run.first_step - 1))
        for step in range(run.first_step, run.last_step + 1):
            with recorder.timing("rollout"):
                await stoppable(run.hand_to_engines())
                batch = await stoppable(run.scheduler.next_batch(step - 1, recorder.progress.phase))
            with recorder.timing("train"), recorder.preparing(batch):
                await stoppable(run.hand_to_trainer())
                taught = await stoppable(run.consult_teachers(batch.groups))
                saver.begin_step()
                lesson = await run.learn(batch.groups, taught, step - 1)
            try:
                with recorder.timing("update"):
                    await stoppable(run.update_engines(step))
            finally:  # The step is done, and can be saved, even if no engine hears of it.
                recorder.step(step, batch, lesson)
                saver.end_step(step)
            await saver.save_if_due()
            await stoppable(run.evaluate(step))
        if run.evaluator:
            await stoppable(run.evaluator.finish())

    with recorder.folder.final() as folder:
        run.export(run.trainer.snapshot(whole_state=False, copy=False), folder)
    recorder.finish(run.learner.has_learnt)
