"""Whole runs of a tiny model, from a config to the run folder."""

import asyncio
import itertools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import milepost
from milepost import hardware
from milepost.assembly import fleets
from milepost.models import Pretrained, decoder
from milepost.observe import RunFolder
from milepost.schedule import learner
from milepost.trainers import DeviceTrainer
from tests.support.models import (
    EOS,
    TEMPLATE,
    all_logits,
    load_decoder,
    load_reference,
    relative_error,
    save_model,
)
from tests.support.runs import REWARDS, Finished, command, same_weights, write_lines


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_random_model_learns_a_simple_reward_with_no_gap(train, device, precision, tmp_path):
    held_out = write_lines(tmp_path / "unseen.jsonl", [{"prompt": f"new {n}"} for n in range(9)])
    run = train(
        "run.steps=16", f"model.device={device.type}", f"model.precision={precision}", f"eval.data={held_out}"
    )
    run.assert_exact()
    assert run.column("step") == list(range(1, 17))
    assert run.column("reward/mean")[0] < 0.2 < 0.8 < run.column("reward/mean")[-1]
    before, after = run.evals()
    assert [(line["step"], line["name"], line["n"]) for line in (before, after)] == [
        (0, "unseen", 9),
        (16, "unseen", 9),
    ]
    assert before["reward"] < 0.4 < 0.8 < after["reward"]
    assert {version for line in run.samples(16) for version in line["versions"]} == {-1, 15}


def test_a_run_repeats_and_no_two_samples_share_their_randomness(train, plain):
    again = train()
    assert again.samples(2) == plain.samples(2)
    assert same_weights(again, plain)

    frozen = train("train.lr=1e-30", "rollout.temperature=1e6", prompts=["same text"] * 4)
    assert len({tuple(reply) for step in (1, 2) for reply in frozen.replies(step)}) == 64
    assert len({line["group_id"] for step in (1, 2) for line in frozen.samples(step)}) == 8


@pytest.mark.parametrize(
    "setting",
    [
        "run.seed=1",
        "model.precision=bf16",
        "data.apply_chat_template=false",
        "data.chat_template_args.cue=?",
        "rollout.prompts_per_step=3",
        "rollout.samples_per_prompt=3",
        "rollout.max_new_tokens=5",
        "rollout.max_context_tokens=20",
        "rollout.temperature=0.6",
        "rollout.top_p=0.7",
        "rollout.top_k=30",
        f"rollout.stop_token_ids={list(range(100, 140))}",
        'rollout.stop_strings=["a", "b", "c", "d", "e"]',
    ],
)
def test_each_sampling_setting_changes_the_samples_and_stays_exact(train, plain, setting):
    run = train(setting)
    assert run.samples() != plain.samples()
    run.assert_exact()


@pytest.mark.parametrize(
    "setting",
    [
        "algorithm.scale_advantages=false",
        "algorithm.kl_coef=0.5",
        "train.lr=1e-3",
        "train.warmup_steps=5",
        "train.betas=[0.5, 0.99]",
        "train.betas=[0.9, 0.5]",
        "train.weight_decay=0.1",
        "train.max_grad_norm=1e-6",
        "train.updates_per_step=2",
    ],
)
def test_each_training_setting_changes_the_weights(train, plain, setting):
    run = train(setting)
    assert run.replies() == plain.replies()
    assert not same_weights(run, plain)
    assert run.column("logprob_gap/max") == [0.0, 0.0]


def test_the_learning_rate_warms_up_and_falls_over_the_run(train):
    run = train("run.steps=6", "train.warmup_steps=2", "train.lr_schedule=linear")
    assert run.column("lr") == pytest.approx([5e-3, 1e-2, 1e-2, 7.5e-3, 5e-3, 2.5e-3])


def test_clipping_acts_from_the_second_update_of_a_step(train):
    usual, *wider = (
        train("run.steps=1", "train.updates_per_step=2", *setting).metrics[0]
        for setting in ([], ["algorithm.clip_low=0.9"], ["algorithm.clip_high=9"])
    )
    assert all(0 < metrics["clip_rate"] < usual["clip_rate"] for metrics in wider)
    assert 0 < usual["logprob_gap/tokens"] < usual["reply/tokens"]
    assert usual["logprob_drift/mean"] > 0


def test_the_reference_model_stays_where_the_run_began(train):
    first, second = train("algorithm.kl_coef=0.1").column("kl")
    assert first == 0.0 < second


@pytest.mark.parametrize(
    ("setting", "metric"),
    [
        ("rollout.kv_cache_tokens=80", "cache/hit_rate"),
        ("rollout.max_running_requests=3", "cache/hit_rate"),
        ("train.tokens_per_microbatch=30", "train/computed_tokens"),
    ],
)
def test_memory_settings_change_the_work_and_not_the_result(train, plain, setting, metric):
    run = train(setting)
    assert run.metrics[0][metric] != plain.metrics[0][metric]
    assert run.samples() == plain.samples()
    assert run.metrics[0]["grad_norm"] == pytest.approx(plain.metrics[0]["grad_norm"], rel=1e-5)


def test_recomputation_runs_each_layer_again_and_changes_no_weight(train, plain, monkeypatch):
    calls, checkpoint = [], decoder.checkpoint
    monkeypatch.setattr(decoder, "checkpoint", lambda *a, **k: calls.append(1) or checkpoint(*a, **k))
    train()
    assert not calls
    assert same_weights(train("train.recompute_activations=true"), plain)
    assert calls


def test_rows_with_empty_labels_are_named_and_not_trained_on(train, tmp_path, capsys):
    rows = write_lines(
        tmp_path / "rows.jsonl", [{"prompt": "a", "answer": label} for label in ("1", "", "3")]
    )
    assert {line["example_id"] for line in train(f"data.path={rows}").samples()} == {"0", "2"}
    assert "empty label: 1 (line 2)" in capsys.readouterr().err


def test_the_gap_is_measured_and_a_broken_promise_is_reported(train, monkeypatch, capsys):
    def nudged_engine(model, *rest, **options):
        model.norm.data *= 1 + 1e-5
        return engine(model, *rest, **options)

    engine = fleets.NativeEngine
    monkeypatch.setattr(fleets, "NativeEngine", nudged_engine)
    first, second = train().column("logprob_gap/max")
    assert second == 0.0 < first < 1e-3
    assert capsys.readouterr().err.count("log-probabilities differ") == 1


def test_without_exactness_the_gap_opens(train, capsys):
    run = train("model.exact_logprobs=false", "rollout.max_running_requests=1", "run.steps=1")
    assert 0 < run.metrics[0]["logprob_gap/max"] < 1e-4
    assert "differ" not in capsys.readouterr().err


def test_evaluation_is_greedy_unless_it_has_a_temperature(train, tmp_path, capsys):
    held_out = write_lines(tmp_path / "unseen.jsonl", [{"prompt": "same"}] * 3)
    for temperature, distinct in [(0, 1), (1, 3)]:
        train("run.steps=1", f"eval.data={held_out}", f"eval.temperature={temperature}")
        assert (
            len(set([line for line in capsys.readouterr().out.split("\n") if "reply:" in line][:3]))
            == distinct
        )


def test_the_checkpoints_generation_defaults_do_not_leak_in(train, plain, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    defaults = {
        "do_sample": True,
        "top_k": 1,
        "temperature": 0.01,
        "repetition_penalty": 1.5,
        "eos_token_id": EOS,
    }
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    assert train(f"model.path={folder}").samples(2) == plain.samples(2)


def test_ids_that_the_tokenizer_lacks_are_trained_like_any_other(plain):
    assert max(map(max, plain.replies())) >= 258
    plain.assert_exact()


def test_an_end_token_is_trained_and_left_out_of_the_text(train):
    run = train(f"rollout.stop_token_ids={list(range(66, 92))}")  # a to z
    stopped = [line for line in run.samples() if line["finish"] == "stop"]
    assert any(line["tokens"][-1] != EOS for line in stopped)
    assert all(line["loss_mask"][-1] == 1 and line["reward"] == 0 for line in stopped)


def test_the_context_limit_skips_one_prompt_and_shortens_anothers_reply(train, capsys):
    # The template adds two tokens.
    run = train(
        "rollout.max_context_tokens=32", "rollout.prompts_per_step=2", prompts=["x" * 8, "y" * 29, "z" * 38]
    )
    assert "context of 32 tokens: 1 (line 3)" in capsys.readouterr().err
    lengths = {
        (line["loss_mask"].count(0), len(line["tokens"]))
        for line in run.samples()
        if line["finish"] == "length"
    }
    assert lengths == {(10, 18), (31, 32)}
    run.assert_exact()


def test_a_failed_reward_leaves_its_episode_out_of_the_loss_and_in_the_throughput(train, capsys):
    run = train(f"task.reward={REWARDS}:fails_on_odd_samples")
    metrics, samples = run.metrics[0], run.samples()
    assert (metrics["reward/unscored"], metrics["reward/failed"], metrics["reward/part/bonus"]) == (
        16,
        16,
        1.0,
    )
    assert all(line["reward"] is line["advantage"] is None for line in samples[1::2])
    lengths = np.array([sum(line["loss_mask"]) for line in samples])
    assert (metrics["train/loss_tokens"], metrics["reply/tokens"]) == (lengths[::2].sum(), lengths.sum())
    assert "16 of 32 episodes failed" in capsys.readouterr().err


def test_a_step_with_nothing_to_train_is_a_finite_zero_and_one_warning(train, tiny, capsys):
    run = train(f"task.reward={REWARDS}:declines", "run.steps=1")
    assert (run.column("loss"), run.column("logprob_gap/max"), run.column("reward/mean")) == (
        [0.0],
        [None],
        [None],
    )
    assert capsys.readouterr().err.count("warning") == 1
    torch.testing.assert_close(run.weights(), load_decoder(tiny).named_weights(), rtol=0, atol=0)


def test_a_reward_that_always_fails_stops_the_run_with_the_users_traceback(train):
    with pytest.raises(milepost.RunError, match=r"(?s)rewards\.py.*in broken.*KeyError"):
        train(f"task.reward={REWARDS}:broken")


def test_a_non_finite_gradient_is_skipped_and_reported(train, monkeypatch, capsys):
    loss, factors = learner.policy_loss, itertools.chain([torch.nan], itertools.repeat(1))
    monkeypatch.setattr(learner, "policy_loss", lambda *a: {"loss": loss(*a)["loss"] * next(factors)})
    run = train()
    assert run.column("train/skipped_updates") == [1, 0]
    assert all(weight.isfinite().all() for weight in run.weights().values())
    assert "step 1: the gradient was not finite" in capsys.readouterr().err


def test_a_gradient_that_stays_non_finite_stops_the_run(train, monkeypatch):
    monkeypatch.setattr(learner, "policy_loss", lambda _, s, __: {"loss": s.logprobs.sum() * torch.nan})
    with pytest.raises(milepost.RunError, match="10 times in a row"):
        train("run.steps=3", "train.updates_per_step=4")


def test_a_run_that_has_nothing_to_learn_says_so(train, capsys):
    train(f"task.reward={REWARDS}:equals_label")
    printed = capsys.readouterr()
    assert printed.err.count("nothing to learn") == 1
    assert "no label column" in printed.out
    assert "The untrained model" in printed.out


def test_labels_in_only_one_of_the_two_files_are_refused(train, tmp_path):
    held_out = write_lines(tmp_path / "unseen.jsonl", [{"prompt": "one", "answer": "1"}])
    with pytest.raises(milepost.InputError, match=r"prompts\.jsonl: this run needs labels"):
        train(f"eval.data={held_out}")


def test_running_out_of_memory_names_the_settings(train, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("tried to allocate 2 GiB")

    monkeypatch.setattr(learner, "policy_loss", exhausted)
    with pytest.raises(milepost.RunError, match=r"(?s)tokens_per_microbatch.*optimizer_state.*2 GiB"):
        train()


LOAD_WITH_TRANSFORMERS = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
results = []
for folder in sys.argv[1:]:
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    results.append({
        "problems": [str(key) for keys in report.values() for key in keys],
        "tied": model.lm_head.weight is model.model.embed_tokens.weight,
        "ends": model.generation_config.eos_token_id,
        "template": AutoTokenizer.from_pretrained(folder).chat_template,
        "logits": model(torch.arange(20)[None]).logits[0].tolist(),
    })
print(json.dumps(results))
"""


def test_plain_transformers_loads_the_trained_model(train, tmp_path, monkeypatch):
    trainers, load = [], DeviceTrainer
    monkeypatch.setattr(
        "milepost.assembly.trainers.DeviceTrainer", lambda *a: trainers.append(load(*a)) or trainers[-1]
    )
    sources = [
        save_model(tmp_path / str(tied), "llama", tie_word_embeddings=tied, eos_token_id=[EOS, 106])
        for tied in (True, False)
    ]
    finals = [train(f"model.path={source}").path / "final" for source in sources]
    output = subprocess.check_output([sys.executable, "-c", LOAD_WITH_TRANSFORMERS, *finals])

    tokens = np.arange(20, dtype=np.int32)
    for tied, source, trainer, loaded in zip(
        (True, False), sources, trainers, json.loads(output), strict=True
    ):
        logits = torch.tensor(loaded.pop("logits"))
        assert loaded == {"problems": [], "tied": tied, "ends": [EOS, 106], "template": TEMPLATE}
        assert relative_error(logits, all_logits(trainer.model, tokens)) < 1e-5
        assert relative_error(logits, all_logits(load_decoder(source), tokens)) > 0.1


def test_training_works_inside_a_running_event_loop(train, plain):
    async def notebook_cell():
        return train()

    assert asyncio.run(notebook_cell()).samples(2) == plain.samples(2)


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("train.learing_rate=1e-5", "train.lr"),
        ("data.path=nowhere.jsonl", "nowhere.jsonl"),
        ("eval.data=nowhere.jsonl", "nowhere.jsonl"),
        ("data.prompt_key=promt", "promt"),
        ("data.label_key=answer", "answer"),
        ("data.chat_template_args.enable_thinkng=false", "enable_thinkng"),
        ("task.reward=math", "needs labels"),
        (f"task.reward={REWARDS}:leters", "letters"),
        ("model.path=./nowhere", "not a folder"),
        ("rollout.stop_token_ids=[9999]", "last id is 271"),
        ("rollout.max_context_tokens=9999", "the model's 512"),
        ("rollout.max_context_tokens=2", "No prompt is left"),
        ("rollout.kv_cache_tokens=16", "at least 26"),
    ],
)
def test_bad_input_is_refused_before_weights_load_or_anything_is_written(
    train, monkeypatch, setting, complaint
):
    monkeypatch.delattr(Pretrained, "build")
    monkeypatch.delattr(RunFolder, "claim")
    with pytest.raises(milepost.InputError, match=complaint):
        train(setting)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_load(train, tiny, monkeypatch):
    needed = 20 * load_reference(tiny).num_parameters()
    monkeypatch.setattr(hardware, "free_bytes", lambda device: 1.01 * needed)
    train("model.precision=bf16", "rollout.kv_cache_tokens=64")
    monkeypatch.delattr(Pretrained, "build")
    with pytest.raises(milepost.InputError, match="GiB for its weights and optimizer"):
        train("model.precision=bf16", "algorithm.kl_coef=0.1")


def test_the_command_repeats_a_run_from_its_saved_config_and_prints_plain_lines(plain, tmp_path):
    result = command("train", plain.path / "config.toml", f"run.dir={tmp_path}")
    assert (result.returncode, result.stderr) == (0, "")
    assert "step 2/2" in result.stdout
    assert "\x1b" not in result.stdout
    assert Finished(tmp_path).samples(2) == plain.samples(2)
