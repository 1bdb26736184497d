"""Each diagnosis on a real run that is made to have its fault. The quick start's test has the healthy run."""

import re
import time

import pytest

import milepost
from milepost.config import load_config
from milepost.config.keys import KEYS
from milepost.observe.diagnoses import Diagnoses
from milepost.observe.traits import Traits
from milepost.schedule.learner import Learner
from tests.support.runs import PROMPTS, REWARDS, Finished, write_config
from tests.support.scripted import save_chat_model, scripted

ANY = load_config({"model": {"path": "any"}, "data": {"path": "any"}, "task": {"reward": "math"}})


@pytest.fixture
def diagnose(tiny, tmp_path, capsys):
    """Gives what was diagnosed, by name, once it has checked that the terminal said the same."""

    def diagnose(*settings, folder="run"):
        settings = ["run.steps=5", "rollout.prompts_per_step=2", f"run.dir={tmp_path / folder}", *settings]
        rows = Finished(milepost.train(write_config(tmp_path, tiny, PROMPTS), settings)).diagnoses()
        said = re.findall(r"^diagnosis: step (\d+): (.*)", capsys.readouterr().err, re.MULTILINE)
        assert said == [(str(row["step"]), row["text"]) for row in rows if row["text"]]
        for _, text in said:
            named = re.findall(r"\b[a-z]+\.[a-z_]+", text)
            assert named
            assert set(named) <= set(KEYS)
        return {row["name"]: row["text"] for row in rows if row["text"]}

    return diagnose


def truncating(shares, first_step=1):
    return [
        {"step": step, "reward/mean": None, "reply/truncated": share}
        for step, share in enumerate(shares, first_step)
    ]


@pytest.mark.parametrize(
    ("shares", "told"),
    [([0.95] * 20, [5]), ([0.75] * 20, [15]), ([0.8 - 0.03 * step for step in range(20)], [])],
    ids=["nearly all", "most, lastingly", "most, but ever fewer"],
)
def test_a_young_run_has_time_to_learn_to_be_brief(shares, told):
    diagnoses = Diagnoses(ANY, Traits(is_exact=True), [], [])
    assert [row["step"] for row in truncating(shares) for _ in diagnoses.after(row)] == told


def test_truncated_replies_name_the_limit_that_cut_them(diagnose):
    assert "Raise rollout.max_new_tokens" in diagnose()["truncated"]
    assert "Raise task.max_episode_tokens" in diagnose("task.max_episode_tokens=4", folder="few")["truncated"]


def test_an_agent_that_fails_before_any_reply_is_not_called_truncated(diagnose, tmp_path):
    model, agent = save_chat_model(tmp_path / "chat"), f"{REWARDS.with_stem('agents')}:mostly_crashes"
    with scripted(lambda *_: "a"):
        assert diagnose(f"model.path={model}", f"task.agent={agent}").keys() - {"equal_rewards"} == {
            "failing_rewards"
        }


def test_several_adapters_are_not_told_to_add_what_they_cannot_have():
    row = {"reward/mean": None, "time/step": 1.0, "time/rollout_idle_share": 0.9}
    for part, refused in [("time/rollout", "rollout.engines"), ("time/train", "train.ranks")]:
        for shares in (False, True):
            rows = [row | {part: 0.9}] * 5
            (finding,) = Diagnoses(ANY, Traits(True, shares_its_process=shares), rows, []).after(rows[0])
            assert (refused in finding.text) != shares


def test_a_run_with_no_fault_has_no_diagnosis(diagnose, tmp_path):
    with scripted(lambda _, seed: "abcd"[: seed % 5]):
        assert diagnose(f"model.path={save_chat_model(tmp_path / 'chat')}") == {}


@pytest.mark.parametrize("algorithm", ["grpo", "reinforce++"])
def test_equal_rewards(diagnose, algorithm):
    found = diagnose(f"task.reward={REWARDS}:constant", f"algorithm.name={algorithm}")
    assert "All rewards are equal" in found["equal_rewards"]


def test_flat_groups_are_no_fault_where_groups_are_compared_with_each_other(diagnose):
    assert "equal_rewards" not in diagnose("algorithm.name=reinforce++", "rollout.samples_per_prompt=1")


def test_failing_rewards(diagnose):
    assert "50% of the episodes" in diagnose(f"task.reward={REWARDS}:fails_on_odd_samples")["failing_rewards"]


def test_collapsing_entropy(diagnose):
    settings = ["run.steps=40", "train.lr=0.1", f"task.reward={REWARDS}:repeats", "rollout.max_new_tokens=4"]
    assert "algorithm.entropy_coef" in diagnose(*settings)["collapsing_entropy"]


def test_a_growing_gap(diagnose):
    settings = ["run.steps=15", "train.lr=0.1", "train.warmup_steps=200", "train.updates_per_step=2"]
    text = diagnose(*settings, f"task.reward={REWARDS}:varied")["growing_gap"]
    assert "is growing" in text
    assert "lower train.updates_per_step" in text


def test_a_gap_that_is_wide_from_the_start(diagnose):
    settings = ["train.lr=0.1", "train.updates_per_step=2", f"task.reward={REWARDS}:varied"]
    assert "is wide" in diagnose(*settings)["growing_gap"]


def test_a_cold_cache(diagnose):
    assert (
        "rollout.max_running_requests"
        in diagnose("rollout.max_running_requests=1", "rollout.max_new_tokens=2")["cold_cache"]
    )


@pytest.mark.integration
def test_rollout_as_the_bottleneck(diagnose):
    found = diagnose(
        f"task.reward={REWARDS}:slow", "rollout.samples_per_prompt=2", "rollout.max_new_tokens=2"
    )
    assert "waiting for its reward. Raise task.reward_workers" in found["slow_rollout"]
    assert "slow_training" not in found


@pytest.mark.integration
@pytest.mark.parametrize("staleness", [0, 1])
def test_training_as_the_bottleneck(diagnose, monkeypatch, staleness):
    learn = Learner.learn
    monkeypatch.setattr(Learner, "learn", lambda *arguments: time.sleep(1.5) or learn(*arguments))
    found = diagnose(
        f"schedule.max_staleness={staleness}", "rollout.samples_per_prompt=2", "rollout.max_new_tokens=2"
    )
    assert "Raise train.ranks" in found["slow_training"]
    assert "slow_rollout" not in found


def test_a_symptom_is_told_once_until_it_has_gone_wherever_the_run_is_resumed():
    shares = [0] * 4 + [1] * 5 + [0] * 3 + [1] * 3 + [0] * 10 + [1] * 3  # The first lull is too short.
    rows = truncating(shares, first_step=101)
    for resumed in range(len(rows)):
        found = []
        for step, row in enumerate(rows, 1):
            if step in (1, resumed + 1):
                diagnoses = Diagnoses(ANY, Traits(is_exact=True), rows[: step - 1], found)
            found += [{"step": step, **finding._asdict()} for finding in diagnoses.after(row)]
        assert [(row["step"], bool(row["text"])) for row in found] == [(7, True), (22, False), (28, True)]
