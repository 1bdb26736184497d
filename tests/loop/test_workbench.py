"""Loops of a user's own."""

import asyncio
import itertools
import os
import re
import runpy
import signal
from dataclasses import replace
from statistics import fmean, stdev

import pytest
import torch
from safetensors.torch import load_file

import milepost
from milepost import Example, InputError, RunError, Workbench
from milepost.data import example_at
from milepost.trainers.scoring import Tally
from tests.support.runs import PROMPTS, REPOSITORY, REWARDS, Finished, engines_under, write_config


@pytest.fixture
def config(tiny, tmp_path):
    return write_config(tmp_path, tiny, PROMPTS)


def grpo_step(bench, loss=None):
    """One call for each group, in the order in which `train` takes the prompts."""
    order = [example_at(4 * bench.steps + n, 4, seed=0)[1] for n in range(4)]
    for group in bench.sample([bench.examples[index] for index in order]):
        mean, spread = fmean(group.rewards), stdev(group.rewards) or 1
        bench.forward_backward(group.scored, [(reward - mean) / spread for reward in group.rewards], loss)
    metrics = bench.step({"own": 3, "step": -1})
    bench.sync()
    return metrics


def reinforce(tokens):
    return -tokens.advantages * tokens.logprobs


@pytest.mark.parametrize(
    ("loss", "settings"),
    [(None, []), (reinforce, []), pytest.param(reinforce, ["train.ranks=2"], marks=pytest.mark.long)],
)
def test_a_loop_written_by_hand_trains_as_train_does(config, plain, tmp_path, loss, settings):
    with Workbench(config, settings) as bench:
        rows = [grpo_step(bench, loss) for _ in range(2)]
        bench.save(tmp_path / "model")
    assert rows == Finished(tmp_path / "run").metrics
    assert [(row["step"], row["own"], row["logprob_gap/max"]) for row in rows] == [(1, 3, 0), (2, 3, 0)]
    for name in ("grad_norm", "train/loss_tokens", "logprob_gap/tokens"):
        assert [row[name] for row in rows] == pytest.approx(plain.column(name), rel=1e-4)
    torch.testing.assert_close(
        load_file(tmp_path / "model/model.safetensors"), plain.weights(), rtol=0, atol=2e-3
    )


def test_a_loop_that_fails_is_saved_and_resumes_exactly_even_in_a_notebook(config, tmp_path, device):
    def loop(folder, fail_at=None):
        with Workbench(
            config, [f"run.dir={tmp_path / folder}", "lora.rank=4", f"model.device={device.type}"]
        ) as bench:
            for step in range(bench.steps, 2):
                assert step != fail_at
                grpo_step(bench)
        return Finished(tmp_path / folder).metrics

    async def in_a_notebook():
        return loop("broken")

    with pytest.raises(AssertionError):
        loop("broken", fail_at=1)
    assert (tmp_path / "broken/checkpoints/step-000001").exists()
    assert asyncio.run(in_a_notebook()) == loop("whole")


def test_samples_come_from_the_last_sync_and_differ_when_asked_for_again(config, capsys):
    long = Example("new", [{"role": "user", "content": "longer than any prompt of the data " * 4}])
    with Workbench(config, ["algorithm.name=gspo"]) as bench:
        first, second = bench.sample([long, long])
        assert {e.text for e in first.episodes}.isdisjoint(e.text for e in second.episodes)
        assert max(episode.trace.sampled_tokens for episode in first.episodes) == 8
        bench.forward_backward(first.scored, first.rewards)
        bench.step()
        (stale,) = bench.sample([long])
        bench.sync()
        assert (stale.version, bench.sample([long])[0].version) == (0, 1)

        with pytest.raises(ValueError, match="8 episodes were given 1 advantages"):
            bench.forward_backward(stale.scored, [1.0])
        with pytest.raises(TypeError, match="takes episodes"):
            bench.forward_backward([stale], [1.0])
        with pytest.raises(milepost.RunError, match="loss returned a tensor of"):
            bench.forward_backward(stale.scored, stale.rewards, lambda tokens: tokens.logprobs.sum())
        with pytest.raises(InputError, match="fills the context"):
            bench.sample([Example("huge", [{"role": "user", "content": "x" * 600}])])
        bench.forward_backward(stale.scored, stale.rewards)
        metrics = bench.step()
        assert (metrics["logprob_gap/tokens"], metrics["correction/weight"] != 1) == (0, True)
        with pytest.raises(InputError, match=r"Raise run\.steps"):
            bench.step()
    assert "does not read: algorithm.name" in capsys.readouterr().err


def test_a_reward_that_always_fails_is_not_passed_over(config):
    with (
        Workbench(config, [f"task.reward={REWARDS}:broken"]) as bench,
        pytest.raises(milepost.RunError, match="All 32 episodes failed"),
    ):
        bench.sample(bench.examples)


def test_a_pass_that_fails_part_way_leaves_no_gradient_behind(config, plain, monkeypatch):
    backward, passes = Tally.backward, itertools.count()

    def third_fails(*arguments):
        if next(passes) == 2:
            raise MemoryError
        backward(*arguments)

    monkeypatch.setattr(Tally, "backward", third_fails)
    with Workbench(config, ["train.tokens_per_microbatch=32"]) as bench:
        (group,) = bench.sample([replace(bench.examples[0], id="other")])
        with pytest.raises(MemoryError):
            bench.forward_backward(group.scored, [1.0] * 8)
        assert grpo_step(bench)["grad_norm"] == pytest.approx(plain.column("grad_norm")[0], rel=1e-4)


def test_the_weights_of_a_step_that_failed_part_way_are_never_saved(config, tmp_path, monkeypatch):
    def fail(*_):
        raise RunError("the disk has gone")

    monkeypatch.setattr("milepost.trainers.streaming.ring.Ring._write", fail)
    with Workbench(config, ["train.optimizer_state=host"]) as bench:
        with pytest.raises(RunError, match="the disk has gone"):
            grpo_step(bench)
        with pytest.raises(RunError, match="only some of the weights"):
            bench.save(tmp_path / "half")


def test_sigterm_saves_and_the_folder_is_no_other_drivers(config, plain):
    def terminated():
        with Workbench(config) as bench:
            grpo_step(bench)
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        terminated()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with pytest.raises(InputError, match="holds a run of a Workbench"):
        milepost.train(config)
    with (
        pytest.raises(InputError, match="holds a run of `milepost train`"),
        Workbench(plain.path / "config.toml", ["run.steps=9"]),
    ):
        pass
    with pytest.raises(RuntimeError, match="only inside its `with` block"):
        Workbench(config).sync()


@pytest.mark.long
def test_an_engine_that_dies_between_a_step_and_its_sync_gets_the_trainers_weights(config):
    with Workbench(config, ["weights.transport=broadcast"]) as bench:
        grpo_step(bench)
        bench.step()
        engines_under(os.getpid())[0].kill()
        assert bench.sample(bench.examples[:1])[0].version == 2


@pytest.mark.long
def test_the_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(REPOSITORY / "examples/custom_loop.py"))
    rewards = Finished(tmp_path / "runs/custom").column("reward/mean")
    print(rewards)
    assert fmean(rewards[-5:]) > fmean(rewards[:3]) + 0.2


def test_the_manual_shows_the_example_as_it_is():
    (shown,) = re.findall(
        r"```python\n(import random.*?)```", (REPOSITORY / "docs/api.md").read_text(), re.DOTALL
    )
    assert (REPOSITORY / "examples/custom_loop.py").read_text().endswith(shown)
