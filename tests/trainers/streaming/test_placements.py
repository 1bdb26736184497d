"""Trainers whose optimizer state lies elsewhere, against those that keep it on the device."""

import weakref

import numpy as np
import pytest
import torch

from milepost.config import LoraConfig
from milepost.trainers import snapshots
from milepost.trainers.streaming.optimizer import _Stored
from tests.support.models import make_trainer, random_traces, save_model, save_state
from tests.support.ranks import rank_processes, sharded_trainer
from tests.support.streaming import assert_equal, open_files_in, placed, use_buckets_of
from tests.trainers.contract import backward

TRACES = random_traces(np.random.default_rng(0), roots=2, longest=8)
SETTINGS = {"lr": 1e-2, "warmup_steps": 3, "weight_decay": 0.1, "tokens_per_microbatch": 150}


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    use_buckets_of(monkeypatch, 8192)
    monkeypatch.setattr("milepost.trainers.device.free_bytes", lambda _: 2**34)


def train(trainer, steps):
    for _ in range(steps):
        backward(trainer, TRACES)
        assert trainer.step(10).applied
    return trainer


def contents(trainer, folder):
    """Of a checkpoint's files."""
    return {file.relative_to(folder): file.read_bytes() for file in save_state(trainer, folder).files}


def test_every_placement_gives_the_same_weights_and_checkpoint(tiny, tmp_path, device, dtype):
    resident = train(make_trainer(tiny, device, dtype, **SETTINGS), 3)
    for state in ("host", "disk"):
        streamed = make_trainer(tiny, device, dtype, **SETTINGS | placed(state, tmp_path))
        backward(streamed, TRACES, spoil=True)
        assert not streamed.step(10).applied
        assert_equal(dict(train(streamed, 3).weights()), dict(resident.weights()))
        assert contents(streamed, tmp_path / state) == contents(resident, tmp_path / "resident")
        assert streamed.can_copy_state() == (state == "host")


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("granitemoe", {}, {}),
        ("glm4_moe", {}, {"freeze_experts": True}),
        ("qwen3", {}, {"lora": LoraConfig(rank=3)}),
        pytest.param("qwen3_moe", {"hidden_act": "gelu"}, {}, marks=pytest.mark.long),
    ],
    ids=["stacked experts", "frozen experts", "adapter", "general"],
)
def test_other_models_stream_and_resume_too(tmp_path, device, family, shape, settings):
    model = save_model(tmp_path / "model", family, **shape)
    resident, first, second = (
        make_trainer(model, device, torch.bfloat16, **SETTINGS | settings | placed(state, tmp_path))
        for state in ("device", "disk", "disk")
    )
    second.restore(save_state(train(first, 1), tmp_path / "first"))
    assert_equal(dict(train(second, 1).weights()), dict(train(resident, 2).weights()))
    assert contents(second, tmp_path / "second") == contents(resident, tmp_path / "resident")


@pytest.mark.parametrize("moments", ["fp32", "bf16"])
def test_each_placement_resumes_another(tiny, tmp_path, device, moments):
    def build(state):
        settings = SETTINGS | placed(state, tmp_path) | {"optimizer_moments": moments}
        return make_trainer(tiny, device, torch.bfloat16, **settings)

    trainer = train(build("device"), 1)
    for state in ("disk", "host", "device"):
        saved, trainer = save_state(trainer, tmp_path / state), build(state)
        trainer.restore(saved)
        train(trainer, 1)
    unbroken = train(build("host"), 4)
    assert_equal(trainer.state(), unbroken.state())
    assert_equal(dict(trainer.weights()), dict(unbroken.weights()))


def test_a_copy_of_state_in_host_memory_stays_as_it_was_while_training_goes_on(tiny, tmp_path, device):
    trainer = train(make_trainer(tiny, device, torch.bfloat16, optimizer_state="host", **SETTINGS), 1)
    before, held = contents(trainer, tmp_path / "before"), trainer.snapshot(whole_state=True, copy=True)
    train(trainer, 1)
    assert {f.relative_to(tmp_path / "held"): f.read_bytes() for f in held.write(tmp_path / "held")} == before


def test_a_checkpoint_of_state_on_disk_holds_one_file_in_memory_at_a_time(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("milepost.models.shard_files.FILE_BYTES", 100_000)
    monkeypatch.setattr(snapshots, "_GATHERED_BYTES", 1)
    trainer = make_trainer(tiny, dtype=torch.bfloat16, **placed("disk", tmp_path))
    read, alive, held = _Stored.read, weakref.WeakValueDictionary(), []

    def watched(column, part):
        values = alive[len(held)] = read(column, part)
        held.append(sum(tensor.nbytes for tensor in alive.values()))
        return values

    monkeypatch.setattr(_Stored, "read", watched)
    assert len(save_state(trainer, tmp_path / "state").files) > 12
    largest = max(total.nbytes for total in trainer.optimizer.gradients)
    assert largest < max(held) <= 100_000 + largest


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("qwen2", {"vocab_size": 273, "intermediate_size": 97}, {}),
        ("granitemoe", {}, {"expert_ranks": 2, "optimizer_moments": "bf16"}),
        ("qwen3", {}, {"lora": LoraConfig(rank=1, targets=("1.self_attn.v_proj",))}),
    ],
    ids=["uneven rows", "dealt experts in bf16", "adapter on one matrix"],
)
def test_two_ranks_give_the_same_checkpoint_wherever_their_moments_lie(
    tmp_path, device, family, shape, settings
):
    model = save_model(tmp_path / "model", family, **shape)

    def ranks(state):
        own = SETTINGS | settings | placed(state, tmp_path)
        return sharded_trainer(model, tmp_path, device, torch.bfloat16, **own)

    with ranks("device") as resident:
        expected = contents(train(resident, 4), tmp_path / "resident")
    with ranks("host") as first:
        saved = save_state(train(first, 2), tmp_path / "first")
    with ranks("disk") as second:
        second.restore(saved)
        assert contents(train(second, 2), tmp_path / "second") == expected
        assert [len(open_files_in(tmp_path / "scratch", rank.pid)) for rank in rank_processes()] == [2, 2]
        assert not second.can_copy_state()
