"""Whole runs with teachers."""

import json
import tomllib
from contextlib import AsyncExitStack

import pytest
import tomli_w

import milepost
from milepost import InputError, RunError
from milepost.assembly import evaluate_model
from milepost.config import load_config
from milepost.config.distill import TEACHER_TOKEN_VARIABLE
from milepost.runtime.threads import LoopThread
from milepost.teachers import LocalTeacher
from tests.engines.http.served import TOKEN, served
from tests.support.models import save_model
from tests.support.runs import PROMPTS, REWARDS, Finished, same_weights, two_ranks, write_config, write_lines
from tests.support.scripted import save_chat_model


@pytest.fixture(scope="module")
def wise(tmp_path_factory):
    """Its head is padded less than the student's."""
    return save_model(tmp_path_factory.mktemp("wise"), "llama", seed=1, vocab_size=260)


@pytest.fixture
def config(tiny, wise, tmp_path):
    """With no task."""
    config = write_config(tmp_path, tiny, PROMPTS)
    settings = tomllib.loads(config.read_text())
    settings |= {"task": {}, "algorithm": {"name": "distill"}, "distill": {"teacher": str(wise)}}
    config.write_text(tomli_w.dumps(settings))
    return config


def held_out(tmp_path):
    rows = [{"prompt": f"held out {n}"} for n in range(32)]
    return [f"eval.data={write_lines(tmp_path / 'held.jsonl', rows)}", "eval.temperature=1"]


@pytest.mark.parametrize("over", [[], ["distill.over=union", "distill.top_k=64"]], ids=["sampled", "union"])
def test_held_out_divergence_falls_with_no_reward(config, tmp_path, over, capsys):
    run = Finished(milepost.train(config, ["run.steps=10", *over, *held_out(tmp_path)]))
    run.assert_exact()
    before, after = run.evals()
    assert after["teacher_kl"] < 0.7 * before["teacher_kl"]
    assert any(token >= 260 for reply in run.replies() for token in reply)
    assert "held-out held: teacher_kl" in capsys.readouterr().out
    (alone,) = evaluate_model(load_config(config, held_out(tmp_path)))
    assert alone.numbers["teacher_kl"] == before["teacher_kl"]


def test_each_example_has_the_teacher_that_it_names(config, tiny, wise, tmp_path):
    def divergence(*names):
        rows = [{"prompt": prompt, "by": name} for prompt, name in zip(PROMPTS, names, strict=True)]
        write_lines(tmp_path / "prompts.jsonl", rows)
        teachers = (f"distill.teacher={{ default = '{tiny}', wise = '{wise}' }}", "distill.teacher_key=by")
        folder = f"run.dir={tmp_path / '-'.join(map(str, names))}"
        (row,) = Finished(
            milepost.train(config, [*teachers, folder, "run.steps=1", "rollout.temperature=0.7"])
        ).metrics
        return row["teacher_kl"]

    assert divergence(None, "default", "", None) == 0
    halves = divergence("wise", None, "wise", None), divergence(None, "wise", None, "wise")
    assert min(halves) > 0
    assert sum(halves) == pytest.approx(divergence(*["wise"] * 4))
    with pytest.raises(InputError, match=r"prompts\.jsonl, line 3: its column 'by' holds 'wize'"):
        divergence("wise", "wise", "wize", "wise")
    with pytest.raises(InputError, match="No example names the teacher wise, and no row has a 'by'"):
        divergence(None, None, None, None)


def test_it_adds_to_a_reward_on_branching_episodes(play, tmp_path):
    teacher = f"distill.teacher={save_chat_model(tmp_path, family='llama')}"
    plain, once, twice = (
        play("run.steps=1", *settings, agent="branching").metrics[0]
        for settings in ([], [teacher], [teacher, "distill.coef=2"])
    )
    assert once["episode/branches_mean"] > 1
    assert twice["loss"] - once["loss"] == pytest.approx(once["loss"] - plain["loss"]) == once["teacher_kl"]


def test_a_run_that_loses_its_teacher_is_saved_and_resumes_exactly(config, tmp_path, monkeypatch):
    settings, score = (
        ["run.steps=3", "lora.rank=4", "distill.over=student", "distill.top_k=3"],
        LocalTeacher.score,
    )
    whole = Finished(milepost.train(config, [*settings, f"run.dir={tmp_path / 'whole'}"]))

    async def score_twice(*arguments, calls=iter(range(2))):  # noqa: B008
        if next(calls, None) is None:
            raise RunError("gone")
        return await score(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(LocalTeacher, "score", score_twice)
        with pytest.raises(RunError, match="gone"):
            milepost.train(config, settings)
    assert (tmp_path / "run/checkpoints/step-000002").exists()
    assert same_weights(Finished(milepost.train(config, settings)), whole)


def test_a_served_teacher_trains_as_a_local_one_and_a_silent_one_is_given_up_on(
    config, wise, tmp_path, monkeypatch
):
    monkeypatch.setenv(TEACHER_TOKEN_VARIABLE, TOKEN)
    settings, serving = ["distill.over=union", "run.steps=1"], AsyncExitStack()
    local = Finished(milepost.train(config, [*settings, f"run.dir={tmp_path / 'local'}"]))
    with LoopThread("teacher") as thread:
        server = thread.wait_for(serving.enter_async_context(served(wise)))
        try:
            settings.append(f"distill.teacher={server.url}")
            assert same_weights(Finished(milepost.train(config, settings)), local)
            thread.wait_for(server.engine.pause())
            with pytest.raises(RunError, match=r"within distill\.timeout_s\. It has not answered"):
                milepost.train(config, [*settings, "run.steps=2", "distill.timeout_s=3"])
        finally:
            thread.wait_for(serving.aclose())


def test_a_teacher_with_two_ids_swapped_is_refused_and_other_end_tokens_warn(config, tmp_path, capsys):
    other = save_model(tmp_path / "other", eos_token_id=7, vocab_size=300)
    milepost.train(config, [f"distill.teacher={other}", "distill.over=teacher", "run.steps=1"])
    assert "Add [7] to rollout.stop_token_ids" in capsys.readouterr().err
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match=r"2 ids differ: \d+ is 'b' to it, and 'a' to the student"):
        milepost.train(config, [f"distill.teacher={other}", f"run.dir={tmp_path / 'refused'}"])
    assert not (tmp_path / "refused").exists()


def test_a_teacher_on_transformers_modules_sees_the_images(config, tiny_sighted, wise):
    settings = [f"model.path={tiny_sighted}", f"data.path={REWARDS.with_stem('looking')}:rows", "run.steps=1"]
    settings += ["distill.over=union", "rollout.samples_per_prompt=1"]
    (row,) = Finished(milepost.train(config, [*settings, f"distill.teacher={tiny_sighted}"])).metrics
    assert abs(row["teacher_kl"]) < 1e-5
    assert row["train/loss_tokens"] > 4


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        (["rollout.top_p=0.9"], "could never learn an id that they cut off"),
        (["distill.top_k=4"], 'no effect while distill.over is "sampled"'),
        (["distill.teacher=http://a:secret@127.0.0.1:1"], "no key, password or query"),
        (["distill.teacher=http://127.0.0.1:1", "rollout.temperature=0.5"], "scores at temperature 1"),
        (["distill.teacher=./absent"], r"distill\.teacher: cannot use .*absent"),
        (["algorithm.name=sft"], r'\[distill\] has no effect under "sft"'),
        (["algorithm.name=grpo"], "task.reward is missing"),
        (["algorithm.clip_low=0.1"], 'no effect under "distill"'),
        (["eval.data=a.jsonl"], "needs sampling. Set it to 1"),
    ],
)
def test_a_mistake_is_named(config, overrides, complaint):
    with pytest.raises(InputError, match=complaint) as refusal:
        milepost.train(config, overrides)
    assert "secret@" not in str(refusal.value)


@pytest.mark.long
def test_ranks_agree_with_one(config, tmp_path, device):
    settings = ["distill.over=union", "train.lr=1e-5", f"model.device={device.type}"]
    one, two = (
        Finished(milepost.train(config, [*settings, *ranks, f"run.dir={tmp_path / str(len(ranks))}"]))
        for ranks in ([], [*two_ranks(device), "train.sequence_ranks=2"])
    )
    for name in ("teacher_kl", "grad_norm"):
        assert two.column(name) == pytest.approx(one.column(name), rel=1e-4)
