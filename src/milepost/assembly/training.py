"""From a config, and whatever its run folder already holds, to a run that is ready to start."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from milepost import hardware
from milepost.algorithms import Algorithm, describe_recipe
from milepost.assembly.evaluation import build_measure, build_sets, most_episodes
from milepost.assembly.fleets import FleetBuilder
from milepost.assembly.inputs import Inputs, fingerprint, read_datasets
from milepost.assembly.layout import Layout
from milepost.assembly.placement import fit_to_model, plan_layout
from milepost.assembly.preflight import check_folders, check_programs, check_supervised_settings
from milepost.assembly.replay import NoFleet, Replay
from milepost.assembly.run import Run
from milepost.assembly.trainers import check_trainer, engine_bytes, load_trainer
from milepost.checkpoints import Checkpointer, Start, find_start
from milepost.checkpoints.saver import Saver
from milepost.config import Config
from milepost.content import images_in
from milepost.data import Dataset, example_at
from milepost.data.listing import listing
from milepost.data.row import is_empty
from milepost.engines.fleet import Fleet
from milepost.errors import InputError
from milepost.evaluation import Evaluator, External, HeldOutLoss, Measure, Report, Snapshots, check_external
from milepost.models import Model
from milepost.models.architecture import DecoderArchitecture
from milepost.models.general.architecture import describe_path
from milepost.models.lora.targets import describe_adapter
from milepost.models.vision.processor import ImageProcessor
from milepost.observe import Progress, RunFolder
from milepost.observe.recorder import Recorder
from milepost.runtime.tracebacks import user_traceback
from milepost.runtime.user_code import load_callable
from milepost.runtime.workers import Place, Slot
from milepost.schedule.buffer import Buffer
from milepost.schedule.demonstrations import Demonstrations
from milepost.schedule.learner import Learner
from milepost.schedule.ledger import Ledger
from milepost.schedule.refusals import Refusals
from milepost.schedule.rollout import Rollout
from milepost.schedule.scheduler import Scheduler
from milepost.schedule.stateless import Stateless
from milepost.sessions.prompts import Prompt
from milepost.tasks import RewardHealth
from milepost.tasks.task import Task
from milepost.trainers import DeviceTrainer, Trainer
from milepost.trainers.memory import pass_bytes


@contextmanager
def assemble(config: Config) -> Iterator[Run | None]:
    """None when the folder already holds the finished run."""
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(config.run.steps))
        progress.phase("checking the run folder")
        folder = stack.enter_context(RunFolder(config.run))
        start = find_start(folder, config, progress.warn)
        if start.finished:
            progress.note(
                f"This run has done its {start.step} steps, and its model is in {folder.path / 'final'}\n"
                "Raise run.steps to train on, or set run.dir to a new folder."
            )
            yield None
        else:
            yield _build(config, start, folder, progress, stack)


class _Sampling(NamedTuple):
    """Where batches come from, and what measures the model. Without rollout, there are no engines."""

    fleet: Fleet
    evaluation_fleet: Fleet | None
    scheduler: Scheduler | Stateless
    measure: Measure | None


def _build(config: Config, start: Start, folder: RunFolder, progress: Progress, stack: ExitStack) -> Run:
    progress.phase("checking the data, task and model")
    layout, buffer = plan_layout(config, stack, has_trainer=True), _load_buffer(config)
    algorithm = Algorithm(config.algorithm, config.rollout.max_new_tokens, config.task.max_episode_tokens)
    check_programs(config, layout)
    if config.is_supervised:
        check_supervised_settings(config, progress.warn)
    hardware.make_current(layout.own_device)
    paths = [config.data.path, *(config.eval.data.values() if config.eval else ())]
    datasets = read_datasets(config, paths, config.is_supervised)
    task, saved = Task(config.task, config.sandbox, progress.warn, layout.cluster), config.rollout.replay
    if config.rolls_out:
        stack.enter_context(task)
    if not saved and config.eval and config.eval.mode == "external":
        check_external(config.eval)
    inputs = Inputs(config, datasets, progress, config.is_supervised)
    layout = fit_to_model(layout, config, inputs.architecture)
    replay = (
        Replay(saved, config.run.steps, inputs.architecture, inputs.sampling.records_routes, progress.warn)
        if saved
        else None
    )
    fingerprints = {"data.path": fingerprint(inputs.examples(config.data.path))}
    start.check_input("data.path", fingerprints["data.path"])
    check_trainer(config, inputs, layout)

    progress.phase("loading the model")
    folder.claim()
    weights_dir = config.weights.dir or folder.weights
    check_folders(config, layout, weights_dir, progress.warn)
    threads = stack.enter_context(layout.sharing_cores())
    trainer, fingerprints["model.path"] = load_trainer(config, inputs, layout, threads, folder.logs, stack)
    start.check_input("model.path", fingerprints["model.path"])
    start.restore(trainer)
    trainer_thread = stack.enter_context(
        ThreadPoolExecutor(1, "trainer", hardware.make_current, (layout.own_device,))
    )
    snapshots = Snapshots(
        folder.snapshots, partial(trainer.snapshot, whole_state=False, copy=True), inputs.export
    )
    if replay:
        sampling = _Sampling(NoFleet(), None, replay, None)
    elif config.is_supervised:
        sampling = _supervision(config, inputs, trainer, trainer_thread, snapshots, folder)
    else:
        rank_bytes = pass_bytes(
            inputs.architecture, layout.device, not layout.trainer_is_here, config.train.expert_ranks
        )
        builder = FleetBuilder(
            config,
            inputs,
            layout.dtype,
            layout.cache_bytes(engine_bytes(config, inputs, layout), rank_bytes),
            threads,
            partial(_copy_model, trainer),
            folder.logs,
            weights_dir,
            progress.warn,
        )
        sampling = _build_sampling(builder, layout, buffer, task, snapshots, folder)
    learner = Learner(trainer, algorithm, config.train.updates_per_step)

    folder.begin(config, start.step)
    evaluator = None
    if config.eval and sampling.measure:
        report = Report(folder.write_eval, progress, folder.read_evals())
        evaluator = Evaluator(sampling.measure, config.eval, config.run.steps, report)
    checkpointer = Checkpointer(folder, config, trainer, inputs.export, fingerprints, progress.warn)
    return Run(
        first_step=start.step + 1,
        fleet=sampling.fleet,
        evaluation_fleet=sampling.evaluation_fleet,
        scheduler=sampling.scheduler,
        trainer=trainer,
        take_turns=layout.take_turns,
        learner=learner,
        trainer_thread=trainer_thread,
        evaluator=evaluator,
        saver=Saver(checkpointer, {"scheduler": sampling.scheduler, "learner": learner}, start, progress),
        recorder=Recorder(
            folder, progress, sampling.fleet, _promises_no_gap(config, inputs), config.is_supervised
        ),
        export=inputs.export,
        describe=lambda: _describe(config, start, datasets[0], inputs, layout, sampling.fleet, trainer),
    )


def _promises_no_gap(config: Config, inputs: Inputs) -> bool:
    """A replay with other settings leaves the weights that drew its tokens, and a gap is then no fault."""
    has_one_decoder = (
        isinstance(inputs.architecture, DecoderArchitecture) and config.rollout.backend == "native"
    )
    return config.model.exact_logprobs and has_one_decoder and config.rolls_out


def _copy_model(trainer: Trainer) -> Model:
    assert isinstance(trainer, DeviceTrainer)
    return trainer.model.copy()


def _supervision(
    config: Config,
    inputs: Inputs,
    trainer: Trainer,
    thread: Executor,
    snapshots: Snapshots,
    folder: RunFolder,
) -> _Sampling:
    episodes = inputs.demonstrations
    measure: Measure | None = None
    if config.eval and config.eval.mode == "external":
        measure = External(config.eval, snapshots, folder.logs)
    elif config.eval:
        measure = HeldOutLoss(
            {name: episodes[path] for name, path in config.eval.data.items()}, trainer, thread
        )
    source = Demonstrations(episodes[config.data.path], config.rollout.prompts_per_step, config.run.seed)
    return _Sampling(NoFleet(), None, source, measure)


def _build_sampling(
    builder: FleetBuilder, layout: Layout, buffer: Buffer, task: Task, snapshots: Snapshots, folder: RunFolder
) -> _Sampling:
    config, inputs = builder.config, builder.inputs
    fleet, evaluation_fleet = _build_fleets(builder, layout)
    scheduler, measure = _build_scheduler(config, inputs, buffer, fleet, task), None
    if config.eval:
        engines = evaluation_fleet or fleet
        sets = build_sets(config.eval, config.run.seed, inputs, engines, task)
        measure = build_measure(config.eval, sets, engines, scheduler.paused, snapshots, folder)
    return _Sampling(fleet, evaluation_fleet, scheduler, measure)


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


def _build_fleets(builder: FleetBuilder, layout: Layout) -> tuple[Fleet, Fleet | None]:
    """The one that rolls out, and evaluation's own if it has one."""
    config = builder.config
    groups = (config.schedule.max_staleness + 1) * config.rollout.prompts_per_step
    training = groups * config.rollout.samples_per_prompt
    held_out = most_episodes(config.eval, builder.inputs) if config.eval else 0
    if not layout.evaluation:
        return builder.build(layout.rollout, "engine", max(training, held_out)), None
    return (
        builder.build(layout.rollout, "engine", training),
        builder.build(layout.evaluation, "evaluation engine", held_out),
    )


def _build_scheduler(config: Config, inputs: Inputs, buffer: Buffer, fleet: Fleet, task: Task) -> Scheduler:
    prompts, seed = inputs.prompts[config.data.path], config.run.seed
    groups, samples = config.rollout.prompts_per_step, config.rollout.samples_per_prompt

    def prompt_at(position: int) -> tuple[int, Prompt]:
        epoch, index = example_at(position, len(prompts), seed)
        return epoch, prompts[index]

    return Scheduler(
        Ledger(config.schedule, buffer, groups, config.run.steps),
        Rollout(fleet, task, inputs.policy, samples, seed),
        prompt_at,
        Refusals(config.schedule.max_refused_groups),
        RewardHealth(groups * samples),
    )


def _describe(
    config: Config,
    start: Start,
    data: Dataset,
    inputs: Inputs,
    layout: Layout,
    fleet: Fleet,
    trainer: Trainer,
) -> str:
    site, cache = layout.rollout, f"{fleet.router.cache_tokens} tokens of cache, " if config.rolls_out else ""
    hardware_here = hardware.describe(layout.device, layout.dtype) if layout.trainer_is_here else None
    ranks = f"{len(layout.trainer)} trainer ranks on {_places(layout.trainer)}"
    engines = f"Engine processes: {len(site.slots)} on {_places(site.slots)}"
    lines = [
        f"Training {config.model.path} on {_describe_data(config, data, inputs)}.",
        f"{hardware_here or ranks}, {cache}{trainer.budget.tokens} tokens per micro-batch.",
        describe_recipe(config.algorithm, config.train.updates_per_step),
        config.is_supervised and _describe_unread(data),
        describe_path(inputs.architecture),
        describe_adapter(inputs.architecture, [spec.name for spec in trainer.source.specs], config.train.lr),
        site.transport
        and f"{engines if site.slots else ', '.join(config.sglang.urls)}, updated by {site.transport}.",
        config.rollout.replay and f"Replaying {config.rollout.replay}, with no engine and no evaluation.",
        start.step and f"Resuming after step {start.step}.",
        f"Results go to {config.run.dir}",
    ]
    return "\n".join(line for line in lines if isinstance(line, str))


def _describe_data(config: Config, data: Dataset, inputs: Inputs) -> str:
    examples = inputs.examples(data.path)
    if config.is_supervised:
        tokens = sum(episode.trace.sampled_tokens for episode in inputs.demonstrations[data.path])
        epochs = config.run.steps * config.rollout.prompts_per_step / len(examples)
        replies = f"{tokens:,} tokens of replies from {data.label_key!r}"
        text = f"{len(examples)} rows for {epochs:.3g} epochs, with {replies}"
    else:
        labels = f"labels from {data.label_key!r}" if data.label_key else "no label column"
        text = f"{len(examples)} prompts, with {labels}"
    if isinstance(inputs.architecture.vision, ImageProcessor):
        pictured = sum(bool(images_in(example.messages)) for example in examples)
        text += f", and images{f' from {data.image_key!r}' if data.image_key else ''} in {pictured} of them"
    return text


def _describe_unread(data: Dataset) -> str | None:
    """Nothing else of a supervised run would use them."""
    keys = dict.fromkeys(
        key for example in data.examples for key, cell in example.metadata.items() if not is_empty(cell)
    )
    unread = [key for key in keys if key != "reference_reply"]
    return f"These columns are not learnt from: {listing(unread)}." if unread else None


def _places(slots: Sequence[Slot]) -> str:
    """Machine by machine, or only their number where there are many."""
    gpus: dict[str, dict[str, None]] = {}
    for address, names in (slot.place for slot in slots):
        gpus.setdefault(address, {}).update(dict.fromkeys(names))
    places = [str(Place(address, tuple(names))) for address, names in gpus.items()]
    return " and ".join(places) if len(places) <= 2 else f"{len(places)} machines"
