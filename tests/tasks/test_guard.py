"""No process outlives the call, the pool or the program that it belongs to."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from milepost.trace import Score

STARTS_PROCESSES = """
import asyncio, os, re, subprocess

def start_processes():
    children = [subprocess.Popen(["sleep", "60"], start_new_session=own) for own in (False, True)]
    with open(__file__ + ".pids", "a") as pids:
        print(os.getpid(), *(child.pid for child in children), file=pids)
"""
SPINS = f"""{STARTS_PROCESSES}
def reward(episode):
    if episode.text == "good":
        return 1
    start_processes()
    re.match("(a+)+$", "a" * 99 + "b")
"""
WAITS = f"""{STARTS_PROCESSES}
async def reward(episode):
    if episode.text == "good":
        return 1
    start_processes()
    await asyncio.sleep(60)
"""
SCRIPT_WITHOUT_MAIN_GUARD = """
import asyncio, signal, sys
from milepost.config.sections import TaskConfig
from milepost.tasks import RewardPool
from milepost.trace import Episode, Example, Trace

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with RewardPool(TaskConfig(reward=sys.argv[1], reward_workers=1)) as pool:
        asyncio.run(pool.score(Episode("0", Example("0", []), Trace(()), "", "stop")))
except KeyboardInterrupt:
    pass
"""


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def recorded_pids(folder):
    path = folder / "task.py.pids"
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("source", [SPINS, WAITS], ids=["plain", "async"])
def test_endless_rewards_time_out_and_leave_no_process(source, pool_of, score_all, episode, tmp_path):
    with pool_of(source, workers=2, timeout_s=0.7) as pool:
        *endless, good = score_all(pool, [episode()] * 3 + [episode("good")])
        assert ["timed out" in score.failure for score in endless] == [True] * 3
        assert good == Score(1)
        pids = recorded_pids(tmp_path)
        assert len(pids) >= 9
        assert eventually(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize(
    ("number", "source"),
    [
        (signal.SIGINT, SPINS),
        (signal.SIGTERM, SPINS),
        (signal.SIGKILL, SPINS),
        (signal.SIGINT, SPINS + "start_processes()\nwhile True: pass"),
        (signal.SIGKILL, SPINS + "start_processes()\nwhile True: pass"),
    ],
    ids=["int", "term", "kill", "int-during-import", "kill-during-import"],
)
def test_no_process_outlives_the_program(number, source, tmp_path):
    (tmp_path / "task.py").write_text(source)
    (tmp_path / "script.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    command = [sys.executable, tmp_path / "script.py", f"{tmp_path}/task.py:reward"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as program:
        try:
            assert eventually(lambda: recorded_pids(tmp_path))
            pids = [child.pid for child in psutil.Process(program.pid).children(recursive=True)]
            assert set(recorded_pids(tmp_path)) < set(pids)
            os.killpg(program.pid, number)  # To the whole group, as a terminal sends it.
            _, errors = program.communicate(timeout=10)
        finally:
            program.kill()
    assert errors == ""
    assert eventually(lambda: not any(map(is_running, pids)))
