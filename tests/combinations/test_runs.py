"""Every allowed pair of features that needs neither SGLang nor Ray."""

import pytest

from tests.combinations.covering import PLAIN_ROWS
from tests.combinations.page import name_of, named
from tests.combinations.trials import assert_combines
from tests.support.ranks import allow_megatron


def marked(features):
    """Starting processes is most of a run's time."""
    has_ranks = features & named("FSDP2 ranks, Megatron Core")
    is_slow = has_ranks and named("Engine processes, Dedicated evaluation") <= features
    return pytest.param(features, marks=pytest.mark.long if is_slow else pytest.mark.integration)


@pytest.mark.parametrize("features", list(map(marked, PLAIN_ROWS)), ids=name_of)
def test_features_combine(features, tmp_path, monkeypatch, capsys):
    allow_megatron(monkeypatch)
    assert_combines(features, tmp_path, monkeypatch, capsys)
