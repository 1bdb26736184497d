"""Runs with trainer ranks and engines in processes of their own."""

import os

import pytest

import milepost
from milepost.diffusion.learner import FlowLearner
from tests.support.pipelines import TASK, assert_exact, assert_same_weights, settings_for, trained_weights
from tests.support.ranks import rank_processes
from tests.support.runs import Finished, engines_under, two_ranks, wait_for

BF16, LONG = "model.precision=bf16", pytest.mark.long


def assert_alike(run, other, *names):
    for name in ("grad_norm", *names):
        assert run.column(name) == pytest.approx(other.column(name), rel=1e-3, abs=1e-7), name


@pytest.mark.integration
def test_two_ranks_match_one_and_stay_exact(train, device):
    """Three groups of three trained steps leave one rank a pass short."""
    settings = [f"model.device={device.type}", "algorithm.kl_coef=0.1", "rollout.prompts_per_step=3"]
    settings += ["diffusion.window=[0, 3]", "train.lr=1e-4"]
    one, two = train("one", *settings), train("two", *settings, *two_ranks(device))
    assert_exact(two)
    assert_alike(two, one, "reward/mean", "kl", "train/loss_steps")
    ours, theirs = trained_weights(two.path / "final"), trained_weights(one.path / "final")
    assert (ours["proj_out.weight"] - theirs["proj_out.weight"]).abs().mean() < 1e-6
    assert not rank_processes()
    assert_alike(
        train("two", *settings, "run.steps=3", "train.ranks=1", "train.gpus=[]"),
        train("one", *settings, "run.steps=3"),
    )


@LONG
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("wan", ["algorithm.kl_coef=0.1", "weights.transport=disk-delta"]),
        ("wan", ["lora.rank=4", "train.recompute_activations=true", "weights.transport=broadcast"]),
        ("qwen", ["train.recompute_activations=true", "weights.transport=p2p"]),
        ("qwen", ["lora.rank=4", "algorithm.kl_coef=0.1", "weights.transport=disk"]),
        (
            "sd3",
            [
                "diffusion.keep_fp32=['proj_out', 'norm1']",
                "rollout.take_turns=true",
                "train.paused_state=host",
            ],
        ),
    ],
)
def test_ranks_are_exact_in_bf16_over_every_transport(train, device, family, settings):
    run = train("run", f"model.device={device.type}", BF16, *settings, *two_ranks(device), family=family)
    assert_exact(run)
    assert not run.metrics[0].get("kl")


@LONG
@pytest.mark.parametrize("algorithm", ["nft", "sft"])
def test_ranks_match_one_and_resume_exactly(train, device, algorithm):
    alone = [f"model.device={device.type}", "train.lr=1e-4"]
    settings = [*alone, *two_ranks(device)]
    whole = train("whole", *settings, "run.steps=3", algorithm=algorithm)
    assert_alike(whole, train("one", *alone, "run.steps=3", algorithm=algorithm), "loss")
    train("broken", *settings, algorithm=algorithm)
    resumed = train("broken", *settings, "run.steps=3", algorithm=algorithm)
    assert resumed.untimed_metrics() == whole.untimed_metrics()
    assert_same_weights(resumed.path / "final", whole.path / "final")


@LONG
def test_replicas_train_on_several_datasets_as_one_rank_does(pipelines, tmp_path):
    (tmp_path / "a.txt").write_text("a cat\na dog")
    data = {"data": {"path": tmp_path / "a.txt"}}
    datasets = {"bright": data, "small": data | {"task": {"reward": "jpeg"}}}
    settings = settings_for(pipelines("sd3")) | {"datasets": datasets}
    one, two = (
        Finished(
            milepost.train(
                settings, [f"run.dir={tmp_path / str(n)}", f"train.ranks={n}", f"train.replicas={n}"]
            )
        )
        for n in (1, 2)
    )
    assert_exact(two)
    assert_alike(two, one, "dataset/bright/reward", "dataset/small/reward")
    assert max(two.column("dataset/small/reward")) < 0 < min(two.column("dataset/bright/reward"))


@LONG
@pytest.mark.parametrize("adapter", [(), ("lora.rank=4",)], ids=["full", "adapter"])
def test_every_way_of_evaluating_measures_the_same_weights(train, tmp_path, adapter):
    held_out = [*adapter, f"eval.data={tmp_path / 'prompts.jsonl'}", "train.lr=1e-2"]
    shared, dedicated = (
        train(mode, *held_out, f"eval.mode={mode}").evals() for mode in ("shared", "dedicated")
    )
    assert [row["reward"] for row in dedicated] == pytest.approx([row["reward"] for row in shared], abs=2e-5)
    assert abs(shared[1]["reward"] - shared[0]["reward"]) > 2e-4
    external = train("external", *adapter, "eval.mode=external", f"eval.function={TASK}:files_in")
    assert [row["reward"] for row in external.evals()] == [1 if adapter else 5] * 2


@LONG
@pytest.mark.parametrize("lost", ["engine", "rank"])
def test_a_run_outlives_a_lost_process(train, monkeypatch, capsys, lost):
    steps, learn = [], FlowLearner.learn

    def kill_then_learn(*arguments):
        steps.append(arguments)
        if len(steps) == 2:
            (engines_under(os.getpid()) if lost == "engine" else rank_processes())[0].kill()
        if len(steps) == 4 and lost == "engine":  # Or the run may end before its replacement starts.
            wait_for(lambda: len(engines_under(os.getpid())) == 2)
        return learn(*arguments)

    monkeypatch.setattr(FlowLearner, "learn", kill_then_learn)
    run = train(
        "run",
        "rollout.engines=2" if lost == "engine" else "train.ranks=2",
        "checkpoint.every=1",
        "run.steps=4",
    )
    assert_exact(run)
    assert sorted(run.trained_groups()) == [f"{epoch}/{n}" for epoch in range(2) for n in range(4)]
    assert (
        "is being restarted" if lost == "engine" else "from its last checkpoint"
    ) in capsys.readouterr().err
