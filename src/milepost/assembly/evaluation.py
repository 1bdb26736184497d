"""Builds evaluation: beside a trainer, or on its own."""

import asyncio
import dataclasses
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

from milepost import hardware
from milepost.assembly.fleets import FleetBuilder
from milepost.assembly.inputs import Inputs, read_datasets
from milepost.assembly.placement import plan_layout
from milepost.assembly.preflight import check_programs
from milepost.config import Config, EvalConfig
from milepost.engines.fleet import Fleet
from milepost.engines.supervised import SupervisedFleet
from milepost.errors import InputError
from milepost.evaluation import Dedicated, External, Measure, Result, Sets, Shared, Snapshots, measure_sets
from milepost.kernels import select_kernels
from milepost.models import Model
from milepost.observe import Progress, RunFolder
from milepost.schedule.rollout import Rollout
from milepost.tasks.task import Task
from milepost.trace import Group


def most_episodes(config: EvalConfig, inputs: Inputs) -> int:
    return config.samples_per_prompt * max((len(inputs.prompts[p]) for p in config.data.values()), default=0)


def build_measure(
    config: EvalConfig,
    sets: Sets,
    fleet: Fleet,
    pause: Callable[[], AbstractContextManager[None]],
    snapshots: Snapshots,
    folder: RunFolder,
) -> Measure:
    match config.mode:
        case "shared":
            return Shared(sets, config, pause)
        case "dedicated":
            assert isinstance(fleet, SupervisedFleet)
            return Dedicated(sets, config, snapshots, fleet)
        case "external":
            return External(config, snapshots, folder.logs)


def build_sets(config: EvalConfig, seed: int, inputs: Inputs, fleet: Fleet, task: Task) -> Sets:
    sampling = dataclasses.replace(inputs.sampling, temperature=config.temperature, records_routes=False)
    policy = inputs.policy._replace(sampling=sampling)

    async def roll_out(name: str) -> list[Group]:
        # A new one each time, so that a point does not depend on those before it.
        rollout = Rollout(fleet, task, policy, config.samples_per_prompt, seed, held_out=True)
        return await rollout.collect(inputs.prompts[config.data[name]])

    return {name: partial(roll_out, name) for name in config.data}


def evaluate_model(config: Config) -> list[Result]:
    """Measures `model.path` on the held-out sets, or else on the training data."""
    config = config.model_copy(update={"lora": None})  # A new adapter would change nothing.
    held_out = config.eval or EvalConfig(data={config.data.path.stem: config.data.path})
    if held_out.mode == "external":
        raise InputError(
            'eval.mode is "external", which needs no engine. Run your evaluator on the model yourself.'
        )
    if not (config.task.agent or config.task.reward or config.task.group_reward):
        how = "does without task.source" if config.task.source else "scores the model's own replies"
        raise InputError(f"An evaluation {how}, so set task.agent or task.reward too.")
    with hardware.explaining_out_of_memory(), ExitStack() as stack:
        progress = Progress(steps=0)
        layout = plan_layout(config, stack, has_trainer=False)
        check_programs(config, layout)
        datasets = read_datasets(config, list(held_out.data.values()))
        task = stack.enter_context(Task(config.task, config.sandbox, progress.warn, layout.cluster))
        inputs = Inputs(config, datasets, progress)

        def load_model() -> Model:
            kernels = select_kernels(layout.device, exact=config.model.exact_logprobs)
            return inputs.pretrained.build(inputs.architecture, kernels, layout.dtype, layout.device)

        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        builder = FleetBuilder(
            config,
            inputs,
            layout.dtype,
            layout.cache_bytes(inputs.architecture.parameters * layout.dtype.itemsize, rank_bytes=0),
            stack.enter_context(layout.sharing_cores()),
            load_model,
            scratch,
            scratch,
            progress.warn,
        )

        async def measure(fleet: Fleet) -> list[Result]:
            async with fleet:
                return await measure_sets(
                    build_sets(held_out, config.run.seed, inputs, fleet, task), held_out
                )

        return asyncio.run(measure(builder.build(layout.rollout, "engine", most_episodes(held_out, inputs))))
