import pytest

from tests.evaluation.stand_ins import Run


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)
