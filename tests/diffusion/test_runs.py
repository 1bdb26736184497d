"""Whole runs in one process."""

import json

import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file

import milepost
from milepost.assembly import evaluate_model
from milepost.checkpoints import export_run
from milepost.config import load_config
from milepost.diffusion.engine.engine import FlowEngine
from milepost.diffusion.process import Noise
from milepost.diffusion.trainer.passes import Passes
from milepost.schedule.rollouts import sample_seed
from tests.support.pipelines import (
    FAMILIES,
    PROMPTS,
    TASK,
    assert_exact,
    assert_same_weights,
    draw_with,
    load_pipeline,
    trained_weights,
    write_sft_config,
)

LONG = pytest.mark.long
FIRST_FAMILY = [FAMILIES[0], *(pytest.param(family, marks=LONG) for family in FAMILIES[1:])]
"""The others are too slow for CI."""
BF16, LORA = "model.precision=bf16", "lora.rank=4"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=LONG), torch.bfloat16], ids=str)
def test_each_family_trains_on_exactly_what_it_sampled(train, family, device, dtype):
    settings = [f"model.device={device.type}", "algorithm.kl_coef=0.1", *[BF16] * (dtype == torch.bfloat16)]
    run = train("run", *settings, "diffusion.samples_per_pass=3", family=family)
    assert_exact(run)
    assert run.column("clip_rate") == [0, 0]
    assert run.column("kl")[0] == 0 < run.column("kl")[1]


@pytest.mark.parametrize("family", FIRST_FAMILY)
def test_nft_starts_each_step_from_the_very_velocities_that_its_engine_gave(train, family, device):
    settings = [f"model.device={device.type}", BF16, "diffusion.nft_decay=0.0", LORA, "algorithm.kl_coef=0.1"]
    run = train("run", *settings, family=family, algorithm="nft")
    assert run.column("velocity_drift") == [0, 0]
    assert run.column("kl")[0] == 0 < run.column("kl")[1]
    assert run.column("logprob_gap/max") == [None, None]


@pytest.mark.parametrize("family", FAMILIES)
def test_sft_lowers_the_held_out_loss(train, family, tmp_path, device):
    settings = [f"model.device={device.type}", f"eval.data={tmp_path / 'shown.jsonl'}", "run.steps=4"]
    first, last = train("run", *settings, "train.lr=5e-3", family=family, algorithm="sft").evals()
    assert (first["n"], last["step"]) == (4, 4)
    assert last["loss"] < 0.95 * first["loss"]


@pytest.mark.parametrize("algorithm", ["flow_grpo", "nft"])
def test_the_held_out_reward_rises(train, tmp_path, algorithm, capsys):
    settings = ["run.steps=10", "diffusion.guidance=1.0", "rollout.samples_per_prompt=16", "train.lr=3e-3"]
    run = train(
        "run",
        *settings,
        f"eval.data={tmp_path / 'prompts.jsonl'}",
        "eval.samples_per_prompt=8",
        algorithm=algorithm,
    )
    before, after = run.evals()
    assert after["reward"] - before["reward"] > 5 * max(before["reward_stderr"], after["reward_stderr"])
    pair, last = (
        PIL.Image.open(run.path / "samples/held-out/prompts" / f"{n}.webp")
        for n in ("before-after", "step-000010")
    )
    assert pair.width > 2 * last.width
    assert "before-after.webp" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("flow_grpo", [BF16, "algorithm.kl_coef=0.1", "train.updates_per_step=2", "train.warmup_steps=3"]),
        ("nft", [BF16, "train.optimizer_state=disk"]),
        pytest.param("nft", [LORA], marks=LONG),
        ("sft", ["rollout.prompts_per_step=3"]),
    ],
)
def test_a_resume_is_exact(train, algorithm, settings, device):
    settings = [*settings, f"model.device={device.type}"]
    whole = train("whole", *settings, "run.steps=4", algorithm=algorithm)
    train("broken", *settings, algorithm=algorithm)
    resumed = train("broken", *settings, "run.steps=4", algorithm=algorithm)
    assert resumed.untimed_metrics() == whole.untimed_metrics()
    assert_same_weights(resumed.path / "final", whole.path / "final")


def test_nft_publishes_a_moving_average_of_its_weights(train, pipelines):
    run = train("run", "run.steps=1", "diffusion.nft_decay=0.9", "train.lr=0.1", algorithm="nft")
    masters = load_file(run.path / "checkpoints/step-000001/optimizer/masters/model.safetensors")
    start, final, kept = trained_weights(pipelines("sd3")), trained_weights(run.path / "final"), 0.9 / 500
    name = "proj_out.weight"
    assert (final[name] - masters[name]).abs().max() > 1e-4
    assert torch.allclose(final[name], kept * start[name] + (1 - kept) * masters[name], atol=1e-6)


@pytest.mark.parametrize("family", FIRST_FAMILY)
@pytest.mark.parametrize("adapter", [(), (LORA, "lora.alpha=12.0")], ids=["full", "adapter"])
def test_diffusers_draws_from_the_export_what_the_run_measured(train, pipelines, tmp_path, family, adapter):
    run = train("run", *adapter, "train.lr=1e-2", f"eval.data={tmp_path / 'prompts.jsonl'}", family=family)
    export_run(run.path, tmp_path / "exported", None)
    assert_same_weights(tmp_path / "exported", run.path / "final")
    loaded = [load_pipeline(pipelines(family) if adapter else run.path / "final")]
    if adapter:
        loaded[0].load_lora_weights(run.path / "final")
        export_run(run.path, tmp_path / "merged", None, merge_as=torch.float32)
        loaded.append(load_pipeline(tmp_path / "merged"))
    before, after = (row["reward"] for row in run.evals())
    assert abs(after - before) > 2e-4
    for pipeline in loaded:
        seeds = [sample_seed(0, str(n), 0, 0) for n in range(len(PROMPTS))]
        drawn = [
            draw_with(pipeline, family, prompt, [seed], 3, 4.5)
            for prompt, seed in zip(PROMPTS, seeds, strict=True)
        ]
        assert np.round(drawn).mean() / 255 == pytest.approx(after, abs=2e-5)


def test_a_model_is_measured_without_a_trainer(train, tmp_path):
    run = train("run", f"eval.data={tmp_path / 'prompts.jsonl'}", "diffusion.eval_steps=2")
    config = load_config(run.path / "config.toml", [f"model.path={run.path / 'final'}"])
    assert [result.numbers["reward"] for result in evaluate_model(config)] == [run.evals()[-1]["reward"]]


def test_an_export_needs_the_pipeline_that_the_run_began_with(train, pipelines, tmp_path):
    load_pipeline(pipelines("sd3")).save_pretrained(base := tmp_path / "base")
    run = train("run", f"model.path={base}")
    assert not (run.path / "checkpoints/step-000002/vae").exists()
    base = base.rename(tmp_path / "moved")
    with pytest.raises(milepost.InputError, match=r"correct model\.path in .*config\.toml"):
        export_run(run.path, tmp_path / "out", None)
    settings = run.path / "config.toml"
    settings.write_text(settings.read_text().replace(str(tmp_path / "base"), str(base)))
    (base / "text_encoder/generation_config.json").write_text("{}")
    assert export_run(run.path, tmp_path / "out", None) == 2

    config = base / "vae/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"scaling_factor": 2.0}))
    with pytest.raises(milepost.InputError, match=r"no longer holds the pipeline.*vae/config\.json differs"):
        export_run(run.path, tmp_path / "other", None)
    with pytest.raises(milepost.InputError, match=r"whose content differs.*in vae/config\.json"):
        train("run", f"model.path={base}", "run.steps=3")


def test_the_update_does_not_depend_on_how_a_group_is_cut_or_on_unscored_samples(train):
    reward = f"task.reward={TASK}:bright_or_unscored"
    whole, cut = (
        train(
            f"{n}", reward, "run.steps=1", "rollout.samples_per_prompt=8", f"diffusion.samples_per_pass={n}"
        )
        for n in (8, 1)
    )
    scored = [line for line in whole.samples() if line["reward"] is not None]
    assert 0 < len(scored) < 16
    assert whole.column("train/loss_steps") == cut.column("train/loss_steps") == [2 * len(scored)]
    assert whole.column("grad_norm") == pytest.approx(cut.column("grad_norm"), rel=2e-3)


def test_a_step_saves_its_samples_and_their_grid(train):
    run = train(
        "run", f"task.reward={TASK}:what_it_sees", "run.saved_episodes=5", "run.steps=1", family="wan"
    )
    lines = run.samples()
    assert [line["tile"] for line in lines] == [[0, n] for n in range(5)]
    for line in lines:
        seen = {"frames": 3, "width": 32, "height": 16, "letters": len(line["prompt"]), "has_trajectory": 0}
        assert line["reward_parts"].items() >= seen.items()
        assert (len(line["logprobs"]), line["versions"]) == (2, [0, 0, 0])
    grid = PIL.Image.open(run.path / "samples/step-000001.webp")
    assert (grid.n_frames, grid.size) == (3, (8 * 100 - 4, 48))


def test_later_groups_are_drawn_while_the_first_is_scored(train, tmp_path, monkeypatch):
    orders, draw = [], FlowEngine.draw

    async def count(engine, order):
        orders.append(order)
        if len(orders) == 4:
            (tmp_path / "drawn").touch()
        return await draw(engine, order)

    monkeypatch.setattr(FlowEngine, "draw", count)
    monkeypatch.setenv("AWAITED", str(tmp_path / "drawn"))
    run = train("run", f"task.reward={TASK}:after_a_file", "rollout.prompts_per_step=4", "run.steps=1")
    assert run.column("reward/unscored") == [0]


def test_stale_samples_are_trained_within_the_limit(train):
    run = train("run", "schedule.max_staleness=1", "run.steps=4")
    assert max(run.column("staleness/max")) == 1
    assert set(run.column("logprob_gap/max")) <= {0.0, None}
    assert max(run.column("logprob_drift/mean")) > 0
    assert sorted(run.trained_groups()) == [f"{epoch}/{n}" for epoch in range(2) for n in range(4)]


def test_a_users_loss_and_advantage_take_the_place_of_ours(train):
    advantage = f"algorithm.advantage={TASK}:signs"
    ours, theirs = train("ours", advantage), train("theirs", advantage, f"algorithm.loss={TASK}:reinforce")
    assert {line["advantage"] for line in ours.samples()} == {-1, 1}
    assert theirs.column("grad_norm") == pytest.approx(ours.column("grad_norm"), rel=1e-3)
    assert theirs.column("loss")[0] != pytest.approx(ours.column("loss")[0])


@pytest.mark.parametrize(
    ("loss", "message"), [("one_number", r"the shape \[\]"), ("no_gradient", "no gradient")]
)
def test_a_loss_that_cannot_train_is_named(train, loss, message):
    with pytest.raises(milepost.RunError, match=f"algorithm.loss.*{message}"):
        train("run", f"algorithm.loss={TASK}:{loss}")


def test_recomputation_and_the_deterministic_mode_are_as_the_settings_say(train, monkeypatch):
    modes, run_passes = [], Passes.run

    def note(passes, *arguments):
        modes.append(
            (passes._model.body.is_gradient_checkpointing, torch.are_deterministic_algorithms_enabled())
        )
        return run_passes(passes, *arguments)

    monkeypatch.setattr(Passes, "run", note)
    plain = train("plain", "run.steps=1", "model.exact_logprobs=false")
    recomputed = train("recomputed", "run.steps=1", "train.recompute_activations=true")
    assert modes == [(False, False), (True, True)]
    assert not torch.are_deterministic_algorithms_enabled()
    assert recomputed.column("grad_norm") == pytest.approx(plain.column("grad_norm"), rel=1e-6)


def test_named_modules_compute_in_fp32(train):
    run = train(
        "run", BF16, "diffusion.keep_fp32=['proj_out', 'norm1', 'time_text_embed']", "algorithm.kl_coef=0.1"
    )
    assert_exact(run)
    assert run.column("kl")[0] == 0
    in_fp32 = {
        name for name, weight in trained_weights(run.path / "final").items() if weight.dtype == torch.float32
    }
    assert {name.split(".")[0] for name in in_fp32} == {"proj_out", "transformer_blocks", "time_text_embed"}
    assert all(".norm1." in name for name in in_fp32 if name.startswith("transformer_blocks"))


def test_equal_rewards_are_reported(train, capsys):
    train("run", f"task.reward={TASK}:constant", "run.steps=1")
    assert "step 1: All rewards are equal" in capsys.readouterr().err


@pytest.mark.parametrize("algorithm", ["flow_grpo", "nft"])
def test_a_sample_that_is_not_finite_is_unscored_and_spoils_no_other(train, monkeypatch, capsys, algorithm):
    draw = Noise.draw
    monkeypatch.setattr(Noise, "draw", lambda noise: draw(noise).index_fill(0, torch.tensor(1), torch.nan))
    run = train("run", "run.steps=1", algorithm=algorithm)
    assert [line["reward"] is None for line in run.samples()] == [False, True, False, False] * 2
    assert (run.column("train/skipped_updates"), run.column("train/loss_steps")) == ([0], [12])
    assert run.column("grad_norm")[0] > 0
    assert not run.column("logprob_gap/max")[0]
    assert "sample is not finite" in capsys.readouterr().err


def test_a_reward_may_compare_with_its_rows_image_and_return_an_array_of_one(train, pipelines, tmp_path):
    write_sft_config(tmp_path, pipelines("sd3"))
    data = [f"data.path={tmp_path / 'shown.jsonl'}", "data.image_key=images"]
    run = train("run", *data, f"task.reward={TASK}:reference_width", "run.steps=1")
    assert run.column("reward/mean") == [50]
