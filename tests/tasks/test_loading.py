import psutil
import pytest

from milepost.config.sections import TaskConfig
from milepost.errors import InputError
from milepost.tasks import RewardPool, needs_labels


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def rewards(episode): ...", "Did you mean `rewards`"),
        ("from os import getcwd\ndef grade(episode): ...", r"It defines: grade\."),
        ("x = 1\nimport not_installed", r'(?s)task.py", line 2.*not_installed'),
        ("x = 1\ndef reward(episode)", r'(?s)task.py", line 2.*SyntaxError'),
        ("import sys; sys.exit(4)", "SystemExit: 4"),
        ("import os; os._exit(4)", "exit status 4"),
        ("reward = 1.0", "float, not a function"),
        ("def reward(completions, **kwargs): ...", r"TRL.*def reward\(episode\)"),
        ("def reward(text, label): ...", "cannot be called with one argument"),
        ("def reward(episode): ...\nreward.on_timeout = 'zero'", "`on_timeout` is 'zero'"),
    ],
)
def test_a_reward_that_cannot_be_loaded_is_refused_on_entry(pool_of, source, message):
    children = set(psutil.Process().children())
    with pytest.raises(InputError, match=message) as refusal, pool_of(source):
        pass
    assert "importlib" not in str(refusal.value)
    assert "loading.py" not in str(refusal.value)
    assert set(psutil.Process().children()) <= children


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("/absent/task.py:reward", "no file /absent/task.py"),
        ("absent.task:reward", "No module named 'absent'"),
    ],
)
def test_a_missing_source_is_named(reward, message):
    with pytest.raises(InputError, match=message), RewardPool(TaskConfig(reward=reward, reward_workers=1)):
        pass


def test_a_file_imports_its_siblings_and_hides_no_module_of_its_name(pool_of, score_all, episode, tmp_path):
    (tmp_path / "sibling.py").write_text("AREA = 9")
    source = "import math, sibling\ndef reward(episode): return math.sqrt(sibling.AREA)"
    with pool_of(source, file="math.py") as pool:
        assert score_all(pool, [episode()])[0].reward == 3


@pytest.mark.parametrize("reach", ["chdir", "syspath_prepend"])
def test_a_module_is_found_where_the_caller_would_look(reach, score_all, episode, tmp_path, monkeypatch):
    (tmp_path / "graders").mkdir()
    (tmp_path / "graders/length.py").write_text("def grade(episode): return len(episode.text)")
    getattr(monkeypatch, reach)(tmp_path)
    with RewardPool(TaskConfig(reward="graders.length:grade", reward_workers=1)) as pool:
        assert score_all(pool, [episode("four")])[0].reward == 4


def test_only_the_math_reward_is_known_to_need_labels():
    assert needs_labels(TaskConfig(reward="math"))
    assert not needs_labels(TaskConfig(reward="mine.math:reward"))
