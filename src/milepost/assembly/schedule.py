"""Builds what hands the loop its batches."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from milepost.config import Config, DataFile
from milepost.data import Order
from milepost.errors import InputError
from milepost.runtime.tracebacks import user_traceback
from milepost.runtime.user_code import load_callable
from milepost.schedule.buffer import Buffer
from milepost.schedule.ledger import Ledger
from milepost.schedule.refusals import Refusals
from milepost.schedule.rollouts import P, Rollout, Rollouts
from milepost.schedule.scheduler import Scheduler
from milepost.tasks import RewardHealth

T = TypeVar("T")
_LEAST_WATCHED_GROUPS = 8
"""A rare dataset's reward is not given up on for one bad prompt."""


def load_buffer(config: Config) -> Buffer:
    setting = config.schedule.buffer
    try:
        kind = load_callable(setting) if setting else Buffer
        if not (isinstance(kind, type) and issubclass(kind, Buffer)):
            raise InputError("It must be a subclass of milepost.Buffer.")
        return kind(config.resolved_schedule, config.rollout.prompts_per_step)
    except Exception as error:
        reason = error if isinstance(error, InputError) else f"Making one failed:\n{user_traceback(error)}"
        raise InputError(f'schedule.buffer: "{setting}" cannot be used. {reason}') from None


def build_scheduler(
    config: Config,
    buffer: Buffer,
    rollouts: Mapping[str, Rollout[P]],
    prompts: Mapping[DataFile, Sequence[P]],
) -> Scheduler[P]:
    """`rollouts` is by dataset."""
    groups, health = config.rollout.prompts_per_step, {}
    for name in rollouts:
        watched = max(round(groups * config.share_of(name)), min(groups, _LEAST_WATCHED_GROUPS))
        health[name] = RewardHealth(watched * config.rollout.samples_per_prompt)
    return Scheduler(
        Ledger(config.schedule, buffer, groups, config.run.steps),
        Rollouts(rollouts),
        order_of(config, prompts).at,
        Refusals(config.schedule.max_refused_groups),
        health,
    )


def order_of(config: Config, rows: Mapping[DataFile, Sequence[T]]) -> Order[T]:
    files = sorted(config.training_files)  # So that the tables' order in a config decides nothing.
    weights = [config.dataset(file.dataset).weight for file in files]
    return Order([rows[file] for file in files], weights, config.run.seed)
