import pytest

import milepost
from tests.support.runs import PROMPTS, Finished, write_config


@pytest.fixture(scope="session")
def train(tiny, tmp_path_factory):
    def train(*overrides, prompts=PROMPTS):
        return Finished(
            milepost.train(write_config(tmp_path_factory.mktemp("run"), tiny, prompts), overrides)
        )

    return train


@pytest.fixture(scope="session")
def plain(train):
    return train()


@pytest.fixture
def config(tiny, tmp_path):
    """A config file, whose run goes to `run/` beside it."""
    return write_config(tmp_path, tiny, [f"prompt {n}" for n in range(24)])
