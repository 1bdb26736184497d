import io
import sys

import pytest

from milepost.observe import Progress
from milepost.trace import Episode, Example, Score, Trace

METRICS = {
    "step": 1,
    "reward/mean": 0.25,
    "loss": -0.012345,
    "grad_norm": 1.5,
    "logprob_gap/max": 0.0,
    "reply/tokens_mean": 12.2,
    "time/step": 30.0,
}
MARKUP = "[/red] [bold]x[/bold] :smile: {task}"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def episodes(*rewards, text="4"):
    def example(number):
        return Example(
            "row", [{"role": "system", "content": "Add."}, {"role": "user", "content": f"q{number}"}]
        )

    return [
        Episode("e", example(number), Trace(()), text, "stop", Score(reward))
        for number, reward in enumerate(rewards)
    ]


def test_a_pipe_gets_one_plain_line_per_step(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with Progress(2) as progress:
        progress.phase("rolling out 1/64")
        progress.step(METRICS)
        progress.step(dict.fromkeys(METRICS))
        progress.warn("all rewards are equal")
    assert capsys.readouterr() == (
        "step 1/2  reward 0.250  loss -0.0123  grad 1.5  gap 0  tokens 12  time 30.0s\n"
        "step 2/2  reward -  loss -  grad -  gap -  tokens -  time -\n",
        "warning: all rewards are equal\n",
    )


def test_lines_are_flushed_and_fit_the_streams_encoding(monkeypatch):
    written = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, encoding="ascii"))
    with Progress(1) as progress:
        progress.note("é")
        assert written.getvalue() == b"\\xe9\n"


def test_a_terminal_shows_the_phase_and_time_left_and_takes_text_literally(monkeypatch, capsys):
    terminal = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(sys, "stdout", terminal)
    with Progress(5) as progress:
        progress.phase(f"phase {MARKUP}\x1b]0;title\x07")
        progress.step(METRICS)
        progress.note(f"note {MARKUP}\x1b]0;title\x07")
        progress.warn("kept apart")
    shown = terminal.getvalue()
    assert "0:02:00 left" in shown
    assert f"phase {MARKUP}" in shown
    assert f"note {MARKUP}" in shown
    assert "\x1b]" not in shown
    assert capsys.readouterr().err == "warning: kept apart\n"


def test_an_evaluation_shows_accuracy_three_replies_and_then_the_change(capsys):
    with Progress(9) as progress:
        progress.evaluation(0, 0.25, episodes(1.0, 0.0, 0.0, 0.0))
        first = capsys.readouterr().out.splitlines()
        progress.evaluation(5, 0.5, episodes(1.0, 0.0))
        progress.evaluation(9, 1.0, episodes(1.0, None))
    assert first[:4] == [
        "held-out accuracy 25.0% at step 0 (n = 4)",
        "  prompt: q0",
        "   reply: 4",
        "  reward: 1",
    ]
    assert len(first) == 1 + 3 * 3
    assert (
        "accuracy 100.0% at step 9 (n = 2, 1 unscored), +75.0 points since step 0" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (0.5, "held-out reward 0.500 at step 1 (n = 1), -0.500 since step 0\n"),
        (None, "held-out reward unknown at step 1 (n = 1, 1 unscored)\n"),
    ],
)
def test_other_rewards_are_not_called_accuracy(capsys, reward, expected):
    with Progress(1) as progress:
        progress.evaluation(0, 1.0, episodes(1.0))
        progress.evaluation(1, reward, episodes(reward))
    assert expected in capsys.readouterr().out


def test_a_long_reply_keeps_both_ends_on_one_line_without_control_characters(capsys):
    with Progress(1) as progress:
        progress.evaluation(0, 1.0, episodes(1.0, text="\x1b[2J\r\n\x9b" + "so " * 999 + "the answer is 4"))
    reply = capsys.readouterr().out.splitlines()[2]
    assert reply.startswith(r"   reply: \u001b[2J\u000d\n\u009bso")
    assert reply.endswith("the answer is 4")
    assert len(reply) < 250
