"""Real rank processes against the trainer on one device."""

import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from milepost import InputError
from milepost.config import LoraConfig
from milepost.errors import RankLost
from milepost.models import Decoder
from milepost.trace import Span, Trace
from milepost.trainers.ranks import Ranks
from milepost.trainers.snapshots import hash_file
from tests.support.models import (
    make_trainer,
    random_tokens,
    sampled_span,
    save_model,
    save_state,
)
from tests.support.ranks import rank_processes, sharded_trainer
from tests.support.runs import survivors
from tests.trainers.contract import PLAIN, RNG, TRACES, assert_close, assert_equal, backward, check_contract

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("qwen3", {}, {"ranks": 1}),  # As a cluster runs one. On a GPU, it alone can use NCCL.
        ("qwen3", {}, {}),
        ("qwen3", {}, {"sequence_ranks": 2, "recompute_activations": True}),
        # More ranks to a sequence than key heads, two replicas, and rows that do not divide evenly.
        (
            "qwen2",
            {"tie_word_embeddings": False, "vocab_size": 273, "intermediate_size": 97},
            {"ranks": 4, "replicas": 2, "sequence_ranks": 4},
        ),
        ("qwen3_moe", {}, {"expert_ranks": 2}),
        # Two ranks to each share of three stacked experts, and ranks that differ in their rows of a sequence.
        (
            "granitemoe",
            {},
            {"ranks": 4, "expert_ranks": 2, "sequence_ranks": 2, "recompute_activations": True},
        ),
        ("glm4_moe", {}, {"freeze_experts": True, "recompute_activations": True}),
        ("qwen3_moe", {"hidden_act": "gelu"}, {"ranks": 3, "recompute_activations": True}),
        ("glm4_moe", {}, {"lora": LoraConfig(rank=3), "sequence_ranks": 2, "recompute_activations": True}),
        pytest.param(
            "qwen3_moe",
            {},
            {"lora": LoraConfig(targets=("experts",)), "expert_ranks": 2},
            marks=pytest.mark.long,
        ),
        pytest.param(
            "qwen3", {}, {"lora": LoraConfig(rank=1, targets=("1.self_attn.v_proj",))}, marks=pytest.mark.long
        ),
        pytest.param("phi3", {"pad_token_id": 1}, {"lora": LoraConfig(), "ranks": 3}, marks=pytest.mark.long),
    ],
    ids=[
        "alone",
        "data parallel",
        "sequence parallel",
        "hybrid",
        "expert parallel",
        "all three",
        "frozen",
        "general",
        "adapter",
        "adapter on dealt experts",
        "adapter on one matrix",
        "general adapter",
    ],
)
def test_several_ranks_give_one_ranks_gradients(tmp_path, device, family, shape, settings):
    model = save_model(tmp_path / "model", family, **shape)
    frozen = {key: settings[key] for key in ("freeze_experts", "lora") if key in settings}
    one = make_trainer(model, device, **PLAIN | frozen)
    assert_alike = assert_equal if isinstance(one.model, Decoder) else assert_close
    with sharded_trainer(model, tmp_path, device, keep_reference=True, **PLAIN | settings) as several:
        check_contract(several, one, model, tmp_path, assert_alike)


def test_state_moves_between_one_rank_and_three_in_bf16_and_survives_what_goes_wrong(tiny, tmp_path, device):
    one = make_trainer(tiny, device, torch.bfloat16, lr=1e-2, warmup_steps=4)
    backward(one)
    one.step(1)
    saved = save_state(one, tmp_path / "one")
    with sharded_trainer(tiny, tmp_path, device, torch.bfloat16, ranks=3, lr=1e-2, warmup_steps=4) as three:
        three.restore(saved)
        assert_equal(three.forward(TRACES).logprobs, one.forward(TRACES).logprobs)

        backward(three, spoil=True)
        assert not three.step(1).applied
        (tmp_path / "file").touch()
        with pytest.raises(OSError, match="Not a directory"):
            save_state(three, tmp_path / "file/folder")
        held = three.snapshot(whole_state=True, copy=True)

        backward(one), backward(three)
        assert three.step(1) == pytest.approx(one.step(1), rel=2e-2)
        assert three.position() == one.position()
        assert {
            path.relative_to(tmp_path / "three"): digest
            for path, digest in held.write(tmp_path / "three").items()
        } == {path.relative_to(saved.folder): hash_file(path) for path in saved.files}

        three.snapshot(whole_state=False, copy=False).write(tmp_path / "final")
        one.restore(save_state(three, tmp_path / "later"))
    assert_equal(load_file(tmp_path / "final/model.safetensors"), dict(one.weights()))
    assert not rank_processes()


@pytest.mark.parametrize(
    ("fault", "cause"), [(signal.SIGKILL, "signal 9"), (signal.SIGSTOP, "no health check for 3 s")], ids=str
)
def test_a_dead_or_frozen_rank_is_named_and_the_others_end(tiny, tmp_path, fault, cause):
    with sharded_trainer(tiny, tmp_path, rank_timeout_s=3) as trainer:
        (ranks := rank_processes())[1].send_signal(fault)
        for _ in range(2):
            with pytest.raises(RankLost, match=rf"rank \d was lost.*{cause}"):
                backward(trainer)
    assert not survivors(ranks, timeout_s=0)


def test_one_long_sequence_is_split_between_its_ranks(tiny, tmp_path, monkeypatch):
    calls, submit = [], Ranks.submit
    monkeypatch.setattr(Ranks, "submit", lambda ranks, each: calls.append(each) or submit(ranks, each))
    traces = [Trace((sampled_span(random_tokens(RNG, 300), Span(np.int32([3]))),))]
    with sharded_trainer(tiny, tmp_path, sequence_ranks=2, tokens_per_microbatch=150) as trainer:
        assert_equal(trainer.forward(traces).logprobs, make_trainer(tiny).forward(traces).logprobs)
    passes = [only for call in calls[-1] for only in call.arguments[0]]
    assert [len(each.batch.targets) for each in passes] == [150, 150]


def test_weights_that_do_not_fit_are_refused_as_on_one_rank(tiny, tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=3)
    shutil.copy(tiny / "model.safetensors", model)
    with (
        pytest.raises(InputError, match=r"model\.path.*weights are missing"),
        sharded_trainer(model, tmp_path, ranks=1),
    ):
        pass
    assert not rank_processes()
