"""The quick start from stale samples. No two such runs are alike, since timing decides the versions."""

import pytest

from tests.support.runs import REPOSITORY, Finished, command

pytestmark = pytest.mark.long


@pytest.mark.parametrize("engines", [1, 2])
def test_the_quick_start_learns_with_staleness_2(tmp_path, engines):
    overrides = [f"run.dir={tmp_path}", "schedule.max_staleness=2", f"rollout.engines={engines}"]
    result = command("train", REPOSITORY / "examples/quickstart.toml", *overrides)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    run = Finished(tmp_path)
    before, after = (line["reward"] for line in run.evals())
    assert before < 0.5 < 0.8 <= after
    assert max(run.column("staleness/max")) == 2
    assert set(run.column("logprob_gap/max")) - {None} == {0.0}
