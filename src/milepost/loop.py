"""The only driver: take a batch, train, update the weights. Rollout goes on as far as staleness allows."""

import signal
from pathlib import Path

from milepost.assembly import Run, assemble
from milepost.config import Config
from milepost.errors import RunError
from milepost.hardware import explaining_out_of_memory
from milepost.runtime.interrupts import Interrupts


def train(config: Config) -> Path:
    interrupts = Interrupts()
    with explaining_out_of_memory(), assemble(config) as run:
        if run:
            interrupts.run(_train(run, config.run.steps, interrupts))
    if interrupts.received == signal.SIGINT:
        raise KeyboardInterrupt
    if interrupts.received:
        raise RunError(f"Stopped by {interrupts.received.name}.")
    return config.run.dir


async def _train(run: Run, steps: int, interrupts: Interrupts) -> None:
    recorder, saver = run.recorder, run.saver
    async with run.started():
        await run.evaluate(run.first_step - 1)
        for step in range(run.first_step, steps + 1):
            with recorder.timing("rollout"):
                batch = await run.scheduler.next_batch(step - 1, recorder.progress.phase)
            with interrupts.deferred():
                with saver.taking_step(step):
                    with recorder.timing("train"):
                        lesson = await run.learn(batch.groups)
                    with recorder.timing("update"):
                        await run.fleet.update_weights(step, run.trainer.weights())
                    recorder.step(step, batch, lesson)
                await saver.save_if_due()
            await run.evaluate(step)
        if run.evaluator:
            await run.evaluator.finish()

    with recorder.folder.final() as folder:
        run.export(run.trainer.weights(), folder)
    recorder.finish(run.learner.has_learnt)
