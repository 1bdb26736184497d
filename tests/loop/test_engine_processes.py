"""Whole runs whose engines are processes, and what happens when those fail."""

import asyncio
import itertools
import os
import signal
import threading

import pytest

import milepost
from milepost.assembly import fleets
from milepost.engines.http.connection import Connection
from milepost.engines.supervised import SupervisedFleet
from milepost.weights import pieces, selection
from milepost.weights.delta import ranks as delta_ranks
from tests.support.faults import before_training, break_later_launches, kill_an_engine_for_good
from tests.support.runs import Finished, survivors, wait_for

pytestmark = pytest.mark.integration
EPOCH = sorted(f"0/{n}" for n in range(24))


def test_two_engines_sample_what_one_in_this_process_does(train, device, monkeypatch, capsys):
    settings = ["run.steps=3", f"model.device={device.type}", "model.precision=auto", "rollout.top_p=0.9"]
    embedded, engines = train(*settings), []
    before_training(monkeypatch, 1, engines.extend)
    run = train(*settings, "rollout.engines=2")
    run.assert_exact()
    assert run.replies(1) == embedded.replies(1)
    assert len(engines) == 2
    assert not survivors(engines, timeout_s=0)
    assert ("cuda-ipc" if device.type == "cuda" else "shared-memory") in capsys.readouterr().out
    assert all(
        0 < pause < step
        for pause, step in zip(run.column("time/pause"), run.column("time/update"), strict=True)
    )


@pytest.mark.parametrize("transport", ["shared-memory", "disk", "disk-delta", "broadcast", "p2p"])
def test_a_run_is_exact_and_a_damaged_update_is_retried(train, device, transport, monkeypatch, capsys):
    open_transport, versions = fleets.open_transport, []

    def open_faulty(*arguments):
        transport = open_transport(*arguments)
        publish = transport.publish

        async def damage_the_first(version, source):
            versions.append(version)
            with monkeypatch.context() as patch:
                for module in (pieces, delta_ranks) if len(versions) == 1 else ():
                    patch.setattr(module, "checksums", lambda weights: dict.fromkeys(dict(weights), 0))
                return await publish(version, source)

        transport.publish = damage_the_first
        return transport

    monkeypatch.setattr(fleets, "open_transport", open_faulty)
    run = train("run.steps=3", f"weights.transport={transport}", f"model.device={device.type}")
    run.assert_exact()
    assert versions == [1, 1, 2, 3]
    assert "refused version 1" in capsys.readouterr().err
    assert not any(run.column("engines/restarts"))
    assert not [path for path in (run.path / "weights").rglob("*") if path.is_file()]


def test_bucket_mib_reaches_the_transport(train, monkeypatch):
    class Opened(Exception):
        pass

    def report(bucket_bytes, timeout_s):
        raise Opened(bucket_bytes)

    monkeypatch.setattr(selection, "BroadcastTransport", report)
    with pytest.raises(Opened, match=f"^{3 * 2**20}$"):
        train("weights.transport=broadcast", "weights.bucket_mib=3")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param(signal.SIGKILL, "signal 9", marks=pytest.mark.long),
        (signal.SIGSTOP, "no health check for 5 s"),
    ],
    ids=str,
)
def test_a_dead_or_frozen_engines_requests_go_elsewhere_and_no_prompt_is_lost(
    config, monkeypatch, capsys, fault, cause
):
    victims = []
    before_training(
        monkeypatch, 2, lambda engines: (victims.append(engines[0]), engines[0].send_signal(fault))
    )
    overrides = ["run.steps=6", "rollout.engines=2", "rollout.engine_timeout_s=5", "schedule.max_staleness=2"]
    slowly = ["rollout.max_new_tokens=100", "rollout.max_running_requests=8"]
    run = Finished(milepost.train(config, overrides + slowly))
    assert sorted(run.trained_groups()) == EPOCH
    assert sum(run.column("engines/restarts")) == 1
    assert max(run.column("staleness/max")) <= 2
    assert cause in capsys.readouterr().err
    assert not survivors(victims, timeout_s=0)


def test_a_restarted_engine_gets_the_current_weights(train, device, monkeypatch):
    before_training(monkeypatch, 2, lambda engines: engines[0].kill())
    transport = "cuda-ipc" if device.type == "cuda" else "shared-memory"
    run = train("run.steps=4", f"weights.transport={transport}", f"model.device={device.type}")
    run.assert_exact()
    assert sum(run.column("engines/restarts")) == 1


def test_an_engine_that_does_not_start_ends_the_run_with_its_last_words(train, monkeypatch):
    break_later_launches(monkeypatch)
    with pytest.raises(milepost.RunError, match=r"(?s)did not start.*exit status 3.*fell off the bus"):
        train("rollout.engines=2")


def test_a_run_outlives_an_engine_that_cannot_be_restarted_and_saves_when_the_last_is_gone(
    config, monkeypatch, capsys
):
    fleets_made, enter = [], SupervisedFleet.__aenter__
    monkeypatch.setattr(
        SupervisedFleet, "__aenter__", lambda fleet: fleets_made.append(fleet) or enter(fleet)
    )
    # Each step's training lasts until its engine has been given up, so the last update finds none.
    for step, retired in [(1, 1), (3, 2)]:
        before_training(
            monkeypatch, step, lambda _, n=retired: wait_for(lambda: fleets_made[0]._retired == n)
        )
        kill_an_engine_for_good(monkeypatch, step)
    with pytest.raises(milepost.RunError, match=r"(?s)No engine is left.*fell off the bus"):
        milepost.train(config, ["run.steps=6", "rollout.engines=2"])
    printed = capsys.readouterr()
    assert "goes on without engine" in printed.err
    assert "Step 3 is saved" in printed.out


def test_a_frozen_engine_does_not_hold_up_a_stop(config, monkeypatch, capsys):
    def freeze_then_stop(engines):
        engines[0].suspend()
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGTERM]).start()

    before_training(monkeypatch, 2, freeze_then_stop)
    with pytest.raises(milepost.RunError, match="SIGTERM"):
        milepost.train(config, ["run.steps=6", "weights.transport=disk"])
    printed = capsys.readouterr()
    assert "Step 2 is saved" in printed.out
    assert "restarted" not in printed.err


def test_an_engine_that_is_healthy_but_takes_no_weights_is_restarted(train, monkeypatch, capsys):
    ask, updates = Connection.ask, itertools.count()

    def hang_on_the_first_update(connection, path, *rest):
        hangs = path == "/update_weights" and not next(updates)
        return asyncio.Event().wait() if hangs else ask(connection, path, *rest)

    monkeypatch.setattr(Connection, "ask", hang_on_the_first_update)
    train("weights.transport=disk", "rollout.engine_timeout_s=4").assert_exact()
    assert "took no weights for 4 s" in capsys.readouterr().err


def test_an_engine_goes_with_its_guard(train, monkeypatch):
    victims = []
    before_training(monkeypatch, 1, lambda engines: (victims.extend(engines), engines[0].parent().kill()))
    assert sum(train("weights.transport=disk").column("engines/restarts")) == 1
    assert not survivors(victims)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (["rollout.gpus=[0]"], "on the CPU"),
        (["weights.transport=cuda-ipc"], "needs native engines, all on the trainer's one GPU"),
    ],
)
def test_an_impossible_placement_is_refused(train, settings, complaint):
    with pytest.raises(milepost.InputError, match=complaint):
        train(*settings)
