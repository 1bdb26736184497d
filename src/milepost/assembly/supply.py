"""Where a run's batches come from, and what measures its model."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

from milepost.assembly.evaluation import build_measure
from milepost.assembly.opening import Opened
from milepost.assembly.replay import NoFleet
from milepost.assembly.schedule import order_of
from milepost.config import DataFile
from milepost.engines.fleet import Fleet
from milepost.evaluation import External, HeldOutLoss, Measure, Sets, Snapshots
from milepost.evaluation.on_trainer import AddUp
from milepost.schedule.demonstrations import Demonstrations
from milepost.schedule.scheduler import Scheduler
from milepost.schedule.stateless import Stateless
from milepost.trace import Episode


class Supply(NamedTuple):
    fleet: Fleet
    evaluation_fleet: Fleet | None
    scheduler: Scheduler[Any] | Stateless
    measure: Measure | None


def sampled(
    run: Opened,
    fleet: Fleet,
    evaluation_fleet: Fleet | None,
    scheduler: Scheduler[Any],
    sets_on: Callable[[Fleet], Sets],
    snapshots: Snapshots,
) -> Supply:
    measure, engines = None, evaluation_fleet or fleet
    if held_out := run.config.eval:
        measure = build_measure(held_out, sets_on(engines), engines, scheduler.paused, snapshots, run.folder)
    return Supply(fleet, evaluation_fleet, scheduler, measure)


def supervised(
    run: Opened,
    episodes: Mapping[DataFile, Sequence[Episode]],
    losses: AddUp,
    trainer_thread: Executor,
    snapshots: Snapshots,
) -> Supply:
    config = run.config
    measure: Measure | None = None
    if config.eval and config.eval.mode == "external":
        measure = External(config.eval, snapshots, run.folder.logs)
    elif config.eval:
        sets = {name: episodes[file] for name, file in config.held_out_files.items()}
        measure = HeldOutLoss(sets, losses, trainer_thread)
    source = Demonstrations(order_of(config, episodes), config.rollout.prompts_per_step)
    return Supply(NoFleet(), None, source, measure)
