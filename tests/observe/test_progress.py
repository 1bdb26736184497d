import io
import sys

from milepost.observe import Progress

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
