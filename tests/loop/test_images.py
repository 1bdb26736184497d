"""Whole runs with images."""

import shutil
import tomllib

import pytest
import tomli_w
import torch
from safetensors.torch import load_file, save_file

import milepost
from milepost import InputError
from milepost.config import ModelConfig
from milepost.verification import verify
from tests.support.runs import REWARDS, Finished, same_weights, write_config, write_lines
from tests.support.sighted import painted

TASK = REWARDS.with_stem("looking")


@pytest.fixture(scope="module")
def train(tiny_sighted, tmp_path_factory):
    def train(*overrides, model=tiny_sighted, task=None):
        config = write_config(tmp_path_factory.mktemp("run"), model, [])
        settings = tomllib.loads(config.read_text())
        settings["data"]["path"] = f"{TASK}:rows"
        settings["task"] = task or {"reward": f"{TASK}:reward", "reward_workers": 1}
        settings["rollout"] |= {"prompts_per_step": 2, "max_new_tokens": 3, "max_context_tokens": 256}
        config.write_text(tomli_w.dumps(settings))
        return Finished(milepost.train(config, ["train.lr=1e-3", *overrides]))

    return train


def assert_close(run):
    assert run.column("logprob_gap/tokens") == run.column("reply/tokens")
    assert max(run.column("logprob_gap/max")) < 1e-3
    assert max(run.column("grad_norm")) > 0


def test_a_model_learns_what_only_the_image_tells_and_exports_its_tower(train, tiny_sighted, device, capsys):
    run = train(
        "run.steps=24",
        "train.lr=1e-2",
        "rollout.samples_per_prompt=32",
        "rollout.max_new_tokens=1",
        f"model.device={device.type}",
    )
    assert sum(run.column("reward/mean")[-3:]) / 3 > 0.75  # It is 0.5 for any model that ignores them.
    assert_close(run)
    assert "images from 'image' in 2 of them" in "".join(capsys.readouterr())
    before, after = load_file(tiny_sighted / "model.safetensors"), run.weights()
    assert {("visual" in name, torch.equal(before[name], after[name])) for name in before} == {
        (True, True),
        (False, False),
    }
    report = verify(ModelConfig(path=str(run.path / "final"), device="cpu"))
    assert {outcome.check: outcome.status for outcome in report.outcomes}["images"] == "pass"


def test_an_agent_sends_images_in_every_dialect_and_its_run_replays(train):
    run = train("rollout.samples_per_prompt=2", task={"agent": f"{TASK}:every_dialect"})
    assert_close(run)
    assert set(run.column("reward/unscored")) == {0}
    assert max(sum(len(span.get("images", ())) for span in line["spans"]) for line in run.samples()) == 3
    assert len(list((run.path / "images").iterdir())) == 3

    def replay():
        return train(f"rollout.replay={run.path}", task={"agent": f"{TASK}:every_dialect"})

    assert same_weights(run, replay())
    next((run.path / "images").iterdir()).write_bytes(painted("pink"))
    with pytest.raises(InputError, match="has changed"):
        replay()


def test_saving_images_can_be_turned_off_and_a_replay_then_says_so(train):
    run = train("run.save_images=false", "run.steps=1")
    with pytest.raises(InputError, match=r"run\.save_images"):
        train(f"rollout.replay={run.path}", "run.steps=1")


def test_a_run_does_not_resume_on_other_images_under_the_same_names(tiny_sighted, tmp_path):
    config = write_config(tmp_path, tiny_sighted, [])
    write_lines(tmp_path / "prompts.jsonl", [{"prompt": "?", "image": "a.png"}])
    (tmp_path / "a.png").write_bytes(painted("red"))
    milepost.train(config, ["run.steps=1", "rollout.prompts_per_step=1"])
    (tmp_path / "a.png").write_bytes(painted("blue"))
    with pytest.raises(InputError, match="data"):
        milepost.train(config, ["rollout.prompts_per_step=1"])


@pytest.mark.parametrize("file", ["model.safetensors", "preprocessor_config.json"])
def test_a_run_does_not_resume_with_another_tower_or_processor(train, tiny_sighted, tmp_path, file):
    run = train("run.steps=1", model=(model := shutil.copytree(tiny_sighted, tmp_path / "model")))
    if file == "model.safetensors":
        save_file({name: w + ("visual" in name) for name, w in load_file(model / file).items()}, model / file)
    else:
        (model / file).write_text((model / file).read_text().replace("16384", "8192"))
    with pytest.raises(InputError, match=r"model\.path"):
        milepost.train(run.path / "config.toml", ["run.steps=2"])


@pytest.mark.parametrize(
    ("row", "sign"),
    [
        ({"prompt": "In <image 1>?"}, "its prompt has <image 1>"),
        (
            {"prompt": "?", "answer": 1, "extra_info": {"figure": ["a.png"]}},
            "'extra_info.figure' seems to hold one",
        ),
    ],
)
def test_a_held_out_row_that_has_lost_its_image_is_refused(train, tmp_path, row, sign):
    held_out = write_lines(tmp_path / "held_out.jsonl", [{"answer": 1} | row])
    with pytest.raises(InputError, match=f"held_out.jsonl, line 1: .* though {sign}"):
        train(f"eval.data={held_out}")


def test_a_model_of_text_refuses_images_by_their_row(train, tiny):
    with pytest.raises(InputError, match="row 1: the model takes no images"):
        train(model=tiny)


@pytest.mark.integration
@pytest.mark.long
def test_ranks_and_an_engine_process_take_images(train):
    one = train("checkpoint.keep=0")
    two = train("train.ranks=2", f"rollout.replay={one.path}")
    assert two.column("grad_norm") == pytest.approx(one.column("grad_norm"), rel=1e-4)
    run = train("train.ranks=2", "schedule.max_staleness=1", "run.steps=3", "model.precision=bf16")
    assert max(gap for gap in run.column("logprob_gap/max") if gap is not None) < 0.2
