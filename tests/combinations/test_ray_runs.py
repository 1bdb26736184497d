"""Ray with each feature that it allows, on two nodes."""

from contextlib import AsyncExitStack, ExitStack

import pytest

from milepost.config.distill import TEACHER_TOKEN_VARIABLE
from milepost.runtime.threads import LoopThread
from tests.combinations.covering import RAY_ROWS, with_implied
from tests.combinations.page import ALLOWED_IN_PART, REFUSED_THREES, name_of
from tests.combinations.refusals import assert_refused
from tests.combinations.setups import teacher_for
from tests.combinations.trials import SGLANG_ENVIRONMENT, assert_combines
from tests.engines.http.served import TOKEN, served
from tests.support.ranks import allow_megatron
from tests.support.ray_cluster import spread_bundles, two_nodes

pytestmark = [pytest.mark.environment("ray"), pytest.mark.long]


@pytest.fixture(scope="module")
def on_cluster():
    """Not the shared one, since its nodes must inherit what Megatron Core and SGLang need."""
    with pytest.MonkeyPatch.context() as patch:
        allow_megatron(patch)
        for name, value in SGLANG_ENVIRONMENT.items():
            patch.setenv(name, value)
        with two_nodes(cpus_each=5) as nodes:
            spread_bundles(patch)
            yield f"cluster.address={nodes.address}"


@pytest.fixture
def served_teacher(features, monkeypatch):
    """The overrides for one, if the features need it."""
    if "Distillation" not in features:
        yield []
        return
    monkeypatch.setenv(TEACHER_TOKEN_VARIABLE, TOKEN)
    serving, teacher = AsyncExitStack(), teacher_for(with_implied(features))
    with LoopThread("teacher") as thread, ExitStack() as stack:
        server = thread.wait_for(serving.enter_async_context(served(teacher)))
        stack.callback(lambda: thread.wait_for(serving.aclose()))
        yield [f"distill.teacher={server.url}"]


@pytest.mark.parametrize("features", RAY_ROWS, ids=name_of)
def test_features_combine_on_ray(features, on_cluster, served_teacher, tmp_path, monkeypatch, capsys):
    assert_combines(features, tmp_path, monkeypatch, capsys, on_cluster, *served_teacher)


@pytest.mark.parametrize("features", [three for three in REFUSED_THREES if "Ray" in three], ids=name_of)
def test_three_are_refused(features, on_cluster, served_teacher, tmp_path, monkeypatch):
    assert_refused(features, tmp_path, monkeypatch, on_cluster, *served_teacher, speaks_of=features - {"Ray"})


@pytest.mark.parametrize("features", [part for part in ALLOWED_IN_PART if "Ray" in part], ids=name_of)
def test_a_local_teacher_is_refused(features, on_cluster, tmp_path, monkeypatch):
    assert_refused(features, tmp_path, monkeypatch, on_cluster)
