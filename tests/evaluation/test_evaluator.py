import asyncio

import pytest

from milepost.errors import RunError
from tests.evaluation.stand_ins import Gate, hang, play


def measured(*steps):
    return [{"step": step, "name": "held", "reward": 0.5} for step in steps]


@pytest.mark.parametrize(("every", "due"), [(None, [0, 7]), (3, [0, 3, 6, 7]), (7, [0, 7])])
def test_points_are_the_start_the_multiples_and_the_end(run, every, due):
    run.complete(run.dedicated(7, every=every), range(8))
    assert run.column("step") == run.column("reward") == due


def test_two_points_wait_and_further_ones_are_skipped_but_never_the_last(run):
    gate = Gate()

    async def roll_out():
        await gate.pass_through()
        return await run.engine.roll_out()

    async def scenario():
        async with run.dedicated(5, roll_out, every=1) as evaluator:
            await run.train(evaluator, range(6))
            assert run.column("step") == [3, 4]
            assert all("eval.every" in reason for reason in run.column("skipped"))
            gate.opened.set()
            await evaluator.finish()

    play(scenario())
    assert run.column("step")[2:] == run.column("reward")[2:] == [0, 1, 2, 5]
    assert run.column("lag_steps")[2:] == [5, 4, 3, 0]
    assert run.screen.phases[0] == "waiting for the evaluation of step 0, then 1, then 2, then 5"


def test_time_spent_waiting_does_not_count_against_a_point(run):
    calls = iter([hang, hang, run.engine.roll_out])

    async def scenario():
        async with run.dedicated(2, lambda: next(calls)(), every=1, timeout_s=1) as evaluator:
            await run.train(evaluator, range(3))
            await evaluator.finish()

    play(scenario())
    assert run.column("reward") == [None, None, 2]


def test_leaving_cancels_the_points_and_removes_their_snapshots(run):
    gate, cancelled = Gate(), []

    async def roll_out():
        try:
            await gate.pass_through()
        except asyncio.CancelledError:
            cancelled.append(True)  # Swallowed, which must not keep the point going.
        return await run.engine.roll_out()

    async def scenario():
        async with run.dedicated(9, roll_out, every=1) as evaluator:
            await run.train(evaluator, range(3))
            await gate.reached.wait()
            raise RunError("training failed")

    with pytest.raises(RunError, match="training failed"):
        play(scenario())
    assert cancelled == [True]
    assert not run.rows
    assert not run.snapshot_folder.exists()


@pytest.mark.parametrize("next_call", ["after_step", "finish", "exit"])
def test_a_row_that_cannot_be_written_in_the_background_ends_the_run(run, next_call):
    tried = asyncio.Event()

    def write(row):
        tried.set()
        raise RunError("Cannot write evals.jsonl")

    async def scenario():
        async with run.dedicated(9) as evaluator:
            await evaluator.after_step(0)
            await tried.wait()
            if next_call != "exit":
                await (evaluator.finish() if next_call == "finish" else evaluator.after_step(1))
                pytest.fail("the run went on")

    run.write = write
    with pytest.raises(RunError, match="Cannot write"):
        play(scenario())


def test_no_row_follows_one_that_could_not_be_written(run):
    gate, tried = Gate(), []

    def write(row):
        tried.append(row["step"])
        if len(tried) == 1:
            raise RunError("Cannot write evals.jsonl")

    async def roll_out():
        await gate.pass_through()
        return await run.engine.roll_out()

    async def scenario():
        async with run.dedicated(9, roll_out, every=1) as evaluator:
            await run.train(evaluator, range(2))
            gate.opened.set()
            await asyncio.wait(evaluator._pending.values())  # As during a long step.

    run.write = write
    with pytest.raises(RunError, match="Cannot write"):
        play(scenario())
    assert tried == [0]


@pytest.mark.parametrize(
    ("earlier", "resumed", "interrupted", "measured_now"),
    [
        (measured(0, 2), 7, [4, 6], []),
        (measured(0, 2), 6, [4], [6]),
        (measured(0, 2, 4, 5), 5, [], []),  # The run once ended there.
        ([], 3, [0, 2], []),
        (measured(0, 5), 7, [6], []),  # eval.every was 5 then.
        ([*measured(0), {"step": 8, "name": "held", "skipped": "backlog"}], 9, [2, 4, 6], []),
    ],
)
def test_a_resumed_run_leaves_no_point_without_a_row_and_repeats_none(
    run, earlier, resumed, interrupted, measured_now
):
    run.earlier = earlier
    run.complete(run.dedicated(20, every=2), [resumed])
    assert run.column("step") == interrupted + measured_now
    assert all("interrupted" in row["skipped"] for row in run.rows[: len(interrupted)])
    assert run.column("reward")[len(interrupted) :] == measured_now
