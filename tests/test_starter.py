"""`milepost init`. The README's test runs what it writes from an installed package."""

import re

from typer.testing import CliRunner

from milepost.cli import app
from milepost.config import load_config
from milepost.data import read_examples


def init(folder):
    return CliRunner().invoke(app, ["init", str(folder)])


def test_no_held_out_sum_is_trained_on_in_either_order(tmp_path):
    assert init(tmp_path / "new folder").exit_code == 0
    config = load_config(tmp_path / "new folder/config.toml")
    trained, held_out = (
        {frozenset(re.findall(r"\d+", e.messages[0]["content"])) for e in read_examples(path).examples}
        for path in (config.data.path, config.eval.data["held_out"])
    )
    assert len(trained | held_out) == len(trained) + len(held_out) == 210


def test_every_setting_that_is_commented_out_can_be_taken_in(tmp_path):
    init(tmp_path)
    path = tmp_path / "config.toml"
    text, count = re.subn(r"^# (?=\w+ = |\[)", "", path.read_text(), flags=re.MULTILINE)
    path.write_text(text)
    assert count == 7
    assert load_config(path).lora.rank == 16


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "my_task.py").write_text("mine")
    result = init(tmp_path)
    assert result.exit_code == 2
    assert "my_task.py exists already" in result.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"my_task.py": "mine"}
    assert init(tmp_path / "my_task.py").exit_code == 2
