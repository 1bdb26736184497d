"""What must hold after an asynchronous agentic run that has met every kind of fault."""

from collections import Counter

import pytest

from tests.soak.forms import EPOCHS, MAX_STALENESS
from tests.soak.usage import PARTS
from tests.support.runs import Finished, read_lines

LATE_THREADS = 4
"""Thread pools start their threads only as they need them."""


@pytest.fixture(scope="module")
def finished(soak):
    return Finished(soak.run.folder)


def test_every_fault_has_landed(soak, finished):
    assert Counter(soak.landed) == Counter(soak.run.form.faults)
    assert len({fault.kind for fault in soak.landed}) == 6
    rows = finished.metrics + soak.run.rows("superseded.jsonl")
    lost_engines = sum(fault.kind.startswith("engine") for fault in soak.landed)
    assert sum(row.get("engines/restarts", 0) for row in rows) >= lost_engines


def test_each_step_is_recorded_once(soak, finished):
    steps = range(1, soak.run.form.steps + 1)
    assert finished.column("step") == list(steps)
    assert sorted(finished.path.glob("samples/step-*")) == [
        finished.path / f"samples/step-{step:06}.jsonl" for step in steps
    ]
    assert all(finished.timeline(step)[0]["stretches"][0][0] == "rollout" for step in steps)


def test_each_prompt_is_trained_once_in_each_epoch(soak, finished):
    due = [f"{epoch}/{prompt}" for epoch in range(EPOCHS) for prompt in range(soak.run.form.prompts)]
    assert Counter(finished.trained_groups()) == Counter(due)


def test_only_a_hanging_reward_costs_an_episode_its_score(finished):
    lines = [line for step in finished.column("step") for line in finished.samples(step)]
    failures = {line["failure"] for line in lines if line["reward"] is None}
    assert [failure for failure in failures if "reward_timeout_s" not in failure] == []
    assert min(len(line["continues"]) for line in lines) >= 2


def test_staleness_reaches_its_bound_and_never_passes_it(finished):
    def oldest_version(step):
        return min(version for line in finished.samples(step) for version in line["versions"] if version >= 0)

    staleness = [step - 1 - oldest_version(step) for step in finished.column("step")]
    assert staleness == finished.column("staleness/max")
    assert max(staleness) == MAX_STALENESS


def test_engines_always_sample_from_the_trainers_weights(finished):
    assert set(finished.column("logprob_gap/max")) - {None} == {0.0}


def test_each_due_evaluation_has_one_row(soak, finished):
    form, rows = soak.run.form, finished.evals()
    assert sorted(row["step"] for row in rows) == list(range(0, form.steps + 1, form.every))
    assert rows[-1]["reward"] == (finished.path / "final/model.safetensors").stat().st_size


def test_no_line_is_torn(finished):
    files = list(finished.path.rglob("*.jsonl"))
    assert finished.path / "metrics.jsonl" in files
    for path in files:
        assert all(isinstance(row, dict) for row in read_lines(path))
        assert path.read_bytes()[-1:] in (b"", b"\n"), path


def test_no_launcher_prints_a_traceback(soak):
    assert len(soak.run.outputs) > 2
    for output in soak.run.outputs:
        assert "Traceback" not in output, output


def test_no_process_outlives_its_launcher(soak):
    assert soak.run.survivors == []


def test_no_file_is_left_behind(soak):
    run, form = soak.run, soak.run.form
    scratch = [run.folder / "snapshots", run.folder / "weights", run.temporary, run.namespace.shared_memory]
    assert [path for folder in scratch for path in folder.iterdir()] == []
    assert [path for pattern in ("*partial*", "*.damaged", ".*") for path in run.folder.rglob(pattern)] == []
    kept = sorted(path.name for path in (run.folder / "checkpoints").iterdir())
    assert kept == [f"step-{step:06}" for step in (form.steps - form.every, form.steps)]


@pytest.mark.parametrize("part", PARTS)
def test_usage_is_flat_over_one_launchers_stretch(soak, part):
    first, last = soak.readings[0], soak.readings[-1]
    assert first.launcher_pid == last.launcher_pid
    assert last.step - first.step > len(soak.run.form.stretch) / 2
    before, after = getattr(first, part), getattr(last, part)
    assert after.processes == before.processes
    assert after.descriptors <= before.descriptors
    assert after.threads <= before.threads + LATE_THREADS
    assert after.resident_mib <= before.resident_mib + soak.run.form.max_growth_mib
