"""Whole runs of each algorithm, and of users' own."""

import pytest

import milepost
from milepost import InputError, RunError
from tests.support.runs import REWARDS, Finished, same_weights

OWN = REWARDS.with_stem("own_algorithms")


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm.name=dapo", "algorithm.length_penalty=0.05"],  # Nearly every reply here is cut short.
        ["algorithm.name=dr_grpo"],
        ["algorithm.name=rloo", "algorithm.kl_coef=0.001"],
        [
            "algorithm.name=reinforce++",
            "algorithm.kl_coef=0.001",
            "rollout.samples_per_prompt=1",
            "rollout.prompts_per_step=32",
        ],
        ["algorithm.name=ppo", "train.updates_per_step=2", "algorithm.critic_lr=1e-3"],
        ["algorithm.name=gspo", "train.updates_per_step=2"],
        ["algorithm.name=cispo", "train.updates_per_step=2"],
    ],
    ids=lambda settings: settings[0],
)
def test_each_algorithm_raises_the_reward(train, settings):
    run = train("run.steps=12", "checkpoint.keep=0", *settings)
    first, *_, last = run.column("reward/mean_unfiltered")
    assert last > first + 0.3
    assert set(run.column("logprob_gap/max")) == {0.0}


def test_dapo_replaces_flat_groups_unless_told_not_to(train):
    settings = ("algorithm.name=dapo", f"task.reward={REWARDS}:flat_on_odd_prompts", "run.steps=1")
    runs = train(*settings), train(*settings, "schedule.replace_flat_groups=false")
    assert [run.column("reward/flat_groups") for run in runs] == [[0], [0.5]]


def test_an_entropy_bonus_raises_the_entropy(train):
    entropies = train(f"task.reward={REWARDS}:constant", "algorithm.entropy_coef=1", "train.lr=1e-3").column(
        "entropy"
    )
    assert entropies[1] > entropies[0]


def test_a_saved_config_takes_another_name(train, plain, tmp_path):
    again = milepost.train(plain.path / "config.toml", [f"run.dir={tmp_path}", "algorithm.name=dr_grpo"])
    assert same_weights(Finished(again), train("algorithm.name=dr_grpo"))
    assert not same_weights(Finished(again), plain)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.integration)])
def test_a_users_loss_sees_whole_episodes_however_they_are_cut(play, ranks):
    settings = ("algorithm.name=gspo", "train.updates_per_step=2", "run.steps=1", "train.lr=1e-5")
    (ours,) = play(*settings, agent="branching").metrics
    cut = (f"train.ranks={ranks}", "train.tokens_per_microbatch=16")
    (theirs,) = play(*settings, *cut, f"algorithm.loss={OWN}:gspo", agent="branching").metrics
    assert theirs["train/computed_tokens"] > ours["train/computed_tokens"]
    assert 0 < ours["clip_rate"] < 0.5
    assert (theirs["loss"], theirs["grad_norm"]) == pytest.approx(
        (ours["loss"], ours["grad_norm"]), rel=1e-4, abs=1e-6
    )


def test_a_users_advantage_sees_only_scored_episodes_and_is_what_is_saved(train):
    run = train(
        f"algorithm.advantage={OWN}:best_of_group",
        f"task.reward={REWARDS}:fails_on_odd_samples",
        "run.steps=1",
    )
    assert {(line["reward"] is None, line["advantage"]) for line in run.samples()} == {
        (True, None),
        (False, 0.5),
        (False, -0.5),
    }


@pytest.mark.parametrize(
    ("key", "function", "error", "complaint"),
    [
        ("loss", "absent", InputError, "cannot be loaded"),
        ("loss", "averaged", RunError, r"a tensor of \[\] for 8 tokens"),
        ("loss", "detached", RunError, "without a gradient"),
        ("loss", "raises", RunError, "(?s)own_algorithms.py.*nothing"),
        ("advantage", "flattened", RunError, "Return a list for each group"),
        ("advantage", "by_place", RunError, "a dict is no list"),
        ("advantage", "awaited", InputError, "is async"),
        ("advantage", "not_finite", RunError, "and got nan"),
    ],
)
def test_a_users_mistake_is_named(train, key, function, error, complaint):
    with pytest.raises(error, match=complaint):
        train(f"algorithm.{key}={OWN}:{function}")
