"""Builds evaluation by sampling: beside a trainer, or on its own."""

import asyncio
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from milepost import hardware
from milepost.assembly.diffusion.fleets import FleetBuilder
from milepost.assembly.diffusion.inputs import Examples, read_captions, with_its_model
from milepost.assembly.evaluation import measure_once
from milepost.assembly.placement import plan_layout
from milepost.assembly.tasks import open_tasks
from milepost.config import Config
from milepost.diffusion.blueprint import Blueprint, FlowSettings
from milepost.diffusion.determinism import computing_as
from milepost.diffusion.rollout import Caption, FlowRollout
from milepost.engines.fleet import Fleet
from milepost.evaluation import Result, Sets
from milepost.observe import Progress
from milepost.schedule.rollouts import Rollouts
from milepost.tasks.task import Task
from milepost.trace import Group


def build_sets(
    config: Config,
    examples: Examples,
    fleet: Fleet,
    tasks: Mapping[str, Task],
    show: Callable[[str, Sequence[Group]], None] | None = None,
) -> Sets:
    assert config.eval
    samples, files = config.eval.samples_per_prompt, config.held_out_files

    async def roll_out(name: str) -> list[Group]:
        file = files[name]
        rollout = FlowRollout(fleet, tasks[file.dataset], samples, config.run.seed, held_out=True)
        groups = await Rollouts({file.dataset: rollout}).collect((Caption(own), 0) for own in examples[file])
        if show:
            await asyncio.to_thread(show, name, groups)
        return groups

    return {name: partial(roll_out, name) for name in files}


def evaluate_pipeline(config: Config) -> list[Result]:
    config, progress = with_its_model(config), Progress(steps=0)
    files = list(config.held_out_files.values())
    with hardware.explaining_out_of_memory(config), ExitStack() as stack:
        layout = plan_layout(config, stack, has_trainer=False)
        blueprint = Blueprint(FlowSettings.of(config, layout.dtype))
        examples = read_captions(config, files, blueprint, progress, with_images=False)
        tasks = open_tasks(config, files, layout, progress, stack)
        stack.enter_context(computing_as(config.model))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        threads, load = stack.enter_context(layout.sharing_cores()), partial(blueprint.build, layout.device)
        builder = FleetBuilder(config, blueprint, threads, load, scratch, scratch, progress.warn)
        fleet = builder.build(layout.rollout, "engine")
        return measure_once(config, fleet, build_sets(config, examples, fleet, tasks))
