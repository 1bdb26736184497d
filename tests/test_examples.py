"""Every config under examples/ loads, with its code and its data. Nothing is downloaded or trained."""

import sys
from pathlib import Path

import pytest

from milepost.assembly.inputs import read_datasets
from milepost.config import load_runs
from milepost.runtime.user_code import load_function
from milepost.tasks.loading import load_reward
from tests.support.runs import REPOSITORY

EXAMPLES = REPOSITORY / "examples"
CONFIGS = sorted(
    str(path.relative_to(EXAMPLES))
    for path in EXAMPLES.rglob("*.toml")
    if path.name not in ("task.toml", "problems.toml") and "runs" not in path.relative_to(EXAMPLES).parts
)
SUPPLIED_BY_ITS_CALLER = {"shapes/sft.toml": ["model.path=untrained"]}


@pytest.fixture(autouse=True)
def _own_imports(tmp_path, monkeypatch):
    """Most examples have a task.py, which another's must not stand in for."""
    (tmp_path / "minisweagent.py").touch()  # One only asks whether this is installed, and runs it elsewhere.
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "task", raising=False)
    yield
    sys.modules.pop("task", None)


def is_fetched_by_make(path):
    makefile = (REPOSITORY / "Makefile").read_text()
    return path.parent.resolve() == EXAMPLES / "gsm8k" and f"$(GSM8K)/{path.name}" in makefile


def load_its_code(config):
    """Each loader refuses a function that takes the wrong arguments."""
    if ".py:" in config.model.path:
        load_function("model.path", config.model.path)
    for task in config.training_tasks:
        for reward in filter(None, (task.reward, task.group_reward)):
            load_reward(reward)
        if task.agent:
            load_function("task.agent", task.agent, "example", "session")
        if task.source:
            load_function("task.source", task.source, "example", "rollout")


def test_the_search_reaches_every_depth():
    assert {"quickstart.toml", "cluster/glm-5.2.toml"} <= set(CONFIGS)


@pytest.mark.parametrize("name", CONFIGS)
def test_an_example_loads_with_its_code_and_data(name):
    for config in load_runs(EXAMPLES / name, SUPPLIED_BY_ITS_CALLER.get(name, ())).values():
        load_its_code(config)
        for model in [config.model.path, *(config.distill.teacher.values() if config.distill else ())]:
            is_a_folder = Path(model).is_absolute() and ".py:" not in model
            assert not is_a_folder or Path(model).is_dir()
        files = [*config.training_files, *config.held_out_files.values()]
        files = [file for file in files if not is_fetched_by_make(file.path)]
        draws = bool(config.diffusion)
        datasets = read_datasets(config, files, config.is_supervised and not draws, captions=draws)
        assert all(dataset.examples and not dataset.skipped for dataset in datasets.values())
