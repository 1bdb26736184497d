import pytest

from tests.support.runs import PROMPTS, write_config


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture
def config(tiny, tmp_path):
    return write_config(tmp_path, tiny, PROMPTS)
