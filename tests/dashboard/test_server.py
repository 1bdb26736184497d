import json
import os
import subprocess
import sys

import numpy as np
import pytest

import milepost
from milepost.dashboard.episodes import list_episodes
from milepost.dashboard.tail import MetricsTail
from tests.dashboard.viewing import viewing
from tests.support.runs import PROMPTS, Finished, command, write_config, write_lines
from tests.support.scripted import TOKENIZER


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    return Finished(milepost.train(write_config(tmp_path_factory.mktemp("viewed"), tiny, PROMPTS)))


@pytest.fixture(scope="module")
def served(run):
    with viewing(run.path) as address:
        yield address


def test_curves_are_the_runs_metrics(run, served):
    curves = served.get("curves", run=run.path, metric=["loss", "logprob_gap/max", "absent"])
    assert curves == {name: run.column(name) for name in ("step", "loss", "logprob_gap/max")}


def test_an_episodes_pieces_spell_its_tokens(run, served):
    listed = served.get("episodes", run=run.path, step=2)["episodes"]
    assert [(e["episode_id"], e["reward"]) for e in listed] == [
        (s["episode_id"], s["reward"]) for s in run.samples(2)
    ]
    for episode, sample in zip(listed, run.samples(2), strict=True):
        (line,) = served.get("episode", run=run.path, step=2, id=episode["episode_id"])["lines"]
        pieces = line.pop("pieces")
        assert line == sample
        assert len(pieces) == len(sample["tokens"])
        # Half a character at the very end has no piece.
        assert "".join(pieces).rstrip("\ufffd") == TOKENIZER.decode(sample["tokens"]).rstrip("\ufffd")


def test_episodes_are_found_by_their_text_in_any_case(run, served):
    found = served.get("episodes", run=run.path, step=1, find="MORE W")["episodes"]
    assert [episode["prompt"] for episode in found] == ["three more words"] * 8


def test_a_group_is_headed_by_its_question_and_not_by_a_worked_example_or_a_result(tmp_path):
    texts = ["an example", "its answer", "the question", "a call", "its result", "the answer"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    line = {"episode_id": "e", "messages": messages, "spans": [{}, {"turn": 0}, {}, {"turn": 1}]}
    assert list_episodes(write_lines(tmp_path / "step.jsonl", [line]))[0]["prompt"] == "the question"


@pytest.mark.parametrize("token", ["", "wrong"])
def test_only_the_page_is_served_without_the_token(run, served, token):
    assert served.origin.startswith("http://127.0.0.1:")
    assert [served.fetch(path, token)[0] for path in ("/", "/app.js")] == [200, 200]
    assert [served.fetch(path, token, run=run.path)[0] for path in ("/api/runs", "/api/run")] == [401, 401]


def test_a_request_reaches_no_file_but_its_runs_own_records(run, served):
    (run.path / "images").mkdir()
    asked = [
        ("run", {"run": run.path.parent}),
        ("image", {"name": "../config.toml"}),
        ("grid", {"step": 1, "set": "../.."}),
        ("episodes", {"step": "../../metrics"}),
        ("episodes", {"step": 3}),
        ("episodes", {}),
        ("episode", {"step": 1, "id": "none"}),
    ]
    statuses = [served.fetch(f"/api/{route}", **{"run": run.path} | query)[0] for route, query in asked]
    assert statuses == [404, 404, 404, 422, 404, 404, 404]


def test_a_damaged_line_is_named_and_an_unfinished_one_is_waited_for(run, served):
    lines, path = (
        (run.path / "samples/step-000001.jsonl").read_bytes(),
        run.path / "samples/step-000009.jsonl",
    )
    path.write_bytes(lines[:-20])
    assert len(served.get("episodes", run=run.path, step=9)["episodes"]) == 31
    path.write_bytes(lines[:-20] + b"\n")
    status, body = served.fetch("/api/episodes", run=run.path, step=9)
    assert status == 422
    assert b"step-000009.jsonl, line 32 is damaged" in body


def test_runs_are_found_in_a_folder_as_they_start(run, tmp_path):
    with viewing(tmp_path) as address:
        assert address.get("runs") == {"runs": []}
        (tmp_path / "both").mkdir()
        os.symlink(run.path, tmp_path / "both/adapter")
        assert [found["name"] for found in address.get("runs")["runs"]] == [f"{tmp_path}/both/adapter"]


def test_what_is_no_run_of_this_version_is_refused(tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/notes.txt").touch()
    (tmp_path / "newer").mkdir()
    (tmp_path / "newer/run.json").write_text('{"format_version": 2, "milepost_version": "9.0"}')
    for name, words in {
        "absent": "does not exist",
        "other": "no Milepost run",
        "newer": "Milepost 9.0",
    }.items():
        result = command("view", tmp_path / name, "--port", 0)
        assert result.returncode == 2
        assert f"{tmp_path / name} " in result.stderr
        assert words in result.stderr


def test_the_dashboard_does_not_wait_for_pytorch():
    program = "import sys, milepost.cli, milepost.dashboard; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("seed", range(5))
def test_a_followed_file_reads_as_a_fresh_one_through_torn_writes_and_resumes(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("milepost.dashboard.tail._CHUNK_BYTES", 200)
    rng, path, rows = np.random.default_rng(seed), tmp_path / "metrics.jsonl", []
    tail = MetricsTail(path)
    assert not len(tail.columns()["step"])
    for _ in range(40):
        if rng.random() < 0.3:
            del rows[rng.integers(len(rows) + 1) :]
        for _ in range(rng.integers(8)):
            rows.append(
                {
                    "step": len(rows) + 1,
                    "time": rng.random(),
                    f"rare{rng.integers(3)}": rng.choice([None, 1.0]),
                }
            )
        path.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 9'[: rng.integers(10)])
        columns = tail.columns()
        assert set(columns) == {"step"}.union(*rows)
        for name, column in columns.items():
            np.testing.assert_array_equal(column, np.array([row.get(name) for row in rows], float))
