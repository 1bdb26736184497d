import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

import milepost
from milepost.cli import app
from milepost.config import load_config
from milepost.errors import InputError, RunError

COMMAND = [sys.executable, "-m", "milepost"]


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "sums.toml"
    path.write_text('[model]\npath = "m"\n[data]\npath = "a.csv"\n[task]\nreward = "math"\n')
    return str(path)


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def train_failing_with(error, config, monkeypatch):
    def train(config, overrides):
        raise error

    monkeypatch.setitem(vars(milepost), "train", train)
    return invoke("train", config)


def write_rows(tmp_path, rows):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_version():
    assert invoke("--version").stdout == f"milepost {version('milepost')}\n"


def test_train_receives_the_file_with_its_overrides(config, monkeypatch):
    received = []
    monkeypatch.setitem(vars(milepost), "train", lambda *given: received.append(load_config(*given)))
    assert invoke("train", config, "train.lr=0.5", "run.steps=3").exit_code == 0
    assert [(each.model.path, each.train.lr, each.run.steps) for each in received] == [("m", 0.5, 3)]


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (InputError("bad [/row] \x1b[2J"), 2, "error: bad [/row] \\u001b[2J\n"),
        (RunError("every reward failed"), 1, "error: every reward failed\n"),
        (KeyboardInterrupt(), 1, "Interrupted.\n"),
    ],
)
def test_an_expected_failure_is_one_message(config, monkeypatch, error, status, message):
    result = train_failing_with(error, config, monkeypatch)
    assert (result.exit_code, result.stdout, result.stderr) == (status, "", message)


@pytest.mark.parametrize("error", [ValueError("why"), EOFError("why"), BrokenPipeError(32, "why")])
def test_any_other_failure_is_a_traceback(config, monkeypatch, error):
    result = train_failing_with(error, config, monkeypatch)
    assert result.exit_code == 1
    assert result.stderr.startswith("Traceback")
    assert result.stderr.endswith(f"{type(error).__name__}: {error}\n")


def test_a_misspelt_setting_fails_before_pytorch_is_imported(config):
    command = [sys.executable, "-X", "importtime", "-m", "milepost", "train", config, "train.learing_rate=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 2
    assert "Did you mean train.lr?" in result.stderr
    assert "typer" in imported
    assert not imported & {"torch", "transformers"}


def test_data_prints_examples_and_reports_skipped_rows_apart(tmp_path):
    rows = [{"q": "2+2?", "a": "04", "level": "é"}, {"q": "", "a": "1", "level": "x"}]
    result = invoke("data", write_rows(tmp_path, rows), "--prompt-key", "q", "--label-key", "a")
    (example,) = map(json.loads, result.stdout.splitlines())
    assert result.exit_code == 0
    assert list(example) == ["id", "messages", "label", "tools", "metadata"]
    assert example["messages"] == [{"role": "user", "content": "2+2?"}]
    assert (example["label"], example["metadata"]["level"]) == ("04", "é")
    assert "line 2" in result.stderr


def test_data_refuses_a_missing_file(tmp_path):
    result = invoke("data", tmp_path / "nowhere.jsonl")
    assert result.exit_code == 2
    assert "nowhere.jsonl" in result.stderr


def test_data_is_quiet_when_its_reader_leaves(tmp_path):
    path = write_rows(tmp_path, [{"prompt": f"{row} " + "x" * 999, "answer": "1"} for row in range(999)])
    with subprocess.Popen(
        [*COMMAND, "data", path], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0
