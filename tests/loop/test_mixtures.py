"""Whole runs on mixtures of experts."""

import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import milepost
from milepost import InputError
from milepost.checkpoints.export import export_run
from tests.support.models import MIXTURES, all_logits, load_decoder, relative_error, save_model
from tests.support.runs import PROMPTS, Finished, same_weights, write_config
from tests.support.scripted import save_chat_model

ASYNCHRONOUS = ("run.steps=4", "schedule.max_staleness=2", "rollout.max_new_tokens=24")


@pytest.fixture(scope="module")
def train(tmp_path_factory, tiny_mixture):
    def train(*overrides, model=tiny_mixture):
        return Finished(
            milepost.train(write_config(tmp_path_factory.mktemp("run"), model, PROMPTS), overrides)
        )

    return train


@pytest.mark.parametrize("family", MIXTURES)
def test_a_run_is_exact_and_transformers_loads_its_model(train, tmp_path, device, family):
    model = save_model(tmp_path / "model", family)
    run = train("model.precision=bf16", f"model.device={device.type}", model=model)
    run.assert_exact()
    assert run.column("routing/disagreement") == [0.0, 0.0]
    assert all(1 < row["routing/load_mean"] <= row["routing/load_max"] for row in run.metrics)

    final, tokens = run.path / "final", list(range(2, 60))
    loaded, report = AutoModelForCausalLM.from_pretrained(
        final, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    logits = loaded(torch.tensor([tokens])).logits[0]
    assert relative_error(all_logits(load_decoder(final), tokens), logits) < 1e-5
    assert relative_error(all_logits(load_decoder(model), tokens), logits) > 1e-2


def test_frozen_experts_and_the_router_bias_come_through_a_resume_and_an_export(train, tmp_path):
    model = save_model(tmp_path / "model", "glm4_moe")
    settings = ("model.precision=bf16", "train.freeze_experts=true", "algorithm.kl_coef=0.1")
    unbroken, broken = train(*settings, model=model), train(*settings, "run.steps=1", model=model)
    assert same_weights(unbroken, Finished(milepost.train(broken.path / "config.toml", ["run.steps=2"])))

    export_run(broken.path, tmp_path / "exported", None)
    files = (folder / "model.safetensors" for folder in (tmp_path / "exported", unbroken.path / "final"))
    assert len({file.read_bytes() for file in files}) == 1
    start, end = load_decoder(model, dtype=torch.bfloat16).named_weights(), unbroken.weights()
    unchanged = {name for name in start if torch.equal(start[name], end[name])}
    assert unchanged == {name for name in start if ".experts." in name or "correction_bias" in name}
    assert end["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32


@pytest.mark.parametrize("agent", ["branching", "by_ids"])
def test_an_agents_turns_and_branches_keep_their_experts(play, tmp_path, agent):
    run = play(f"model.path={save_chat_model(tmp_path, 2048, 'qwen3_moe')}", agent=agent)
    run.assert_exact()
    assert run.column("routing/disagreement") == [0.0, 0.0]
    assert min(run.column("episode/turns_mean")) >= 3
    assert min(run.column("cache/hit_rate")) > 0


def test_replay_can_be_turned_off_and_matters_only_for_stale_tokens(train):
    replayed, free = train(), train("train.replay_routing=false")
    assert free.column("routing/disagreement") == [None, None]
    assert same_weights(replayed, free)
    twice = "train.updates_per_step=2"
    assert not same_weights(train(twice), train(twice, "train.replay_routing=false"))


@pytest.fixture(scope="module")
def stale(train):
    return train(*ASYNCHRONOUS, "run.save_routes=true")


def test_stale_tokens_keep_their_experts_and_the_gap_stays_zero(stale):
    assert max(stale.column("staleness/max")) > 0
    assert max(stale.column("routing/disagreement")) > 0.05
    assert set(stale.column("logprob_gap/max")) - {None} == {0.0}


def test_save_routes_let_a_replay_repeat_a_run(train, stale, tmp_path, capsys):
    assert same_weights(stale, train(*ASYNCHRONOUS, f"rollout.replay={stale.path}"))
    assert not list(train().path.glob("samples/*.npz"))

    copy = shutil.copytree(stale.path, tmp_path / "copy")
    first, second = (copy / f"samples/step-00000{step}.routes.npz" for step in (1, 2))
    with np.load(first) as arrays:
        np.savez(first, **{**arrays, "experts": arrays["experts"] + 8})
    with pytest.raises(InputError, match="does not fit this model"):
        train(*ASYNCHRONOUS, f"rollout.replay={copy}")
    second.replace(first)
    with pytest.raises(InputError, match=r"routes\.npz file belongs to other samples"):
        train(*ASYNCHRONOUS, f"rollout.replay={copy}")

    for file in copy.glob("samples/*.npz"):
        file.unlink()
    capsys.readouterr()
    assert not same_weights(stale, train(*ASYNCHRONOUS, f"rollout.replay={copy}"))
    assert "run.save_routes" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        (["train.expert_ranks=2"], "Set train.ranks to a multiple of 2"),
        (["train.ranks=3", "train.expert_ranks=3"], "a divisor of the model's 8 experts"),
    ],
)
def test_experts_that_cannot_be_dealt_are_refused(train, overrides, complaint):
    with pytest.raises(InputError, match=complaint):
        train(*overrides)


def test_a_dense_model_has_no_experts_to_freeze(train, tiny):
    with pytest.raises(InputError, match=r"train\.freeze_experts has no effect"):
        train("train.freeze_experts=true", model=tiny)


@pytest.mark.integration
@pytest.mark.parametrize("transport", ["auto", pytest.param("disk-delta", marks=pytest.mark.long)])
def test_expert_parallel_ranks_and_an_engine_process_are_exact(train, tmp_path, transport):
    """Engines prove each version, so the fp32 router bias has arrived among the bf16 weights."""
    run = train(
        *("train.ranks=2", "train.expert_ranks=2", "model.precision=bf16", f"weights.transport={transport}"),
        "run.steps=3",
        model=save_model(tmp_path, "glm4_moe"),
    )
    run.assert_exact()
    assert set(run.column("routing/disagreement")) == {0.0}
