"""Milepost as a user gets it: installed with its declared dependencies alone, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.runs import REPOSITORY, REWARDS, Finished, write_lines

pytestmark = pytest.mark.integration


def run(*arguments, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(list(map(str, arguments)), cwd=cwd, env=environment, check=True)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_milepost_trains(environment, tiny, tmp_path, source):
    requirement = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", REPOSITORY)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    run(environment / "pip", "uninstall", "--quiet", "--yes", "milepost")
    options = ["--quiet", "--no-compile", "--constraint", REPOSITORY / "constraints.txt"]
    run(environment / "pip", "install", *options, requirement)

    shutil.copy(REWARDS, tmp_path)
    write_lines(tmp_path / "rows.jsonl", [{"question": f"{n} + 1?", "answer": n + 1} for n in range(4)])
    (tmp_path / "own.toml").write_text(
        f'model.path = "{tiny}"\ndata.path = "rows.jsonl"\ntask.reward = "rewards.py:letters"\n'
        "run.steps = 2\nrollout.prompts_per_step = 4\nrollout.max_new_tokens = 8\n"
    )
    run(environment / "milepost", "train", "own.toml", cwd=tmp_path)
    run(environment / "milepost", "train", "own.toml", "task.reward=math", "run.dir=math", cwd=tmp_path)
    Finished(tmp_path / "runs/own").assert_exact()
    assert Finished(tmp_path / "math").column("reward/unscored") == [0, 0]
