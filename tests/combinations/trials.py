"""Trains with a set of features, and watches the run as it goes."""

import os
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

import milepost
from milepost import hardware
from milepost.assembly.layout import Layout
from milepost.diffusion.learner import FlowLearner
from milepost.engines.fleet import EmbeddedFleet
from milepost.engines.supervised import SupervisedFleet
from milepost.schedule.learner import Learner
from tests.combinations.covering import acting
from tests.combinations.effects import WARNED_OF, Seen, assert_effect, assert_sound, weights_in
from tests.combinations.page import named
from tests.combinations.setups import ADAPTERS, write_config
from tests.support.ranks import rank_processes
from tests.support.runs import Finished, engines_under
from tests.support.sglang_servers import COMMAND, ENVIRONMENT

SGLANG_ENVIRONMENT = ENVIRONMENT | {"FP8_AS_ON": "hopper"}


def assert_combines(features, folder, monkeypatch, capsys, *overrides):
    if named("SGLang, Low precision") <= features:  # That needs bf16, which any CPU can emulate.
        monkeypatch.setattr(hardware, "has_bf16", lambda _: True)
    first = features - {"Replay"}
    saves_routes = ["run.save_routes=true"] * (named("Replay, Experts") <= features)
    seen = _train(write_config(first, folder), [*overrides, *saves_routes], monkeypatch, capsys)
    for name in _names(features):
        assert_sound(run := Finished(folder / "run" / name), acting(first))
        for feature in sorted(acting(first)):
            assert_effect(feature, first, run, seen)
    for idle in first - acting(first):
        assert WARNED_OF[idle] in seen.warned
    if "Replay" in features:
        _assert_replays(features, folder, overrides, monkeypatch, capsys)


def _assert_replays(features, folder, overrides, monkeypatch, capsys):
    own = [f"adapters.{name}.rollout.replay={folder / 'run' / name}" for name in _names(features) if name]
    seen = _train(write_config(features, folder), [*overrides, *own], monkeypatch, capsys)
    assert "with no engine and no evaluation" in seen.printed
    assert (seen.engines, seen.servers) == (0, 0)
    for name in _names(features):
        first, again = (weights_in(folder / run / name / "final") for run in ("run", "replayed"))
        torch.testing.assert_close(again, first, rtol=0, atol=0)


def _names(features):
    """Of the runs' folders within `run.dir`."""
    return ADAPTERS if "Several adapters" in features else [""]


def _train(config, overrides, monkeypatch, capsys):
    seen, earlier = Seen(), set(psutil.Process().children(recursive=True))

    def count_a_sleep():
        seen.sleeps += 1

    with monkeypatch.context() as patch:
        for learner in (Learner, FlowLearner):
            _before(patch, learner, "learn", lambda: _look_at_processes(seen, earlier))
        for fleet in (EmbeddedFleet, SupervisedFleet):
            _before(patch, fleet, "sleep", count_a_sleep)
        patch.setattr(Layout, "sharing_cores", _one_thread_each)
        milepost.train(config, overrides)
    seen.printed, seen.warned = capsys.readouterr()
    print(seen.printed, seen.warned)  # For the report of a failure.
    return seen


@contextmanager
def _one_thread_each(layout):
    """A replay's ranks would get the engines' cores too, and a product's last bits depend on its threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield 1
    finally:
        torch.set_num_threads(threads)


def _before(patch, owner, name, act):
    method = getattr(owner, name)

    def act_then_call(*arguments):
        act()
        return method(*arguments)

    patch.setattr(owner, name, act_then_call)


def _look_at_processes(seen, earlier):
    """`earlier` are those from before the run, among which are the servers that other tests share."""
    ranks, here = rank_processes(), psutil.Process()
    seen.ranks, seen.engines = len(ranks), len(engines_under(here.pid))
    seen.ranks_under_ray = sum(any(up.name() == "raylet" for up in rank.parents()) for rank in ranks)
    seen.servers = sum(map(_is_a_server, set(here.children(recursive=True)) - earlier))
    seen.open_files = frozenset(file for process in [here, *ranks] for file in _open_files(process))


def _is_a_server(process):
    try:
        return process.cmdline()[:2] == COMMAND and process.parent().cmdline()[:2] != COMMAND
    except psutil.NoSuchProcess:
        return False


def _open_files(process):
    """psutil leaves out those without names, in which optimizer state lies."""
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            yield os.readlink(link)
