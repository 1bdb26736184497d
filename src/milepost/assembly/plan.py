"""All of a run that can be read and checked before any weights load."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from milepost import hardware
from milepost.algorithms import Algorithm
from milepost.assembly.evaluation import most_episodes
from milepost.assembly.inputs import Inputs, read_datasets
from milepost.assembly.layout import Layout
from milepost.assembly.opening import Opened, open_runs
from milepost.assembly.outline import Outline
from milepost.assembly.placement import fit_to_model, plan_layout
from milepost.assembly.preflight import check_folders, check_programs, check_supervised_settings
from milepost.assembly.replay import Replay
from milepost.assembly.schedule import load_buffer
from milepost.assembly.sglang import check_for_sglang
from milepost.assembly.tasks import open_tasks
from milepost.assembly.teachers import Appointments
from milepost.config import Config
from milepost.errors import naming
from milepost.evaluation import check_external
from milepost.schedule.buffer import Buffer
from milepost.tasks.task import Task


@dataclass(frozen=True)
class Plan(Opened):
    layout: Layout
    buffer: Buffer
    algorithm: Algorithm
    tasks: Mapping[str, Task]
    inputs: Inputs
    teachers: Appointments
    replay: Replay | None
    fingerprints: Mapping[str, str]
    """Of the data, by the setting that names it."""

    @cached_property
    def outline(self) -> Outline:
        """Not made sooner, because a vision tower is counted from its weights."""
        config, inputs = self.config, self.inputs
        tower = sum(weight.numel() for weight in inputs.pretrained.tower_weights.values())
        held_out = most_episodes(config, inputs)
        return Outline(config, self.layout, inputs.architecture, inputs.prompt_tokens, held_out, tower)

    def claim_folders(self) -> None:
        self.progress.phase("loading the model")
        self.folder.claim()
        check_folders(
            self.config, self.layout, self.weights_dir, self.inputs.needs_staging, self.progress.warn
        )


def plan_runs(configs: Mapping[str, Config], stack: ExitStack, is_workbench: bool) -> Iterator[Plan]:
    """Of those that are not finished. What they start stays until `stack` closes."""
    for opened in open_runs(configs, stack, is_workbench):
        with naming("adapter", opened.adapter):
            plan = _plan(opened, stack)
        yield plan


def _plan(opened: Opened, stack: ExitStack) -> Plan:
    config, progress = opened.config, opened.progress
    progress.phase("checking the data, task and model")
    layout, buffer = plan_layout(config, stack, has_trainer=True), load_buffer(config)
    episode_tokens = config.training_tasks[0].max_episode_tokens
    algorithm = Algorithm(config.algorithm, config.rollout.max_new_tokens, episode_tokens)
    check_programs(config, layout)
    if config.is_supervised:
        check_supervised_settings(config, progress.warn)
    hardware.make_current(layout.own_device)
    files, saved = [*config.training_files, *config.held_out_files.values()], config.rollout.replay
    datasets = read_datasets(config, files, config.is_supervised)
    tasks = open_tasks(config, files, layout, progress, stack) if config.rolls_out else {}
    if not saved and config.eval and config.eval.mode == "external":
        check_external(config.eval)
    inputs = Inputs(config, datasets, progress, config.is_supervised, opened.is_workbench)
    if config.rolls_out:
        check_for_sglang(config, inputs, layout.dtype)
    layout = fit_to_model(layout, config, inputs.architecture)
    replay = (
        Replay(saved, config.run.steps, inputs.architecture, inputs.sampling.records_routes, progress.warn)
        if saved
        else None
    )
    return Plan(
        **vars(opened),
        layout=layout,
        buffer=buffer,
        algorithm=algorithm,
        tasks=tasks,
        inputs=inputs,
        fingerprints=opened.check_data(inputs.examples),
        teachers=Appointments.of(config, inputs, layout, progress.warn),
        replay=replay,
    )
