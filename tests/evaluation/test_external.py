import asyncio
import os
import textwrap

import psutil
import pytest

from milepost.config import EvalConfig
from milepost.errors import InputError
from milepost.evaluation import check_external
from tests.evaluation.stand_ins import play


@pytest.fixture
def function(tmp_path):
    def write(source):
        (tmp_path / "judge.py").write_text(textwrap.dedent(source))
        return f"{tmp_path / 'judge.py'}:judge"

    return write


def script(text, *arguments):
    """The model's folder is $1."""
    return ("sh", "-c", text, "sh", "{folder}", *map(str, arguments))


def rows_for_output(run, output):
    run.complete(run.external(9, command=script('printf "%s\\n" "$2"', output)), [0])
    return run.rows


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_function_gets_each_steps_folder_and_its_prints_go_to_the_log(run, function, kind):
    setting = function(f"""
        import atexit, sys, numpy
        atexit.register(print, 99)
        {kind} judge(folder):
            assert "torch" not in sys.modules and not sys.argv[1:]
            print("judging", folder.name)
            return numpy.float32((folder / "weight.txt").read_text())
    """)
    check_external(EvalConfig(mode="external", function=setting))
    run.complete(run.external(1, function=setting), [0, 1])
    assert run.rows == [{"step": step, "name": "external", "reward": step, "lag_steps": 0} for step in (0, 1)]
    assert "judging step-000001" in (run.folder / "logs/step-000001.err").read_text()
    assert not run.snapshot_folder.exists()


def test_a_command_gets_the_folder_as_plain_text_and_its_last_line_is_the_result(run):
    run.snapshot_folder = run.folder / "a b; $HOME {0}"
    text = 'echo 7; printf \'{"mine": %s}\\n \\n\' "$(cat "${2#--model=}/weight.txt")"; echo 8 >&2'
    run.complete(run.external(1, command=script(text, "--model={folder}")), [0, 1])
    assert (run.column("name"), run.column("reward")) == (["mine", "mine"], [0, 1])


def test_a_slow_command_reads_its_own_steps_weights_and_reports_its_lag(run):
    go = run.folder / "go"
    command = script('until [ -e "$2" ]; do sleep 0.01; done; cat "$1/weight.txt"', go)

    async def scenario():
        async with run.external(4, every=2, command=command) as evaluator:
            await run.train(evaluator, range(5))
            go.touch()
            await evaluator.finish()

    play(scenario())
    assert run.column("step") == run.column("reward") == [0, 2, 4]
    assert run.column("lag_steps") == [4, 2, 0]


def test_each_set_gets_a_row_and_a_users_keys_cannot_replace_ours(run):
    mine = '{"reward": 0.5, "n": 20, "step": 7, "name": "x", "lag_steps": 3, "skipped": 2}'
    first, bad, last = rows_for_output(run, f'{{"a": {mine}, "b": NaN, "c": 1}}')
    assert first == {"step": 0, "name": "a", "reward": 0.5, "n": 20, "lag_steps": 0}
    assert bad == {"step": 0, "name": "b", "skipped": "The evaluator's `reward` is nan, not a finite number."}
    assert last == {"step": 0, "name": "c", "reward": 1, "lag_steps": 0}


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("", "no result"),
        ("0.5\ndone", "'done', is not JSON"),
        ("NaN", "is nan"),
        ("1e999", "is inf"),
        pytest.param("9" * 400, "not a finite number", id="huge"),
        ("true", "is True"),
        ("null", "is None"),
        ('"0.5"', "is '0.5'"),
        ("[0.5]", "is [0.5]"),
        ("{}", "no `reward`"),
        ('{"a": {"accuracy": 0.5}}', "no `reward`"),
        ('{"a": {"reward": 0.5, "n": "many"}}', "`n` is 'many'"),
    ],
)
def test_anything_but_numbers_is_skipped_with_what_was_wrong(run, output, reason):
    [row] = rows_for_output(run, output)
    assert row.keys() == {"step", "name", "skipped"}
    assert reason in row["skipped"]


@pytest.mark.parametrize(
    ("body", "reasons"),
    [
        ("raise KeyError('lost')", ["exit status 1", "line 3, in judge", "KeyError: 'lost'"]),
        ("sys.exit(0)", ["SystemExit"]),
        ("print('last words'); os.kill(os.getpid(), 9)", ["signal 9", "last words"]),
        ("print(0.5); os._exit(0)", ["no result"]),
        ("return {1, 2}", ["{1, 2}", "not a finite number"]),
    ],
)
def test_a_function_that_fails_or_crashes_skips_the_point(run, function, body, reasons):
    run.complete(run.external(9, function=function(f"import os, sys\ndef judge(folder):\n    {body}")), [0])
    for reason in reasons:
        assert reason in run.rows[0]["skipped"]


def test_a_failed_command_gives_no_score_whatever_it_printed_and_the_next_point_runs(run):
    text = 'seq 1000 >&2; echo 0.5; case "$1" in *0) exit 3;; esac'
    run.complete(run.external(1, command=script(text)), [0, 1])
    assert run.column("reward") == [None, 0.5]
    assert "exit status 3" in run.rows[0]["skipped"]
    assert run.rows[0]["skipped"].endswith("999\n1000")
    assert "\n900\n" not in run.rows[0]["skipped"]


def test_logs_that_cannot_be_written_skip_the_point(run):
    (run.folder / "logs").touch()
    assert "FileExistsError" in rows_for_output(run, "1")[0]["skipped"]


def test_a_timeout_ends_the_command_and_all_that_it_started(run):
    command = script("sleep 600 & echo $!; wait")
    run.complete(run.external(9, command=command, timeout_s=3), [0])
    assert "eval.timeout_s" in run.rows[0]["skipped"]
    assert not psutil.pid_exists(int(run.rows[0]["skipped"].splitlines()[-1]))
    assert not run.snapshot_folder.exists()


def test_leaving_ends_the_command_and_all_that_it_started(run):
    os.mkfifo(pipe := run.folder / "pipe")

    async def scenario():
        async with run.external(9, command=script('sleep 600 & echo $! > "$2"; wait', pipe)) as evaluator:
            await evaluator.after_step(0)
            return int(await asyncio.to_thread(pipe.read_text))

    assert not psutil.pid_exists(play(scenario()))
    assert not run.snapshot_folder.exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def judges(folder): ...", "Did you mean `judges`"),
        ("def judge(folder, step): ...", "cannot be called with one argument"),
        ("import not_installed", "No module named 'not_installed'"),
        ("import os; os.kill(os.getpid(), 9)", "signal 9"),
    ],
)
def test_a_function_that_could_never_run_is_refused(function, source, message):
    with pytest.raises(InputError, match=rf"(?s)^eval\.function: .*{message}"):
        check_external(EvalConfig(mode="external", function=function(source)))


def test_a_program_that_is_not_found_is_refused():
    check_external(EvalConfig(mode="external", command=script("true")))
    with pytest.raises(InputError, match=r"eval\.command: 'no-such-program' is not found"):
        check_external(EvalConfig(mode="external", command=("no-such-program", "{folder}")))
