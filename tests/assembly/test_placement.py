"""Placement on a pretended machine with four GPUs."""

import pytest
import torch

from milepost import InputError, hardware
from milepost.assembly import placement
from milepost.config import load_config

GIB = 2**30
DEDICATED = ["eval.data=held_out.jsonl", "eval.mode=dedicated"]


def gpu(number):
    return torch.device("cuda", number)


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch):
    monkeypatch.setattr(hardware, "choose_device", lambda _: gpu(0))
    monkeypatch.setattr(hardware, "free_bytes", lambda _: 80 * GIB)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(placement, "transport_is_available", lambda _: True)


def plan(*overrides):
    config = {"model": {"path": "org/name"}, "data": {"path": "rows.jsonl"}, "task": {"reward": "math"}}
    return placement.plan_layout(load_config(config, overrides), has_trainer=True)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], [([0], None)]),
        (["rollout.engines=4"], [([1, 2, 3, 1], "shared-memory")]),
        (["rollout.gpus=[2]"], [([2], "shared-memory")]),
        (["rollout.engines=2", "rollout.gpus=[0]"], [([0, 0], "cuda-ipc")]),
        (DEDICATED, [([0], None), ([0], "cuda-ipc")]),
        (
            [*DEDICATED, "eval.gpus=[1]", "rollout.engines=2"],
            [([2, 3], "shared-memory"), ([1], "shared-memory")],
        ),
    ],
)
def test_engines_go_to_the_named_or_spare_gpus(settings, expected):
    sites = plan(*settings).sites
    assert [([device.index for device in site.devices], site.transport) for site in sites] == expected


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(InputError, match=r"eval\.gpus holds 4.*0 to 3"):
        plan(*DEDICATED, "eval.gpus=[4]")


def test_caches_share_what_weights_processes_and_the_transport_leave():
    alone = plan("rollout.engines=4").cache_bytes(weight_bytes=9 * GIB, trainer_bytes=5 * GIB)
    assert alone == {gpu(1): 24 * GIB, gpu(2): 56 * GIB, gpu(3): 56 * GIB}
    beside = plan("rollout.engines=2", "rollout.gpus=[0]")
    assert beside.staging_bytes(9 * GIB) == 9 * GIB
    assert beside.cache_bytes(9 * GIB, 11 * GIB) == {gpu(0): (80 - 2 * 10 - 9 - 11) * 0.45 / 2 * GIB}


def test_on_a_cpu_every_process_gets_equally_many_threads(monkeypatch):
    monkeypatch.setattr(hardware, "choose_device", lambda _: torch.device("cpu"))
    threads = [7]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    with plan("rollout.engines=2").sharing_cores() as share:
        assert share == threads[-1] == 2
    assert threads[-1] == 7
