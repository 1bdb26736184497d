"""From a config, and whatever its run folder already holds, to a run that is ready to start."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from milepost import hardware
from milepost.algorithms.own import OwnAdvantage
from milepost.assembly.diffusion.description import describe_run
from milepost.assembly.diffusion.evaluation import build_sets
from milepost.assembly.diffusion.fleets import FleetBuilder
from milepost.assembly.diffusion.inputs import Examples, read_captions, with_its_model
from milepost.assembly.diffusion.memory import check_sample_room, fitted
from milepost.assembly.evaluation import build_evaluator
from milepost.assembly.layout import Layout
from milepost.assembly.opening import Opened, open_runs
from milepost.assembly.placement import plan_layout
from milepost.assembly.preflight import check_folders
from milepost.assembly.run import Run
from milepost.assembly.schedule import build_scheduler, load_buffer
from milepost.assembly.supply import sampled, supervised
from milepost.assembly.tasks import open_tasks
from milepost.assembly.turns import Turns
from milepost.checkpoints import Checkpointer
from milepost.checkpoints.saver import Saver
from milepost.config import Config, DataFile
from milepost.diffusion.blueprint import Blueprint, FlowSettings
from milepost.diffusion.determinism import computing_as
from milepost.diffusion.export import export
from milepost.diffusion.files import changed_file
from milepost.diffusion.learner import FlowLearner, FlowLesson
from milepost.diffusion.losses import loss_of
from milepost.diffusion.model import FlowModel
from milepost.diffusion.recorder import FlowRecorder, write_held_out
from milepost.diffusion.rollout import Caption, FlowRollout
from milepost.diffusion.trainer.device import DeviceFlowTrainer
from milepost.diffusion.trainer.protocol import FlowTrainer, TrainerSettings
from milepost.diffusion.trainer.sharded import ShardedFlowTrainer
from milepost.engines.fleet import Fleet
from milepost.evaluation import Snapshots, check_external
from milepost.observe.traits import Traits
from milepost.runtime.threads import WorkThread
from milepost.schedule.buffer import Buffer
from milepost.schedule.scheduler import Scheduler
from milepost.tasks.task import Task
from milepost.trace import Episode, Trace


@dataclass(frozen=True)
class _Plan(Opened):
    """All that can be read and checked before any weights load."""

    layout: Layout
    blueprint: Blueprint
    settings: TrainerSettings
    examples: Examples
    tasks: Mapping[str, Task]
    buffer: Buffer
    advantage: OwnAdvantage | None
    fingerprints: Mapping[str, str]


@contextmanager
def assemble_pipeline(config: Config) -> Iterator[list[Run[FlowLesson]]]:
    config = with_its_model(config)
    with ExitStack() as stack:
        yield [_build(_plan(opened, stack), stack) for opened in open_runs({"": config}, stack, False)]


def _plan(opened: Opened, stack: ExitStack) -> _Plan:
    config, progress = opened.config, opened.progress
    progress.phase("checking the data, task and model")
    layout, buffer = plan_layout(config, stack, has_trainer=True), load_buffer(config)
    hardware.make_current(layout.own_device)
    blueprint = Blueprint(flow := FlowSettings.of(config, layout.dtype))
    if flow.diffusion.keep_fp32 and flow.precision == "fp32":  # No error, since `auto` follows the machine.
        progress.warn("diffusion.keep_fp32 has no effect, since the whole model computes in fp32 here.")
    if config.rolls_out:
        check_sample_room(config, blueprint)
    loss_of(config.algorithm, flow.diffusion)
    advantage = OwnAdvantage.load(setting) if (setting := config.algorithm.own("advantage")) else None
    files = [*config.training_files, *config.held_out_files.values()]
    examples = read_captions(config, files, blueprint, progress, with_images=config.is_supervised)
    tasks = open_tasks(config, files, layout, progress, stack) if config.rolls_out else {}
    if config.eval and config.eval.mode == "external":
        check_external(config.eval)
    fingerprints = opened.check_data(examples.__getitem__)

    progress.phase("reading the model's files")
    fingerprints |= blueprint.files.fingerprints()
    changed = changed_file(opened.start.fingerprints, fingerprints)
    opened.start.check_input("model.path", fingerprints["model.path"], changed)
    sent_bytes = sum(weight.nbytes for weight in blueprint.hollow.published_weights().values())
    layout, rollout = replace(layout, sent_bytes=sent_bytes), config.rollout
    samples = min(
        flow.diffusion.samples_per_pass,
        rollout.samples_per_prompt if config.rolls_out else rollout.prompts_per_step,
    )
    settings = TrainerSettings(flow, opened.train, config.run.steps, layout.sends_from_weights)
    return _Plan(
        **vars(opened),
        layout=layout,
        blueprint=blueprint,
        settings=fitted(settings, blueprint, layout, samples),
        examples=examples,
        tasks=tasks,
        buffer=buffer,
        advantage=advantage,
        fingerprints=fingerprints,
    )


def _build(plan: _Plan, stack: ExitStack) -> Run[FlowLesson]:
    config, layout, folder, progress, start = plan.config, plan.layout, plan.folder, plan.progress, plan.start
    progress.phase("loading the model")
    folder.claim()
    check_folders(config, layout, plan.weights_dir, False, progress.warn)
    stack.enter_context(computing_as(config.model))
    threads = stack.enter_context(layout.sharing_cores())
    start.restore(trainer := _load_trainer(plan, threads, stack))
    thread = stack.enter_context(WorkThread("trainer", hardware.make_current, layout.own_device))
    learner = FlowLearner(trainer, plan.settings, plan.advantage)
    copy_weights = partial(trainer.snapshot, whole_state=False, copy=True)
    snapshots = Snapshots(folder.snapshots, copy_weights, partial(export, plan.blueprint, is_brief=True))
    if config.rolls_out:
        fleet, own_fleet = _build_fleets(plan, trainer, threads)
        keep_grid = partial(write_held_out, folder)
        sets_on = partial(build_sets, config, plan.examples, tasks=plan.tasks, show=keep_grid)
        supply = sampled(plan, fleet, own_fleet, _build_scheduler(plan, fleet), sets_on, snapshots)
    else:
        supply = supervised(plan, _demonstrations(plan.examples), learner.held_out_loss, thread, snapshots)

    folder.begin(config, start.step)
    # Text encoders and the VAE would be most of a checkpoint, and never change.
    checkpointer = Checkpointer(
        folder, config, trainer, lambda weights, path: weights.write(path), plan.fingerprints, progress.warn
    )
    return Run(
        adapter="",
        first_step=start.step + 1,
        last_step=config.run.steps,
        fleet=supply.fleet,
        evaluation_fleet=supply.evaluation_fleet,
        scheduler=supply.scheduler,
        device=layout.own_device,
        trainer=trainer,
        turns=Turns(supply.fleet, [trainer], thread) if layout.take_turns else None,
        evaluates_on_fleet=bool(config.eval and config.eval.mode == "shared"),
        learner=learner,
        trainer_thread=thread,
        evaluator=build_evaluator(plan, supply.measure),
        saver=Saver(checkpointer, {"scheduler": supply.scheduler, "learner": learner}, start, progress),
        recorder=FlowRecorder(folder, progress, supply.fleet, config, Traits(config.model.exact_logprobs)),
        export=partial(export, plan.blueprint),
        describe=partial(describe_run, plan, plan.layout, plan.blueprint, plan.settings, plan.examples),
    )


def _load_trainer(plan: _Plan, threads: int, stack: ExitStack) -> FlowTrainer:
    blueprint, settings, layout = plan.blueprint, plan.settings, plan.layout
    if layout.trainer_is_here:
        return DeviceFlowTrainer(blueprint, settings, layout.device)
    return stack.enter_context(
        ShardedFlowTrainer(blueprint, settings, layout.trainer, threads, plan.folder.logs)
    )


def _build_fleets(plan: _Plan, trainer: FlowTrainer, threads: int) -> tuple[Fleet, Fleet | None]:
    def load_model() -> FlowModel:
        assert isinstance(trainer, DeviceFlowTrainer)
        return trainer.published.copy()

    logs, site = plan.folder.logs, plan.layout.evaluation
    builder = FleetBuilder(
        plan.config, plan.blueprint, threads, load_model, logs, plan.weights_dir, plan.progress.warn
    )
    return builder.build(plan.layout.rollout, "engine"), builder.build(
        site, "evaluation engine"
    ) if site else None


def _build_scheduler(plan: _Plan, fleet: Fleet) -> Scheduler[Caption]:
    config = plan.config
    samples, seed = config.rollout.samples_per_prompt, config.run.seed
    rollouts = {
        name: FlowRollout(fleet, plan.tasks[name], samples, seed, held_out=False)
        for name, _ in config.training_files
    }
    prompts = {file: list(map(Caption, examples)) for file, examples in plan.examples.items()}
    return build_scheduler(config, plan.buffer, rollouts, prompts)


def _demonstrations(examples: Examples) -> dict[DataFile, list[Episode]]:
    return {
        file: [Episode(example.full_id, example, Trace(()), "", "stop") for example in own]
        for file, own in examples.items()
    }
