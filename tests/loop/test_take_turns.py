"""Whole runs whose engine and trainer use one device's memory in turn."""

import pytest

from milepost.engines.http.client import HttpEngine
from milepost.engines.native import NativeEngine
from milepost.schedule.learner import Learner
from tests.support.runs import same_weights


def watch_turns(monkeypatch, engine_type):
    """Lists whether the engine was asleep, as each step's training began and as it ended."""
    asleep, seen = [False], []
    sleep, wake, learn = engine_type.sleep, engine_type.wake, Learner.learn

    async def noted_sleep(engine):
        await sleep(engine)
        asleep[0] = True

    async def noted_wake(engine):
        asleep[0] = False
        await wake(engine)

    def noted_learn(learner, *arguments):
        seen.append(asleep[0])
        lesson = learn(learner, *arguments)
        seen.append(asleep[0])
        return lesson

    monkeypatch.setattr(engine_type, "sleep", noted_sleep)
    monkeypatch.setattr(engine_type, "wake", noted_wake)
    monkeypatch.setattr(Learner, "learn", noted_learn)
    return seen


@pytest.mark.parametrize(
    ("engine_type", "transport"),
    [(NativeEngine, "auto"), pytest.param(HttpEngine, "disk", marks=pytest.mark.integration)],
    ids=["embedded", "process"],
)
def test_the_engine_sleeps_while_the_trainer_works_and_the_weights_are_the_same(
    train, device, engine_type, transport, monkeypatch
):
    settings = [
        "run.steps=3",
        f"model.device={device.type}",
        "model.precision=auto",
        "train.tokens_per_microbatch=4096",  # Or it would follow the free memory, which sleep changes.
    ]
    seen = watch_turns(monkeypatch, engine_type)
    without = train(*settings)
    run = train(*settings, "rollout.take_turns=true", f"weights.transport={transport}")
    assert seen == [False] * 6 + [True] * 6
    run.assert_exact()
    assert same_weights(run, without)
