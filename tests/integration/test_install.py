"""Milepost as a newcomer gets it: the README's commands, in a fresh clone and an empty environment."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from benchmarks.workloads import SMOLLM2
from tests.dashboard.viewing import viewing_with
from tests.support.runs import REPOSITORY, Finished

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not (REPOSITORY / ".git").exists(), reason="needs a git repository to clone"),
]


class Newcomer:
    def __init__(self, folder):
        self.clone = folder / "milepost"
        subprocess.run(["git", "clone", "--quiet", REPOSITORY, self.clone], check=True)
        subprocess.run([sys.executable, "-m", "venv", folder / "environment"], check=True)
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "PATH": f"{folder / 'environment/bin'}{os.pathsep}{os.environ['PATH']}",
            "PIP_CONSTRAINT": f"{REPOSITORY / 'constraints.txt'} {os.environ.get('PIP_CONSTRAINT', '')}",
            "PIP_COMPILE": "false",
        }
        self._place = {"cwd": self.clone, "env": environment}

    def run(self, *words):
        if words[:2] != ("milepost", "view"):
            subprocess.run(words, check=True, **self._place)
            return
        with viewing_with(words, **self._place) as address:
            assert address.fetch("/app.js")[0] == 200
            assert [run["name"] for run in address.get("runs")["runs"]] == ["sums/runs/first"]

    def commands(self):
        """But for `make test`, which is run from a fresh clone as it is."""
        blocks = re.findall(
            r"^```sh\n(.*?)^```", (self.clone / "README.md").read_text(), re.DOTALL | re.MULTILINE
        )
        commands = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
        return [words for words in commands if words != ["make", "test"]]


def test_the_readmes_commands_work_with_a_tiny_model(tiny, tmp_path):
    newcomer, smaller = Newcomer(tmp_path), [f"model.path={tiny}", "run.steps=2"]
    for words in newcomer.commands():
        newcomer.run(
            *(str(tiny) if word == SMOLLM2 else word for word in words), *smaller * (words[1] == "train")
        )
    run = Finished(newcomer.clone / "sums/runs/first")
    assert run.column("logprob_gap/max") == [0, 0]
    newcomer.run("milepost", "train", "sums/config.toml", *smaller, "task.reward=math", "run.dir=math")
    assert Finished(newcomer.clone / "math").column("reward/unscored") == [0, 0]


@pytest.mark.long
def test_the_readmes_commands_teach_the_real_model(tmp_path):
    newcomer = Newcomer(tmp_path)
    for words in newcomer.commands():
        newcomer.run(*words)
    run = Finished(newcomer.clone / "sums/runs/first")
    run.assert_exact()
    before, *_, after = (row["reward"] for row in run.evals())
    assert after > before + 0.3
    assert not run.diagnoses()
