"""Builds evaluation: beside a trainer, or on its own."""

import asyncio
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from milepost import hardware
from milepost.assembly.fleets import FleetBuilder
from milepost.assembly.inputs import Inputs, read_datasets
from milepost.assembly.opening import Opened
from milepost.assembly.placement import plan_layout
from milepost.assembly.preflight import check_programs
from milepost.assembly.sglang import check_for_sglang
from milepost.assembly.tasks import open_tasks
from milepost.assembly.teachers import Appointments
from milepost.config import Config, DataFile, EvalConfig
from milepost.engines.fleet import Fleet
from milepost.engines.supervised import SupervisedFleet
from milepost.errors import InputError
from milepost.evaluation import (
    Dedicated,
    Evaluator,
    External,
    Measure,
    Report,
    Result,
    Sets,
    Shared,
    Snapshots,
    measure_sets,
)
from milepost.kernels import select_kernels
from milepost.models import Model
from milepost.observe import Progress, RunFolder
from milepost.schedule.rollouts import Rollouts
from milepost.schedule.text_rollout import TextRollout
from milepost.tasks.task import Task
from milepost.teachers import Faculty
from milepost.trace import Episode, Group


def most_episodes(config: Config, inputs: Inputs) -> int:
    sizes = [len(inputs.examples(file)) for file in config.held_out_files.values()]
    return config.eval.samples_per_prompt * max(sizes, default=0) if config.eval else 0


def build_evaluator(run: Opened, measure: Measure | None) -> Evaluator | None:
    """Once its folder has begun."""
    if not (run.config.eval and measure):
        return None
    report = Report(run.folder.write_eval, run.progress, run.folder.read_evals())
    return Evaluator(measure, run.config.eval, run.config.run.steps, report)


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


def build_sets(
    config: Config, inputs: Inputs, fleet: Fleet, tasks: Mapping[str, Task], faculty: Faculty | None
) -> Sets:
    assert config.eval
    samples, temperature = config.eval.samples_per_prompt, config.eval.temperature
    sampling = replace(inputs.sampling, temperature=temperature, records_routes=False)

    async def roll_out(file: DataFile) -> list[Group]:
        policy = inputs.policies[file.dataset]._replace(sampling=sampling)
        # A new one each time, so that a point does not depend on those before it.
        rollout = TextRollout(
            fleet, tasks[file.dataset], samples, config.run.seed, held_out=True, policy=policy
        )
        groups = await Rollouts({file.dataset: rollout}).collect(
            (prompt, 0) for prompt in inputs.prompts[file]
        )
        return await _with_teachers_scores(groups, faculty) if faculty and temperature else groups

    return {name: partial(roll_out, file) for name, file in config.held_out_files.items()}


async def _with_teachers_scores(groups: list[Group], faculty: Faculty) -> list[Group]:
    found = await faculty.logprobs([e for group in groups for e in group.scored if e.trace.leaves])

    def marked(episode: Episode) -> Episode:
        return (
            replace(episode, teacher_logprobs=found[episode.id].numpy()) if episode.id in found else episode
        )

    return [replace(group, episodes=tuple(map(marked, group.episodes))) for group in groups]


def for_evaluation(config: Config) -> Config:
    """With held-out sets, which unless it has any are the training data."""
    sets = {name or path.stem: path for name, path in config.training_files}
    held_out = config.eval or EvalConfig(
        data=sets, temperature=config.rollout.temperature if config.distill else 0
    )
    config = config.model_copy(update={"lora": None, "eval": held_out})  # A new adapter would change nothing.
    files = list(config.held_out_files.values())
    if held_out.mode == "external":
        raise InputError(
            'eval.mode is "external", which needs no engine. Run your evaluator on the model yourself.'
        )
    for task in (config.dataset(file.dataset).task for file in files):
        if not task.can_score and not config.distill:
            how = "does without task.source" if task.source else "scores the model's own replies"
            raise InputError(f"An evaluation {how}, so set task.agent or task.reward too.")
    return config


def measure_once(config: Config, fleet: Fleet, sets: Sets) -> list[Result]:
    async def measure() -> list[Result]:
        assert config.eval
        async with fleet:
            return await measure_sets(sets, config.eval)

    return asyncio.run(measure())


def evaluate_text(config: Config) -> list[Result]:
    files = list(config.held_out_files.values())
    with hardware.explaining_out_of_memory(config), ExitStack() as stack:
        progress = Progress(steps=0)
        layout = plan_layout(config, stack, has_trainer=False)
        check_programs(config, layout)
        datasets = read_datasets(config, files)
        tasks = open_tasks(config, files, layout, progress, stack)
        inputs = Inputs(config, datasets, progress)
        check_for_sglang(config, inputs, layout.dtype)

        thread = stack.enter_context(ThreadPoolExecutor(1, "teacher"))
        faculty = Appointments.of(config, inputs, layout, progress.warn).load(thread, None, {})

        def load_model() -> Model:
            kernels = select_kernels(layout.device, exact=config.model.exact_logprobs)
            return inputs.pretrained.build_for_engine(
                inputs.architecture, kernels, layout.dtype, layout.device
            )

        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        builder = FleetBuilder(
            config,
            inputs,
            layout.dtype,
            layout.cache_bytes(inputs.architecture.engine_bytes(layout.dtype), rank_bytes=0),
            stack.enter_context(layout.sharing_cores()),
            load_model,
            scratch,
            config.weights.dir or scratch,
            progress.warn,
        )
        fleet = builder.build(layout.rollout, "engine", most_episodes(config, inputs))
        return measure_once(config, fleet, build_sets(config, inputs, fleet, tasks, faculty))
