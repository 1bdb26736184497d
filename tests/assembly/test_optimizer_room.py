"""Optimizer state that has no room is refused before any weights load."""

import tomllib
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomli_w
import torch

import milepost
from milepost import InputError, hardware
from milepost.assembly.optimizer_room import Offload, check_optimizer_room
from milepost.assembly.plan import Plan, plan_runs
from milepost.assembly.rank_memory import rank_footprint
from milepost.config import TrainConfig, load_config
from milepost.models import Pretrained
from milepost.runtime import disks
from milepost.runtime.disks import Disk, disk_under
from milepost.runtime.machine import Machine
from milepost.trainers.held import Held
from tests.support.runs import PROMPTS, write_config
from tests.support.streaming import use_buckets_of

DISK, BF16 = "train.optimizer_state=disk", "model.precision=bf16"


class Accepted(Exception):
    pass


@pytest.fixture
def config(tiny, tmp_path, monkeypatch):
    def claim_folders(_):
        raise Accepted

    monkeypatch.setattr(Plan, "claim_folders", claim_folders)
    monkeypatch.setattr("milepost.assembly.plan.open_tasks", lambda *_: {})
    monkeypatch.setattr("gc.collect", lambda: 0)
    use_buckets_of(monkeypatch, 64)
    monkeypatch.chdir(tmp_path)
    return write_config(tmp_path, tiny, PROMPTS)


@pytest.fixture(scope="module")
def shape(tiny):
    return Pretrained(str(tiny)).architecture


def disk_with(monkeypatch, free_bytes):
    monkeypatch.setattr(Machine, "disk_under", lambda *_: Disk("/", "ext4", free_bytes))


@pytest.mark.parametrize(
    ("dtype", "ranks", "state", "moments", "expected"),
    [
        (torch.bfloat16, 1, "device", "fp32", (18, 0, 0)),
        (torch.bfloat16, 1, "device", "bf16", (14, 0, 0)),
        (torch.bfloat16, 1, "host", "fp32", (6, 12, 0)),
        (torch.bfloat16, 1, "disk", "bf16", (6, 0, 8)),
        (torch.float32, 1, "disk", "fp32", (8, 0, 8)),
        (torch.bfloat16, 2, "host", "fp32", (8, 8, 0)),
    ],
)
def test_a_parameters_bytes_on_device_host_and_disk(
    shape, monkeypatch, dtype, ranks, state, moments, expected
):
    use_buckets_of(monkeypatch, 64)
    train = TrainConfig(ranks=ranks, optimizer_state=state, optimizer_moments=moments)
    held = Held.evenly(shape, train, dtype, sharded=ranks > 1)
    device, host, disk = (ranks * each for each in held.streamed(train))
    device += ranks * (held.weight_bytes + held.gradient_bytes + held.optimizer_bytes(train))
    assert [each / shape.parameters for each in (device, host, disk)] == pytest.approx(expected, abs=0.1)


def test_a_model_that_does_not_fit_is_told_of_the_placement_in_which_it_does(config, shape, monkeypatch):
    monkeypatch.setattr(hardware, "free_bytes", lambda _: 19 * shape.parameters)
    disk_with(monkeypatch, 2**40)
    for state in ("device", "host"):  # On a CPU, they are one memory.
        with pytest.raises(InputError, match=r'weights and optimizer.*set train\.optimizer_state to "disk"'):
            milepost.train(config, [BF16, f"train.optimizer_state={state}"])
    with pytest.raises(Accepted):
        milepost.train(config, [BF16, DISK])


def test_too_little_host_memory_names_both_settings(config, shape, monkeypatch):
    monkeypatch.setattr(Machine, "free_bytes", lambda *_: 11 * shape.parameters)
    with ExitStack() as stack:
        (plan,) = list(
            plan_runs({"": load_config(config, [BF16, "train.optimizer_state=host"])}, stack, False)
        )
        with pytest.raises(InputError, match=r'host memory.*state to "disk", or .*moments to "bf16"'):
            check_optimizer_room([Offload(plan.train, rank_footprint([plan.outline]))], plan.layout.trainer)


@pytest.mark.parametrize(
    ("settings", "each"),
    [([BF16], 12), ([BF16, "algorithm.name=ppo"], 24), ([BF16, "train.ranks=4", "train.replicas=2"], 16)],
    ids=["alone", "with a critic", "on two replicas"],
)
def test_a_scratch_folder_needs_room_for_every_optimizer_on_its_machine(
    config, shape, monkeypatch, settings, each
):
    disk_with(monkeypatch, each * shape.parameters - 1)
    with pytest.raises(InputError, match=r"train\.scratch_dir: .* GiB in \S+/run/scratch, .*larger disk"):
        milepost.train(config, [DISK, *settings])
    disk_with(monkeypatch, each * shape.parameters)
    with pytest.raises(Accepted):
        milepost.train(config, [DISK, *settings])


def test_adapters_folders_on_one_disk_are_counted_together(config, shape, monkeypatch):
    adapters = {"lora": {"rank": 1, "targets": ["1.self_attn.q_proj"]}, "adapters": {"a": {}, "b": {}}}
    config.write_text(tomli_w.dumps(tomllib.loads(config.read_text()) | adapters))
    disk_with(monkeypatch, 8 * (shape.hidden_size + shape.query_heads * shape.head_dim))
    with pytest.raises(InputError, match=r"GiB in \S+/run/b/scratch"):
        milepost.train(config, [DISK])


def mount(monkeypatch, *mounts):
    partitions = [SimpleNamespace(mountpoint=str(path), fstype=kind) for path, kind in mounts]
    monkeypatch.setattr(disks.psutil, "disk_partitions", lambda all: partitions)


def test_a_scratch_folder_in_ram_is_refused_through_a_link_too(config, tmp_path, monkeypatch):
    (memory := tmp_path.resolve() / "memory").mkdir()
    Path("link").symlink_to(memory)
    mount(monkeypatch, ("/", "ext4"), (memory, "xfs"), (memory, "tmpfs"))
    with pytest.raises(InputError, match=r'train\.scratch_dir: /\S+/link/new lies in the RAM.*tmpfs.*"host"'):
        milepost.train(config, [DISK, "train.scratch_dir=link/new"])
    assert not list(memory.iterdir())
    assert not disk_under(tmp_path / "memory2").is_memory


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs Linux's shared memory")
def test_the_systems_shared_memory_is_known_to_be_ram():
    assert disk_under(Path("/dev/shm/not/there")).is_memory


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ([DISK, "train.scratch_dir=prompts.jsonl/s"], r"train\.scratch_dir: .* Not a directory"),
        (["train.scratch_dir=s"], r'train\.scratch_dir has no effect.*to "disk"'),
    ],
)
def test_a_scratch_folder_that_cannot_or_would_not_be_used_is_refused(config, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        milepost.train(config, settings)
