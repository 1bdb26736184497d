"""Whole runs on transformers' modules."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import milepost
from milepost import InputError
from milepost.checkpoints.export import export_run
from tests.support.models import save_model
from tests.support.runs import PROMPTS, Finished, same_weights, write_config
from tests.support.zoo import add_code, save_shrunken


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    def train(model, *overrides):
        config = write_config(tmp_path_factory.mktemp("run"), model, PROMPTS)
        return Finished(milepost.train(config, ["train.lr=1e-3", *overrides]))

    return train


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """With latent attention, and an fp32 router bias."""
    return save_shrunken(tmp_path_factory.mktemp("sparse"), "deepseek_v3")


def test_a_model_learns_and_its_gap_is_measured_without_a_warning(train, tmp_path, device, capsys):
    model = save_model(tmp_path, hidden_act="gelu")
    run = train(model, "run.steps=10", "train.lr=1e-2", f"model.device={device.type}")
    assert run.column("reward/mean")[-1] > run.column("reward/mean")[0] + 0.3
    assert run.column("logprob_gap/tokens") == run.column("reply/tokens")
    assert max(run.column("logprob_gap/max")) < 1e-4
    output = "".join(capsys.readouterr())
    assert "runs on transformers' modules" in output
    assert "should be equal" not in output


@pytest.mark.long
def test_replay_narrows_the_gap_in_bf16(train, sparse):
    """The routers disagree about once in a thousand choices, so it takes many tokens to show."""
    many = ("rollout.samples_per_prompt=128", "rollout.max_new_tokens=24")
    settings = ("model.precision=bf16", "run.steps=1", *many)
    (replayed,), (free,) = (
        train(sparse, *settings, f"train.replay_routing={on}").metrics for on in ("true", "false")
    )
    print(replayed["routing/disagreement"], replayed["logprob_gap/max"], free["logprob_gap/max"])
    assert replayed["logprob_gap/max"] < free["logprob_gap/max"] / 4


def test_a_resumed_run_with_frozen_experts_repeats_an_unbroken_one(train, sparse):
    settings = ("model.precision=bf16", "train.freeze_experts=true", "algorithm.kl_coef=0.1")
    unbroken, broken = train(sparse, *settings), train(sparse, *settings, "run.steps=1")
    assert same_weights(unbroken, Finished(milepost.train(broken.path / "config.toml", ["run.steps=2"])))
    dtypes = {(weight.dtype, "correction_bias" in name) for name, weight in unbroken.weights().items()}
    assert dtypes == {(torch.bfloat16, False), (torch.float32, True)}


def test_a_models_own_code_runs_only_when_allowed_and_goes_into_its_exports(train, tmp_path):
    mark = add_code(
        model := save_model(tmp_path / "model", "llama"),
        "self.lm_head.register_forward_hook(lambda _, __, x: x / 2)",
    )
    with pytest.raises(InputError, match=r"model\.trust_remote_code"):
        train(model)
    assert not mark.exists()

    run = train(model, "model.trust_remote_code=true")
    assert max(run.column("logprob_gap/max")) < 1e-4
    export_run(run.path, tmp_path / "exported", None)
    for folder in (run.path / "final", tmp_path / "exported"):
        assert (
            type(AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)).__name__ == "OwnModel"
        )


@pytest.mark.parametrize("key", ["sequence_ranks", "expert_ranks"])
def test_what_needs_the_decoder_is_refused(train, sparse, key):
    with pytest.raises(InputError, match=f"train.{key} needs Milepost's own decoder"):
        train(sparse, "train.ranks=2", f"train.{key}=2")


def test_sglang_takes_no_broadcast_that_cannot_be_proved(train, sparse):
    with pytest.raises(InputError, match="cannot be proved for this model"):
        train(
            sparse,
            "rollout.backend=sglang",
            'sglang.urls=["http://127.0.0.1:1"]',
            "weights.transport=broadcast",
        )


@pytest.mark.integration
def test_ranks_and_an_engine_process_run_asynchronously(train, sparse):
    run = train(sparse, "train.ranks=2", "schedule.max_staleness=1", "run.steps=3")
    assert max(gap for gap in run.column("logprob_gap/max") if gap is not None) < 1e-4
    assert max(run.column("routing/disagreement")) > 0
