import itertools
import shutil
from types import SimpleNamespace

import pytest

import milepost
from milepost.schedule import stopwatch
from tests.support.runs import PROMPTS, REWARDS, Finished, write_config, write_lines
from tests.support.scripted import save_chat_model


def kinds(lane):
    return [kind for kind, *_ in lane["stretches"]]


def test_an_agent_waits_for_tools_whenever_none_of_its_requests_is_being_sampled(monkeypatch):
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(time=iter([0, 4, 6, 9, 10]).__next__))
    watch = stopwatch.Stopwatch()
    with watch.playing("e"):
        watch.sampled("e", 2, [0])
        watch.sampled("e", 1, [0, 0, 1])
        watch.sampled("e", 8, [1])
    assert [(s.began, s.ended) for s in watch.stretches["e"] if s.kind == "tools"] == [
        (0, 1),
        (6, 8),
        (9, 10),
    ]
    assert [s.versions for s in watch.stretches["e"] if s.kind == "sampling"] == [(0, 0), (0, 1), (1, 1)]


def test_a_steps_timeline_agrees_with_its_metrics_and_samples(tmp_path):
    config = write_config(tmp_path, save_chat_model(tmp_path / "model", 256), PROMPTS)
    held_out = write_lines(tmp_path / "unseen.jsonl", [{"prompt": "five"}])
    settings = [f"task.agent={REWARDS.with_stem('agents')}:two_turns", f"eval.data={held_out}"]
    run = Finished(milepost.train(config, [*settings, "rollout.samples_per_prompt=2"]))
    trainer, *episodes, saving, evaluating = run.timeline(2)
    assert [kinds(lane) for lane in (*run.timeline(0), trainer, saving, evaluating)] == [
        ["evaluation"],
        ["rollout", "train", "update"],
        ["checkpoint"],
        ["evaluation"],
    ]
    assert [versions for *_, versions in trainer["stretches"]] == [[1, 1], [1, 1], [2, 2]]
    for kind, began, ended, _ in trainer["stretches"]:
        assert ended - began == pytest.approx(run.metrics[1][f"time/{kind}"], abs=2e-4)

    assert [lane["episode_id"] for lane in episodes] == list(
        dict.fromkeys(s["episode_id"] for s in run.samples(2))
    )
    for lane in episodes:
        assert kinds(lane) == ["tools", "sampling", "tools", "sampling", "tools", "reward"]
        assert all(one[2] <= other[1] for one, other in itertools.pairwise(lane["stretches"]))
        assert lane["stretches"][1][3] == [1, 1]
    for kind in ("sampling", "tools", "reward"):
        seconds = sum(s[2] - s[1] for lane in episodes for s in lane["stretches"] if s[0] == kind)
        assert seconds / len(episodes) == pytest.approx(run.metrics[1][f"time/episode_{kind}"], abs=1e-3)


def test_a_resume_takes_back_the_timeline_and_diagnoses_of_the_steps_that_it_repeats(tiny, tmp_path):
    config, settings = write_config(tmp_path, tiny, PROMPTS), ["run.steps=5", "checkpoint.every=4"]
    before = Finished(milepost.train(config, settings)).diagnoses()
    for later in ("checkpoints/step-000005", "final"):
        shutil.rmtree(tmp_path / "run" / later)
    run = Finished(milepost.train(config, settings))
    assert [row["step"] for row in before] == [5]
    assert run.diagnoses() == before
    assert [kinds(lane) for lane in run.timeline(5)].count(["rollout", "train", "update"]) == 1


def test_the_reusable_share_is_what_a_group_has_in_common(tiny, tmp_path):
    run = Finished(milepost.train(write_config(tmp_path, tiny, PROMPTS), ["run.steps=1"]))
    assert run.column("cache/reusable") == [7 / 8]
