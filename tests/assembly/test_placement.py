"""Placement on a pretended machine with four GPUs."""

from contextlib import ExitStack

import pytest
import torch

from milepost import InputError, hardware
from milepost.assembly import placement
from milepost.config import load_config
from milepost.runtime.machine import Machine

GIB = 2**30
DEDICATED = ["eval.data=held_out.jsonl", "eval.mode=dedicated"]
SGLANG = ["rollout.backend=sglang", 'sglang.args=["--tp-size", "2"]']


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch):
    monkeypatch.setattr(hardware, "choose_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(Machine, "free_bytes", lambda *_: 80 * GIB)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(placement, "transport_is_available", lambda _: True)
    for variable in ("CUDA_VISIBLE_DEVICES", "RAY_ADDRESS"):
        monkeypatch.delenv(variable, raising=False)


def plan(*overrides):
    config = {"model": {"path": "org/name"}, "data": {"path": "rows.jsonl"}, "task": {"reward": "math"}}
    return placement.plan_layout(load_config(config, overrides), ExitStack(), has_trainer=True)


def gpus(slots):
    return " ".join("+".join(slot.place.gpus) for slot in slots)


@pytest.mark.parametrize(
    ("settings", "trainer", "engines", "transport"),
    [
        ([], "0", ["0"], None),
        (["train.gpus=[2]"], "2", ["2"], None),
        (["rollout.engines=4"], "0", ["1 2 3 1"], "p2p"),
        (["rollout.gpus=[2]"], "0", ["2"], "p2p"),
        (["rollout.engines=2", "rollout.gpus=[0]"], "0", ["0 0"], "cuda-ipc"),
        (DEDICATED, "0", ["0", "0"], None),
        ([*DEDICATED, "eval.gpus=[1]", "rollout.engines=2"], "0", ["2 3", "1"], "p2p"),
        (["train.ranks=3"], "0 1 2", ["3"], "p2p"),
        (["train.ranks=4", "rollout.engines=2"], "0 1 2 3", ["0 1"], "shared-memory"),
        (["train.ranks=2", "train.gpus=[3, 3]"], "3 3", ["0"], "shared-memory"),
        (
            ["train.ranks=2", "rollout.engines=3", "rollout.take_turns=true"],
            "0 1",
            ["0 1 2"],
            "shared-memory",
        ),
        (["train.ranks=2", *SGLANG], "0 1", ["2+3"], "broadcast"),
        (
            ["train.ranks=4", "rollout.engines=2", "rollout.take_turns=true", *SGLANG],
            "0 1 2 3",
            ["0+1 2+3"],
            "broadcast",
        ),
        (["rollout.backend=sglang", 'sglang.args=["--dp-size=2"]'], "0", ["1+2"], "disk-delta"),
        ([*SGLANG, "lora.rank=4"], "0", ["1+2"], "disk-delta"),
        (["rollout.backend=sglang", 'sglang.urls=["http://127.0.0.1:1"]'], "0", [""], "disk-delta"),
    ],
)
def test_workers_go_to_the_named_or_spare_gpus_and_the_transport_follows(
    settings, trainer, engines, transport
):
    layout = plan(*settings)
    assert (gpus(layout.trainer), [gpus(site.slots) for site in layout.sites]) == (trainer, engines)
    assert layout.rollout.transport == transport
    assert layout.rollout.embedded == (transport is None)


def test_workers_get_the_gpus_that_this_process_was_given(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, 5,GPU-a,2")
    layout = plan("train.ranks=2", "rollout.engines=2")
    assert (gpus(layout.trainer), gpus(layout.rollout.slots)) == ("7 5", "GPU-a 2")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ([*DEDICATED, "eval.gpus=[4]"], r"eval\.gpus holds 4.*0 to 3"),
        (["rollout.gpus=[0, 1]"], r"raise rollout\.engines"),
        (["train.ranks=8"], r"train\.ranks is 8, but this machine has 4 GPUs.*cluster\.address"),
        (["rollout.backend=sglang", 'sglang.args=["--tp-size=8"]'], "8 GPUs for each engine, but 4 GPUs"),
        (["rollout.engines=2", "weights.transport=cuda-ipc"], "trainer's one GPU.*one of: p2p, broadcast"),
        ([*SGLANG, "weights.transport=p2p"], "needs native engines.*one of: broadcast, disk-delta"),
        ([*SGLANG, "lora.rank=4", "weights.transport=broadcast"], "carries no adapter.*one of: disk-delta"),
        (["train.ranks=3", "train.replicas=2"], r"does not divide train\.ranks"),
        (["train.ranks=2", "train.gpus=[0]"], "one for each"),
        (["rollout.take_turns=true", "schedule.max_staleness=1"], "one of the two"),
    ],
)
def test_an_impossible_placement_is_refused(settings, complaint):
    with pytest.raises(InputError, match=complaint):
        plan(*settings)


def test_rays_variable_leaves_a_run_of_one_process_where_it_is(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    assert plan().rollout.embedded


def cache_gib(layout, weight_gib, rank_gib):
    sizes = layout.cache_bytes(weight_gib * GIB, rank_gib * GIB)
    return {gpus([slot]): pytest.approx(size / GIB) for slot, size in sizes.items()}


def test_caches_share_what_weights_processes_and_the_transport_leave():
    assert cache_gib(plan("rollout.engines=4"), 9, 5) == {"1": 24, "2": 56, "3": 56}
    beside = plan("rollout.engines=2", "rollout.gpus=[0]")
    assert beside.staging_bytes(9 * GIB) == 9 * GIB
    assert cache_gib(beside, 9, 11) == {"0": (80 - 2 * 10 - 9 - 11) * 0.45 / 2}


def test_engines_that_take_turns_get_the_memory_of_the_trainers_passes():
    settings = ["train.ranks=4", "rollout.engines=1"]
    assert cache_gib(plan(*settings), 9, 10) == {"0": (80 - 10 - 10) * 0.45}
    assert cache_gib(plan(*settings, "rollout.take_turns=true"), 9, 10) == {"0": (80 - 10) * 0.8}
    sizes = plan(*settings, "rollout.take_turns=true").cache_bytes(9 * GIB, 10 * GIB, lent_bytes=30 * GIB)
    assert list(sizes.values()) == [(80 - 10 + 30) * 0.8 * GIB]


def test_an_engine_on_several_gpus_meets_one_rank_on_each():
    settings = ["train.ranks=4", *SGLANG]
    assert cache_gib(plan(*settings), 18, 10) == {"0+1": (80 - 10 - 10) * 0.45}
    sizes = plan(*settings, "rollout.take_turns=true").cache_bytes(18 * GIB, 10 * GIB, lent_bytes=30 * GIB)
    assert list(sizes.values()) == [(80 - 10 + 30) * 0.8 * GIB]


@pytest.mark.parametrize(("settings", "expected"), [(["rollout.engines=2"], 2), (["train.ranks=4"], 1)])
def test_on_a_cpu_every_process_gets_equally_many_threads(monkeypatch, settings, expected):
    monkeypatch.setattr(hardware, "choose_device", lambda _: torch.device("cpu"))
    threads = [7]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    with plan(*settings).sharing_cores() as share:
        assert share == threads[-1] == expected
    assert threads[-1] == 7
