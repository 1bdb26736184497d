"""SGLang with each feature that it allows, but for Ray."""

import pytest

from tests.combinations.covering import SGLANG_ROWS
from tests.combinations.page import name_of
from tests.combinations.trials import SGLANG_ENVIRONMENT, assert_combines
from tests.support.ranks import allow_megatron
from tests.support.sglang_servers import require_isolation

pytestmark = [pytest.mark.environment("sglang"), pytest.mark.long]


@pytest.mark.parametrize("features", SGLANG_ROWS, ids=name_of)
def test_features_combine_on_sglang(features, tmp_path, monkeypatch, capsys):
    require_isolation()
    allow_megatron(monkeypatch)
    for name, value in SGLANG_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    assert_combines(features, tmp_path, monkeypatch, capsys)
