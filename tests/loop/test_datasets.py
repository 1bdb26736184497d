"""Whole runs on several datasets."""

import tomllib

import pytest
import tomli_w

import milepost
from milepost import InputError, RunError
from milepost.algorithms import Algorithm
from milepost.assembly import evaluate_model
from milepost.config import load_config
from tests.support.runs import PROMPTS, REWARDS, Finished, same_weights, write_config, write_lines

DATASETS = {
    "plain": {"weight": 3, "data": {"path": "prompts.jsonl"}},
    "other": {
        "data": {"path": "other.jsonl", "prompt_key": "ask", "chat_template_args": {"cue": "!"}},
        "task": {"reward": f"{REWARDS}:constant"},
    },
}


@pytest.fixture
def config(tiny, tmp_path):
    config = write_config(tmp_path, tiny, PROMPTS)
    write_lines(tmp_path / "other.jsonl", [{"ask": prompt, "completion": "yes"} for prompt in PROMPTS])
    settings = tomllib.loads(config.read_text()) | {"data": {}, "datasets": DATASETS}
    config.write_text(tomli_w.dumps(settings))
    return config


def test_each_has_its_share_its_settings_and_its_task_and_a_resume_is_exact(config, tmp_path):
    sets = f'eval.data={{ "other/a" = "{tmp_path}/other.jsonl", b = "{tmp_path}/prompts.jsonl" }}'
    run = Finished(milepost.train(config, [sets]))
    run.assert_exact()
    assert (run.column("dataset/plain/groups"), run.column("dataset/other/groups")) == ([3, 3], [1, 1])
    assert run.column("dataset/other/reward") == [0.5, 0.5] != run.column("dataset/plain/reward")
    assert [row["reward"] == 0.5 for row in run.evals()] == [True, False] * 2
    assert len(set(run.trained_groups())) == 8
    assert (
        len({(line["dataset"], line["tokens"][line["loss_mask"].index(1) - 1]) for line in run.samples()})
        == 2
    )

    broken = milepost.train(config, [f"run.dir={tmp_path / 'broken'}", "run.steps=1"]) / "config.toml"
    with pytest.raises(InputError, match=r"datasets\.other\.weight was 1\.0, and is now 2\.0"):
        milepost.train(broken, ["run.steps=2", "datasets.other.weight=2"])
    with pytest.raises(InputError, match=r"datasets\.plain\.data\.path is .*whose content differs"):
        milepost.train(
            broken,
            [
                "run.steps=2",
                f"datasets.plain.data.path={write_lines(tmp_path / 'x.jsonl', [{'prompt': 'x'}])}",
            ],
        )
    assert same_weights(Finished(milepost.train(broken, ["run.steps=2", "task.reward_timeout_s=9"])), run)


def test_every_update_has_each_dataset_and_a_replay_too(config, tmp_path, monkeypatch):
    inputs, dealt = Algorithm.inputs, []

    def watched(self, episodes, *rest):
        dealt.append({episode.example.dataset for episode in episodes})
        return inputs(self, episodes, *rest)

    monkeypatch.setattr(Algorithm, "inputs", watched)
    settings = ["datasets.plain.weight=1", "train.updates_per_step=2", "run.steps=1"]
    run = milepost.train(config, settings)
    milepost.train(config, [*settings, f"rollout.replay={run}", f"run.dir={tmp_path / 'replay'}"])
    assert dealt == [{"plain", "other"}] * 4


def test_one_whose_reward_always_fails_stops_the_run(config):
    with pytest.raises(RunError, match="The dataset other: All 32 episodes failed"):
        milepost.train(config, ["run.steps=9", f"datasets.other.task.reward={REWARDS}:broken"])


def test_an_evaluation_without_held_out_sets_measures_each(config):
    plain, other = evaluate_model(load_config(config))
    assert (plain.name, other.name, other.numbers["reward"]) == ("plain", "other", 0.5)


def test_demonstrations_are_mixed_too(config, tmp_path):
    write_lines(tmp_path / "prompts.jsonl", [{"prompt": prompt, "completion": "no"} for prompt in PROMPTS])
    settings = tomllib.loads(config.read_text())
    del settings["datasets"]["other"]["data"]["chat_template_args"]
    config.write_text(tomli_w.dumps(settings))
    run = Finished(
        milepost.train(config, ["algorithm.name=sft", "data.apply_chat_template=false", "run.steps=1"])
    )
    assert sorted(line["text"] for line in run.samples()) == ["no", "no", "no", "yes"]


def test_a_dataset_takes_the_limits_of_task_but_not_its_functions_beside_its_own():
    datasets = {"a": {"data": {"path": "a"}}, "b": {"data": {"path": "b"}, "task": {"agent": "m:f"}}}
    settings = {"model": {"path": "a/b"}, "task": {"reward": "math", "max_turns": 3}, "datasets": datasets}
    config = load_config(settings)
    assert [(task.reward, task.max_turns) for task in config.training_tasks] == [("math", 3), (None, 3)]
    assert load_config(config) == config
    assert load_config(settings, ["datasets.a.task.agent=m:f"]).training_tasks[0].reward is None


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        (["datasets.other.weight=0"], "must be a number from"),
        (["datasets.other.weight=true"], "must be a number from"),
        (["datasets.other.path=a"], "is not a setting. A dataset takes"),
        (["datasets.other.task.rewrd=a"], r"(?s)the dataset other of.*Did you mean task\.reward"),
        (["datasets.third.weight=1"], "The dataset third has no data"),
        (["datasets=[]"], "must hold 1 to 256 tables"),
        (["data.path=a.jsonl"], r"no effect beside \[datasets\]"),
        (["datasets.other.task.max_episode_tokens=4", "algorithm.name=dapo"], "differs between datasets"),
        (["datasets.other.task.reward=absent.py:f"], r"The dataset other: .*absent\.py"),
    ],
)
def test_a_mistake_is_named(config, overrides, complaint):
    with pytest.raises(InputError, match=complaint):
        milepost.train(config, overrides)
