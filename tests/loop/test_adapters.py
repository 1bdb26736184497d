"""Whole runs that train several adapters at once."""

import tomllib

import pytest
import tomli_w

import milepost
from milepost import InputError, RunError
from milepost.config import load_config, load_runs
from milepost.engines.native.runner import Runner
from tests.support.runs import PROMPTS, REWARDS, Finished, same_weights, write_config, write_lines

ADAPTERS = {
    "letters": {},
    "other": {
        "run": {"seed": 1, "steps": 3},
        "data": {"path": "other.jsonl"},
        "task": {"reward": f"{REWARDS}:varied"},
        "rollout": {"temperature": 0.7, "max_new_tokens": 12},
        "algorithm": {"name": "ppo", "kl_coef": 0.1},
        "train": {"lr": 3e-3},
    },
}


def write_adapters(folder, model, adapters=ADAPTERS):
    config = write_config(folder, model, PROMPTS)
    write_lines(folder / "other.jsonl", [{"prompt": f"{prompt}?"} for prompt in PROMPTS])
    settings = tomllib.loads(config.read_text()) | {"lora": {"rank": 4}, "adapters": adapters}
    config.write_text(tomli_w.dumps(settings))
    return config


def assert_as_alone(folder, tmp_path):
    together = Finished(folder)
    alone = Finished(milepost.train(folder / "config.toml", [f"run.dir={tmp_path / 'alone' / folder.name}"]))
    assert together.column("grad_norm") == alone.column("grad_norm")
    assert same_weights(together, alone)
    assert all(weight.any() for weight in together.weights().values())


def test_adapters_that_share_passes_end_as_each_does_alone(tiny, tmp_path, device, monkeypatch):
    run, mixed = Runner.run, []

    def watched(self, batch, unread):
        mixed.append(len({chunk.sequence.adapter for chunk in batch.chunks}) > 1)
        return run(self, batch, unread)

    monkeypatch.setattr(Runner, "run", watched)
    folder = milepost.train(write_adapters(tmp_path, tiny), [f"model.device={device.type}"])
    assert any(mixed)
    for name in ADAPTERS:
        Finished(folder / name).assert_exact()
        assert_as_alone(folder / name, tmp_path)


def test_one_that_fails_stops_the_rest_and_all_resume(tiny, tmp_path):
    written = {"algorithm": {"name": "sft"}, "data": {"path": "written.jsonl", "apply_chat_template": False}}
    write_lines(tmp_path / "written.jsonl", [{"prompt": p, "completion": "yes"} for p in PROMPTS])
    reward = tmp_path / "reward.py"
    reward.write_text("def reward(episode):\n    return 1 / 0\n")
    adapters = {"letters": {}, "written": written, "broken": {"task": {"reward": "reward.py:reward"}}}
    config = write_adapters(tmp_path, tiny, adapters)
    with pytest.raises(RunError, match=r"(?s)The adapter broken: .*ZeroDivisionError"):
        milepost.train(config, ["run.steps=1000"])
    reward.write_text("def reward(episode):\n    return len(episode.text)\n")
    done = [len(path.read_text().splitlines()) for path in tmp_path.glob("run/*/metrics.jsonl")]
    assert max(done, default=0) < 1000
    folder = milepost.train(config, [f"run.steps={max(done, default=0) + 2}"])
    for name in ("letters", "written"):
        assert_as_alone(folder / name, tmp_path)


def test_an_override_wins_over_the_file_and_an_adapters_own_over_the_rest(tiny, tmp_path):
    config = write_adapters(tmp_path, tiny)

    def rates(*overrides):
        return [each.train.lr for each in load_runs(config, overrides).values()]

    assert rates() == [1e-2, 3e-3]
    assert rates("train.lr=1.0") == [1, 1]
    assert rates("adapters.letters.train.lr=2.0", "train.lr=1.0") == [2, 1]
    assert load_runs(config)["other"].data.path == tmp_path / "other.jsonl"
    with pytest.raises(InputError, match=r"one adapter's own config, such as .*letters/config\.toml"):
        load_config(config)


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("adapters.other.lora.rank=8", "is the same for all adapters"),
        ("adapters.other.train.lrr=1", r"(?s)the adapter other of .*Did you mean train\.lr"),
        ("adapters.otter.run.seed=1", "There is no adapter otter. The file has letters, other"),
        ("adapters.Other.run.seed=1", "needs a name of up to 64 small letters"),
        ("adapters.train.lr=1", "adapters.train is no adapter"),
        ("adapters=3", "must hold 1 to 64 tables"),
        ("train.ranks=2", r"train\.ranks cannot be used with \[adapters\]"),
        ("adapters.other.data.path=absent.jsonl", r"The adapter other: .*absent\.jsonl"),
    ],
)
def test_what_cannot_be_shared_is_named_before_anything_is_written(tiny, tmp_path, override, complaint):
    with pytest.raises(InputError, match=complaint):
        milepost.train(write_adapters(tmp_path, tiny), [override])
    assert not (tmp_path / "run").exists()
