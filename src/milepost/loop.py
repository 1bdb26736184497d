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
    """A signal ends only the waits that are `stoppable`, so it never finds the weights half trained."""
    stoppable, timing = interrupts.stoppable, run.recorder.timing
    async with AsyncExitStack() as running:
        running.enter_context(naming("adapter", run.adapter))
        await stoppable(run.start(running))
        await stoppable(run.evaluate(run.first_step - 1))

        for step in range(run.first_step, run.last_step + 1):
            with timing("rollout"):
                batch = await stoppable(run.take_batch(version=step - 1))
            with timing("train"):
                taught = await stoppable(run.prepare(batch))
                lesson = await run.learn(batch, taught, version=step - 1)
            with run.ending_step(step, batch, lesson), timing("update"):
                await stoppable(run.update_engines(version=step))
            await run.save_if_due(step)
            await stoppable(run.evaluate(step))

        await stoppable(run.finish_evaluating())
    run.write_final_model()
