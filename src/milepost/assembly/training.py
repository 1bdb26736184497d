"""From a config, and whatever its run folder already holds, to a run that is ready to start."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from milepost import hardware
from milepost.assembly.adapters import check_sharing, share_engine
from milepost.assembly.caches import cache_room
from milepost.assembly.description import describe_run
from milepost.assembly.evaluation import build_evaluator, build_sets
from milepost.assembly.fleets import FleetBuilder
from milepost.assembly.inputs import Inputs
from milepost.assembly.opening import WORKBENCH
from milepost.assembly.plan import Plan, plan_runs
from milepost.assembly.prompts import Prompts
from milepost.assembly.replay import NoFleet
from milepost.assembly.run import TextRun
from milepost.assembly.schedule import build_scheduler
from milepost.assembly.supply import Supply, sampled, supervised
from milepost.assembly.trainers import Trainers, check_trainers, load_trainers
from milepost.assembly.turns import Turns
from milepost.checkpoints import Checkpointer
from milepost.checkpoints.saver import Part, Saver
from milepost.config import Config
from milepost.engines.fleet import Fleet
from milepost.evaluation import Snapshots
from milepost.evaluation.on_trainer import token_losses
from milepost.models import Model
from milepost.models.architecture import DecoderArchitecture
from milepost.observe.text_recorder import TextRecorder
from milepost.observe.traits import Traits
from milepost.runtime.threads import WorkThread
from milepost.schedule.critic import Critic
from milepost.schedule.learner import Learner
from milepost.schedule.scheduler import Scheduler
from milepost.schedule.text_rollout import TextRollout
from milepost.sessions.prompts import Prompt
from milepost.teachers import Faculty
from milepost.trainers import DeviceTrainer, Trainer
from milepost.trainers.backends import backend_of


@contextmanager
def assemble_text(configs: Mapping[str, Config], is_workbench: bool = False) -> Iterator[list[TextRun]]:
    """Those that are not finished. Several are adapters, and take turns on one trainer's thread."""
    with ExitStack() as stack:
        plans = list(plan_runs(configs, stack, is_workbench))
        yield _build_all(plans, stack) if plans else []


def _build_all(plans: Sequence[Plan], stack: ExitStack) -> list[TextRun]:
    layout, shares = plans[0].layout, len(plans) > 1
    if shares:
        check_sharing(plans[0].inputs.architecture)
    check_trainers(plans)
    for plan in plans:
        plan.claim_folders()
    threads = stack.enter_context(layout.sharing_cores())
    trainers, model_fingerprint = load_trainers(plans, threads, stack)
    for plan, own in zip(plans, trainers, strict=True):
        plan.start.check_input("model.path", model_fingerprint)
        plan.start.restore(*own)
    thread = stack.enter_context(WorkThread("trainer", hardware.make_current, layout.own_device))
    loaded: dict[tuple[str, int], Model] = {}
    faculties = [  # Before the engines, which take what memory is left.
        plan.teachers.load(thread, None if layout.trainer_is_here else own.policy.release_memory, loaded)
        for plan, own in zip(plans, trainers, strict=True)
    ]
    fleets = share_engine(plans, _model_of(trainers[0].policy), thread.busy_s) if shares else [None]
    return [
        _build(plan, own, faculty, thread, fleet, threads, model_fingerprint)
        for plan, own, faculty, fleet in zip(plans, trainers, faculties, fleets, strict=True)
    ]


def _build(
    plan: Plan,
    trainers: Trainers,
    faculty: Faculty | None,
    thread: WorkThread,
    shared: Fleet | None,
    threads: int,
    model_fingerprint: str,
) -> TextRun:
    config, start, folder, progress, inputs = plan.config, plan.start, plan.folder, plan.progress, plan.inputs
    trainer, critic = trainers
    lenders = [own for own in trainers if own] if plan.layout.take_turns and config.rolls_out else []
    snapshots = Snapshots(
        folder.snapshots, partial(trainer.snapshot, whole_state=False, copy=True), inputs.export
    )
    if plan.replay:
        supply = Supply(NoFleet(), None, plan.replay, None)
    elif config.is_supervised:
        supply = supervised(plan, inputs.demonstrations, partial(token_losses, trainer), thread, snapshots)
    else:
        fleet, own_fleet = (
            (shared, None) if shared else _build_fleets(plan, trainer, lenders, thread, threads)
        )
        sets_on = partial(build_sets, config, inputs, tasks=plan.tasks, faculty=faculty)
        supply = sampled(plan, fleet, own_fleet, _build_scheduler(plan, fleet), sets_on, snapshots)
    neighbour = None if plan.layout.trainer_is_here else trainer
    judge = Critic(critic, neighbour) if critic else None
    traits = _traits(config, inputs, bool(shared))
    learner = Learner(trainer, plan.algorithm, config.train.updates_per_step, judge, traits.is_exact)

    folder.begin(config, start.step)
    if not plan.is_workbench:
        folder.write_tokenizer(inputs.pretrained.tokenizer)
    fingerprints = {**plan.fingerprints, "model.path": model_fingerprint}
    checkpointer = Checkpointer(folder, config, trainer, inputs.export, fingerprints, progress.warn, critic)
    parts: dict[str, Part] = {"scheduler": supply.scheduler, "learner": learner}
    if plan.is_workbench:  # Which is all that tells its checkpoints from the loop's.
        parts = {WORKBENCH: learner}
    return TextRun(
        adapter=plan.adapter,
        first_step=start.step + 1,
        last_step=config.run.steps,
        fleet=supply.fleet,
        evaluation_fleet=supply.evaluation_fleet,
        scheduler=supply.scheduler,
        prompts=Prompts(config, inputs),
        device=plan.layout.own_device,
        trainer=trainer,
        turns=Turns(supply.fleet, lenders, thread) if lenders else None,
        evaluates_on_fleet=bool(config.eval and config.eval.mode == "shared"),
        faculty=faculty,
        learner=learner,
        trainer_thread=thread,
        evaluator=build_evaluator(plan, supply.measure),
        saver=Saver(checkpointer, parts, start, progress),
        recorder=TextRecorder(folder, progress, supply.fleet, config, traits),
        export=inputs.export,
        describe=partial(describe_run, plan, supply.fleet, trainer),
    )


def _traits(config: Config, inputs: Inputs, shares_engine: bool) -> Traits:
    """A replay with other settings leaves the weights that drew its tokens, and a gap is then no fault."""
    has_decoder, is_native = (
        isinstance(inputs.architecture, DecoderArchitecture),
        config.rollout.backend == "native",
    )
    has_one_decoder = has_decoder and is_native and backend_of(config.train).runs_decoder
    rounds_alike = config.model.exact_logprobs and not config.rollout.precision
    return Traits(
        is_exact=rounds_alike and has_one_decoder and config.rolls_out,
        has_prefix_cache=has_decoder or not is_native,
        shares_its_process=shares_engine,
    )


def _model_of(trainer: Trainer) -> Model:
    assert isinstance(trainer, DeviceTrainer)
    return trainer.model


def _build_fleets(
    plan: Plan, trainer: Trainer, lenders: Sequence[Trainer], thread: WorkThread, threads: int
) -> tuple[Fleet, Fleet | None]:
    """The one that rolls out, and evaluation's own if it has one."""
    config, inputs, layout = plan.config, plan.inputs, plan.layout
    outline, lent_bytes = plan.outline, sum(lender.lent_bytes for lender in lenders)

    def load_model() -> Model:
        model = _model_of(trainer).for_engine()
        for lender in lenders:  # The engine is about to take its cache.
            lender.sleep()
        return model

    builder = FleetBuilder(
        config,
        inputs,
        layout.dtype,
        cache_room([outline], lent_bytes),
        threads,
        load_model,
        plan.folder.logs,
        plan.weights_dir,
        plan.progress.warn,
        thread.busy_s,
    )
    fleet = builder.build(layout.rollout, "engine", outline.episodes_at(layout.rollout))
    if not (site := layout.evaluation):
        return fleet, None
    return fleet, builder.build(site, "evaluation engine", outline.episodes_at(site))


def _build_scheduler(plan: Plan, fleet: Fleet) -> Scheduler[Prompt]:
    config, policies = plan.config, plan.inputs.policies
    samples, seed = config.rollout.samples_per_prompt, config.run.seed
    rollouts = {
        name: TextRollout(fleet, plan.tasks[name], samples, seed, held_out=False, policy=policies[name])
        for name, _ in config.training_files
    }
    return build_scheduler(config, plan.buffer, rollouts, plan.inputs.prompts)
