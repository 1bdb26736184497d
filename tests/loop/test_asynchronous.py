"""Whole runs in which rollout and training overlap, and the buffer's policies."""

import itertools
import threading

import pytest

import milepost
from milepost.engines.native import NativeEngine
from milepost.schedule.learner import Learner
from tests.support.runs import REWARDS, Finished, same_weights

PROMPTS = [f"prompt {n}" for n in range(20)]
EPOCH = sorted(f"0/{n}" for n in range(20))
LONG_TAIL = ["rollout.max_new_tokens=300", f"rollout.stop_token_ids={list(range(200, 206))}"]


def staleness_in_samples(run):
    return [
        step - 1 - min(version for line in run.samples(step) for version in line["versions"] if version >= 0)
        for step in run.column("step")
    ]


def test_a_random_model_learns_from_stale_samples(train, device):
    run = train("run.steps=30", "schedule.max_staleness=2", "train.lr=5e-3", f"model.device={device.type}")
    assert run.column("reward/mean")[0] < 0.2 < 0.8 < run.column("reward/mean")[-1]
    assert run.column("staleness/max") == staleness_in_samples(run)
    assert max(run.column("staleness/max")) == 2
    assert max(run.column("correction/beyond_limit")) > 0
    assert set(run.column("logprob_gap/max")) <= {0.0, None}


def test_rollout_goes_on_while_the_trainer_works(train, monkeypatch):
    training, sampled_meanwhile = threading.Event(), threading.Event()
    learn, step = Learner.learn, NativeEngine._step

    def learn_once_the_engine_has_sampled(learner, *arguments):
        training.set()
        assert sampled_meanwhile.wait(60)
        return learn(learner, *arguments)

    monkeypatch.setattr(Learner, "learn", learn_once_the_engine_has_sampled)
    monkeypatch.setattr(
        NativeEngine, "_step", lambda e: (step(e), training.is_set() and sampled_meanwhile.set())
    )
    run = train("run.steps=4", "schedule.max_staleness=3", "rollout.max_running_requests=8", *LONG_TAIL)
    assert run.metrics[0]["queue/running"] > 0
    assert 4 < run.metrics[0]["time/concurrency"] <= 8


@pytest.mark.parametrize("kv_on_update", ["recompute", "keep"])
def test_weights_change_under_running_requests(train, device, kv_on_update, monkeypatch):
    replies, generate = [], NativeEngine.generate

    async def recorded(engine, request):
        replies.append(await generate(engine, request))
        return replies[-1]

    monkeypatch.setattr(NativeEngine, "generate", recorded)
    run = train(
        "run.steps=6",
        "schedule.max_staleness=3",
        "rollout.max_running_requests=24",
        f"rollout.kv_on_update={kv_on_update}",
        f"model.device={device.type}",
        f"task.reward={REWARDS}:varied",
        "train.lr=1e-3",
        *LONG_TAIL,
    )
    mixed = [reply.sampled for reply in replies if reply.sampled.versions[0] < reply.sampled.versions[-1]]
    assert {(s.context_versions[-1] == s.versions[-1]) for s in mixed} == {kv_on_update == "recompute"}
    assert sum(run.column("train/loss_tokens")) == sum(len(reply.tokens) for reply in replies)
    assert set(run.column("logprob_gap/max")) - {None} == {0.0}


def test_slow_prompts_are_trained_once_each_and_none_beyond_the_limit(train):
    run = train(
        "run.steps=5",
        "schedule.max_staleness=1",
        f"task.reward={REWARDS}:slow_on_odd_prompts",
        prompts=PROMPTS,
    )
    assert sorted(run.trained_groups()) == EPOCH
    assert max(staleness_in_samples(run)) == 1
    assert not any(run.column("buffer/stale") + run.column("buffer/discarded"))


@pytest.mark.parametrize(("on_stale", "attempts"), [("retry", 1), ("discard", 0)])
def test_a_group_that_is_not_waited_for_is_sampled_again_or_dropped(train, tmp_path, on_stale, attempts):
    run = train(
        "run.steps=5",
        "schedule.max_staleness=1",
        f"schedule.on_stale={on_stale}",
        f"task.reward={REWARDS}:as_the_prompt_says",
        f"run.dir={tmp_path}",
        prompts=[*PROMPTS[:4], f"wait for step 3 of {tmp_path}", *PROMPTS[5:]],  # The first in the order.
    )
    slow = [group for group in run.trained_groups() if group.startswith("0/4")]
    assert len(slow) == attempts
    assert "0/4" not in slow
    assert sum(run.column("buffer/stale")) >= 1
    assert max(staleness_in_samples(run)) <= 1


def test_the_correction_changes_nothing_on_policy(train, plain):
    assert set(plain.column("correction/weight")) == {1.0}
    assert all(same_weights(train(f"algorithm.correction={name}"), plain) for name in ("none", "mask"))


def test_each_correction_acts_on_stale_tokens_at_the_configured_limit(train):
    def stale_step(*settings):
        row = train("schedule.max_staleness=1", *(f"algorithm.{setting}" for setting in settings)).metrics[1]
        assert row["staleness/max"] == 1
        return row

    tight = "correction_limit=1.01"
    assert stale_step(tight)["correction/weight"] < stale_step()["correction/weight"] != 1
    assert stale_step("correction=none")["correction/weight"] == 1
    strict, usual = stale_step("correction=mask", tight), stale_step("correction=mask")
    assert strict["train/loss_tokens"] < usual["train/loss_tokens"] < usual["reply/tokens"]


def test_the_filter_replaces_flat_groups_with_the_next_prompts(train):
    reward = f"task.reward={REWARDS}:flat_on_odd_prompts"
    unfiltered = train(reward, "run.steps=5", prompts=PROMPTS)
    run = train(reward, "schedule.replace_flat_groups=true", prompts=PROMPTS)
    order = unfiltered.trained_groups()
    assert run.trained_groups() == [group for group in order if int(group[2:]) % 2 == 0][:8]
    assert sum(run.column("buffer/discarded")) == order.index(run.trained_groups()[-1]) + 1 - 8
    assert run.column("reward/flat_groups") == [0, 0]
    assert run.column("reward/mean_unfiltered") != run.column("reward/mean")
    run.assert_exact()


def test_the_filter_does_not_hide_a_failing_reward(train, capsys):
    reward = f"task.reward={REWARDS}:as_the_prompt_says"
    run = train(reward, "schedule.replace_flat_groups=true", prompts=["fail", *PROMPTS[:3]])
    assert sum(run.column("reward/failed")) == sum(run.column("reward/unscored")) >= 16
    assert "the judge is away" in capsys.readouterr().err


def test_a_filter_that_never_fills_a_batch_stops_the_run_and_shows_why(train):
    explanation = r"(?s)refused 12 groups.*rewards: 0\.5 \(100%\).*truncated: \d+%.*prompt: '.+reply: ."
    with pytest.raises(milepost.RunError, match=explanation):
        train(
            f"task.reward={REWARDS}:constant",
            "schedule.replace_flat_groups=true",
            "schedule.max_refused_groups=12",
        )


BUFFERS = """
from milepost import Buffer

class SecondTry(Buffer):
    def judge(self, group, staleness):
        return "keep" if group.attempt else "retry"

class Broken(Buffer):
    def judge(self, group, staleness):
        return 1 / 0

class Demanding(Buffer):
    def __init__(self):
        pass

class Unrelated:
    pass
"""


@pytest.fixture
def buffers(tmp_path):
    (tmp_path / "buffers.py").write_text(BUFFERS)
    return f"schedule.buffer={tmp_path / 'buffers.py'}"


def test_a_users_buffer_decides_and_a_retry_draws_new_samples(train, plain, buffers):
    run = train(f"{buffers}:SecondTry", "run.steps=1")
    assert run.trained_groups() == [f"{group}~1" for group in plain.trained_groups()[:4]]
    assert run.column("buffer/retried") == [4]
    assert not any(reply in plain.replies() for reply in run.replies())


def test_a_users_buffer_that_raises_stops_the_run_with_its_error(train, buffers):
    with pytest.raises(milepost.RunError, match=r"(?s)Broken.judge failed.*buffers.py.*ZeroDivisionError"):
        train(f"{buffers}:Broken")


@pytest.mark.parametrize(
    ("name", "complaint"), [("Unrelated", "subclass"), ("Demanding", "TypeError"), ("Secondtry", "SecondTry")]
)
def test_an_unusable_buffer_is_refused(train, buffers, name, complaint):
    with pytest.raises(milepost.InputError, match=f"(?s)schedule.buffer.*{complaint}"):
        train(f"{buffers}:{name}")


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_failure_in_a_rollout_ends_the_run_with_that_error_and_keeps_its_work(
    config, monkeypatch, staleness
):
    calls, generate = itertools.count(), NativeEngine.generate

    def failing_in_the_fourth_step(engine, request):
        if next(calls) == 3 * 32:
            raise LookupError("the original error")
        return generate(engine, request)

    monkeypatch.setattr(NativeEngine, "generate", failing_in_the_fourth_step)
    overrides = ["run.steps=6", f"schedule.max_staleness={staleness}"]
    with pytest.raises(LookupError, match="the original error"):
        milepost.train(config, overrides)
    before = Finished(config.parent / "run")
    run = Finished(milepost.train(config, overrides))
    assert run.metrics[: len(before.metrics)] == before.metrics != []
    assert sorted(run.trained_groups()) == sorted(f"0/{n}" for n in range(24))
