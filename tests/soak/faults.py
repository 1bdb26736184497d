"""The six kinds of fault. Each returns only once the run has shown that it landed, and returns that proof."""

import errno
import re
import signal

from tests.soak.forms import MAX_STALENESS
from tests.soak.namespace import DISKS

_EVALUATOR_REASONS = {
    "exits": "(?s)exit status 1.*the benchmark is broken",
    "crashes": "signal 9",
    "hangs": "eval.timeout_s",
    "babbles": "no number",
}
_WARNINGS_OF_A_FULL_DISK = {
    "checkpoints": r"The checkpoint of step \d+ was not saved: .*No space left.*",
    "snapshots": r"Writing the snapshot .*No space.*",
    "logs": rf"The evaluator ended with exit status {errno.ENOSPC}",
}
_ERRORS_OF_A_FULL_DISK = {
    "rows": r"error: Cannot write \S+\.jsonl: .*No space left.*",
    "samples": r"error: Cannot write \S+/samples/\S+: .*No space left.*",
    "weights": r"error: Cannot write .* of weights to .*No space left.*",
    "everywhere": r"error: .*No space left.*",
}


def engine_killed(run, _):
    return _lose_an_engine(run, signal.SIGKILL, "its process ended with signal 9")


def engine_frozen(run, _):
    return _lose_an_engine(run, signal.SIGSTOP, "it (answered no health check|took no weights)")


def _lose_an_engine(run, number, cause):
    # The youngest, so that any other lives long enough to show its growth.
    victim, step = run.serving_engines()[-1], run.step()
    warning = run.watch_output(f"engine \\d+ is being restarted, because {cause}")
    victim.send_signal(number)
    with run.held():
        proof = run.wait_until(warning)[0]
    run.wait_until(lambda: any(row["engines/restarts"] for row in run.rows("metrics.jsonl")[step:]))
    assert not victim.is_running()
    return proof


def launcher_killed(run, moment):
    if moment == "as it saves":  # A checkpoint and a snapshot are written just after such a step.
        run.wait_for_step((run.step() // run.form.every + 1) * run.form.every)
    step = run.step()
    _kill_and_launch(run)
    if moment == "twice":
        run.wait_until(run.launcher.engines)
        _kill_and_launch(run)
    return f"killed after step {step}. {_resumed(run)}"


def _kill_and_launch(run):
    run.launcher.process.kill()
    assert run.wait_for_exit() == -signal.SIGKILL
    run.launch()


def _resumed(run):
    run.wait_until(run.step)
    resuming = re.search(r"Resuming after step \d+", run.launcher.output)
    assert resuming, run.launcher.output
    return resuming[0]


def reward_hanging(run, _):
    first_step = run.step()
    run.orders.give("reward", "hang")
    episode_id = run.wait_until(lambda: run.orders.receipt("reward"))["episode_id"]
    last_step = run.step() + MAX_STALENESS + 2
    run.wait_for_step(last_step)
    steps = (run.rows(f"samples/step-{step:06}.jsonl") for step in range(first_step, last_step + 1))
    line = next(line for lines in steps for line in lines if line["episode_id"] == episode_id)
    assert line["reward"] is None
    assert "reward_timeout_s" in line["failure"]
    return f"episode {episode_id}: {line['failure']}"


def evaluator_failing(run, how):
    run.orders.give("evaluator", how)
    step = run.wait_until(lambda: run.orders.receipt("evaluator"))["step"]
    with run.held():
        [row] = run.wait_until(lambda: [row for row in run.rows("evals.jsonl") if row["step"] == step])
    assert re.search(_EVALUATOR_REASONS[how], row["skipped"]), row
    return f"step {step}: {row['skipped'].splitlines()[0]}"


def disk_full(run, place):
    return _warned_of_space(run, place) if place in _WARNINGS_OF_A_FULL_DISK else _out_of_space(run, place)


def _warned_of_space(run, place):
    warning = run.watch_output(_WARNINGS_OF_A_FULL_DISK[place])
    with run.namespace.ballast([place]) as fill:
        return run.wait_until(warning, meanwhile=fill)[0]


def _out_of_space(run, place):
    with run.namespace.ballast(DISKS if place == "everywhere" else [place]) as fill:
        proof = _stopped_for_space(run, place, fill)
        if place == "everywhere":  # As a user would who has not made room yet.
            run.launch()
            _stopped_for_space(run, place, fill)
    run.launch()
    return f"{proof} {_resumed(run)}"


def _stopped_for_space(run, place, fill):
    status = run.wait_for_exit(meanwhile=fill)
    last_line = run.launcher.output.splitlines()[-1]
    assert status in (1, 2), run.launcher.output
    assert re.fullmatch(_ERRORS_OF_A_FULL_DISK[place], last_line), run.launcher.output
    return last_line
