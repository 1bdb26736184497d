import functools

import pytest

import milepost
from tests.support.runs import Finished


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    """Gives a family's folder."""
    from tests.support.pipelines import save_pipeline

    return functools.cache(lambda family: save_pipeline(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def train(pipelines, tmp_path):
    from tests.support.pipelines import write_config, write_sft_config

    def train(name, *settings, family="sd3", algorithm="flow_grpo"):
        write = write_sft_config if algorithm == "sft" else write_config
        overrides = [f"run.dir={tmp_path / name}", f"algorithm.name={algorithm}", *settings]
        return Finished(milepost.train(write(tmp_path, pipelines(family), family), overrides))

    return train
