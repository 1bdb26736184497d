"""Faults at a chosen moment of a run in this process."""

import os

from milepost.runtime import machine
from milepost.schedule.learner import Learner
from tests.support.runs import engines_under


def before_training(monkeypatch, step, act):
    """Calls `act` with the engine processes, as that step's training begins."""
    steps, learn = [], Learner.learn

    def act_then_learn(learner, groups, *rest):
        steps.append(groups)
        if len(steps) == step:
            act(engines_under(os.getpid()))
        return learn(learner, groups, *rest)

    monkeypatch.setattr(Learner, "learn", act_then_learn)


def signal_during_step(monkeypatch, step, number):
    before_training(monkeypatch, step, lambda _: os.kill(os.getpid(), number))


def break_later_launches(monkeypatch):
    command = ["sh", "-c", "echo the GPU fell off the bus; exit 3"]
    monkeypatch.setattr(machine, "python_command", lambda _: command)


def kill_an_engine_for_good(monkeypatch, step):
    before_training(monkeypatch, step, lambda engines: (break_later_launches(monkeypatch), engines[0].kill()))
