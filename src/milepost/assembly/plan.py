"""All of a run that can be read and checked before any weights load."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from milepost import hardware
from milepost.algorithms import Algorithm
from milepost.assembly.evaluation import most_episodes
from milepost.assembly.inputs import Inputs, fingerprint, read_datasets
from milepost.assembly.layout import Layout
from milepost.assembly.outline import Outline
from milepost.assembly.placement import fit_to_model, plan_layout
from milepost.assembly.preflight import check_folders, check_programs, check_supervised_settings
from milepost.assembly.replay import Replay
from milepost.assembly.tasks import open_tasks
from milepost.assembly.teachers import Appointments
from milepost.checkpoints import Start, find_start
from milepost.config import Config, TrainConfig
from milepost.errors import InputError, naming
from milepost.evaluation import check_external
from milepost.observe import Progress, RunFolder
from milepost.runtime.tracebacks import user_traceback
from milepost.runtime.user_code import load_callable
from milepost.schedule.buffer import Buffer
from milepost.tasks.task import Task

WORKBENCH = "workbench"


@dataclass(frozen=True)
class Plan:
    adapter: str
    is_workbench: bool
    config: Config
    start: Start
    folder: RunFolder
    progress: Progress
    layout: Layout
    buffer: Buffer
    algorithm: Algorithm
    tasks: Mapping[str, Task]
    inputs: Inputs
    teachers: Appointments
    replay: Replay | None
    fingerprints: Mapping[str, str]
    """Of the data, by the setting that names it."""

    @property
    def weights_dir(self) -> Path:
        return self.config.weights.dir or self.folder.weights

    @property
    def placement(self) -> dict[str, object]:
        """Where its trainers' state lies, as changes to `[train]`."""
        train = self.outline.train
        uses_disk = "disk" in (train.optimizer_state, train.paused_state)
        folder = (train.scratch_dir or self.folder.scratch) if uses_disk else None
        return {"paused_state": train.paused_state, "scratch_dir": folder}

    @property
    def train(self) -> TrainConfig:
        return self.config.train.model_copy(update=self.placement)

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
    first = None
    for name, config in configs.items():
        progress = Progress(config.run.steps, name, beside=first)
        first = first or stack.enter_context(progress)
        progress.phase("checking the run folder")
        folder = stack.enter_context(RunFolder(config.run))
        start = find_start(folder, config, progress.warn)
        if start.step and (WORKBENCH in start.parts) != is_workbench:
            owner = "`milepost train`" if is_workbench else "a Workbench"
            raise InputError(f"{folder.path} holds a run of {owner}. Set run.dir to a new folder.")
        if start.finished:
            progress.note(
                f"This run has done its {start.step} steps, and its model is in {folder.path / 'final'}\n"
                "Raise run.steps to train on, or set run.dir to a new folder."
            )
            continue
        with naming("adapter", name):
            plan = _plan(name, config, start, folder, progress, stack, is_workbench)
        yield plan


def _plan(
    adapter: str,
    config: Config,
    start: Start,
    folder: RunFolder,
    progress: Progress,
    stack: ExitStack,
    is_workbench: bool,
) -> Plan:
    progress.phase("checking the data, task and model")
    layout, buffer = plan_layout(config, stack, has_trainer=True), _load_buffer(config)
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
    inputs = Inputs(config, datasets, progress, config.is_supervised, is_workbench)
    layout = fit_to_model(layout, config, inputs.architecture)
    replay = (
        Replay(saved, config.run.steps, inputs.architecture, inputs.sampling.records_routes, progress.warn)
        if saved
        else None
    )
    fingerprints = {}
    for file in config.training_files:
        key = f"datasets.{file.dataset}.data.path" if file.dataset else "data.path"
        fingerprints[key] = fingerprint(inputs.examples(file))
        start.check_input(key, fingerprints[key])
    return Plan(
        adapter,
        is_workbench,
        config,
        start,
        folder,
        progress,
        layout,
        buffer,
        algorithm,
        tasks,
        inputs,
        Appointments.of(config, inputs, layout, progress.warn),
        replay,
        fingerprints,
    )


def _load_buffer(config: Config) -> Buffer:
    setting = config.schedule.buffer
    try:
        kind = load_callable(setting) if setting else Buffer
        if not (isinstance(kind, type) and issubclass(kind, Buffer)):
            raise InputError("It must be a subclass of milepost.Buffer.")
        return kind(config.resolved_schedule, config.rollout.prompts_per_step)
    except Exception as error:
        reason = error if isinstance(error, InputError) else f"Making one failed:\n{user_traceback(error)}"
        raise InputError(f'schedule.buffer: "{setting}" cannot be used. {reason}') from None
