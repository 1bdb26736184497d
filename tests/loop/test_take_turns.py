"""Whole runs whose engine and trainer use one device's memory in turn."""

import pytest

import milepost
from milepost import InputError, RunError
from milepost.config import load_config
from milepost.engines.http.client import HttpEngine
from milepost.engines.native import NativeEngine
from milepost.engines.native.runner import Runner
from milepost.runtime.machine import Machine
from milepost.schedule.learner import Learner
from tests.support.runs import Finished, same_weights, two_ranks, write_lines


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


def paused(place):
    return ["rollout.take_turns=true", f"train.paused_state={place}"]


@pytest.mark.parametrize(
    ("ranks", "transport", "place"),
    [
        (1, "auto", "disk"),
        pytest.param(2, "shared-memory", "disk", marks=pytest.mark.long),
        pytest.param(2, "p2p", "host", marks=pytest.mark.long),
    ],
)
def test_paused_trainers_are_saved_evaluated_and_trained_as_any(
    train, tmp_path, device, ranks, transport, place
):
    settings = [f"model.device={device.type}", "model.precision=bf16", "train.tokens_per_microbatch=4096"]
    settings += ["algorithm.name=ppo", "algorithm.kl_coef=0.1"]
    settings += ["checkpoint.every=1", f"weights.transport={transport}", *two_ranks(device) * (ranks - 1)]
    settings += [f"eval.data={write_lines(tmp_path / 'held.jsonl', [{'prompt': 'five'}])}", "eval.every=1"]
    without, run = train(*settings), train(*settings, *paused(place))
    run.assert_exact()
    assert same_weights(run, without)
    assert run.column("kl") == without.column("kl")
    assert [row["reward"] for row in run.evals()] == [row["reward"] for row in without.evals()]


def test_a_run_that_fails_in_the_engines_turn_saves_its_last_step(config, monkeypatch):
    forward, caches = Runner._forward, []

    def failing(runner, *arguments):
        if (config.parent / "run/samples/step-000001.jsonl").exists():
            caches.append(runner._slots)  # As its traceback would.
            raise RunError("injected")
        return forward(runner, *arguments)

    monkeypatch.setattr(Runner, "_forward", failing)
    with pytest.raises(RunError, match="injected"):
        milepost.train(config, paused("disk"))
    monkeypatch.undo()
    assert not caches[0].untyped_storage().nbytes()
    assert (config.parent / "run/checkpoints/step-000001").is_dir()
    resumed = Finished(milepost.train(config, paused("host")))
    assert same_weights(resumed, Finished(milepost.train(config, [f"run.dir={config.parent / 'whole'}"])))


def test_a_pause_needs_turns_and_room(config, train, plain, monkeypatch):
    with pytest.raises(InputError, match="paused_state has no effect"):
        load_config(config, ["train.paused_state=host"])
    disk = Machine().disk_under(config.parent)
    monkeypatch.setattr(Machine, "disk_under", lambda *_: disk._replace(file_system="tmpfs"))
    with pytest.raises(InputError, match=r'lies in the RAM.*train\.paused_state to "host"'):
        milepost.train(config, paused("disk"))
    monkeypatch.setattr(Machine, "disk_under", lambda *_: disk._replace(free_bytes=1000))
    with pytest.raises(InputError, match="scratch_dir: the trainer needs"):
        milepost.train(config, paused("disk"))
    train(*paused("disk"), f"rollout.replay={plain.path}", "run.steps=1")  # Which never pauses.
