"""A child process under a guard, as its launcher sees it."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

_GUARD = Path(__file__).with_name("guard.py")


def python_command(program: str) -> list[str]:
    """A fresh interpreter that can import what this one can. It never imports the caller's script."""
    # The import path goes along in code: PYTHONPATH would leak into the programs that the child runs.
    path = [str(entry) for entry in sys.path]
    return [sys.executable, "-u", "-c", f"import sys; sys.path[:] = {path!a}; {program}"]


class LocalProcess:
    """The command and all that it starts end with `end`, or with this process, however that dies."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        kept_fds: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
        stdout: IO[bytes] | None = None,
        stderr: IO[bytes] | None = None,
    ) -> None:
        """`environment` adds to ours. Output goes where ours does unless given."""
        self._guard = subprocess.Popen(
            [sys.executable, "-P", _GUARD, str(os.getpid()), ",".join(map(str, kept_fds)), *command],
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            pass_fds=kept_fds,
            env={**os.environ, **(environment or {})},
            start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
        )

    def poll(self) -> int | None:
        """None while it runs, and then its exit status as a shell gives it: 128 + N after signal N."""
        return self._guard.poll()

    def end(self, grace_s: float = 0) -> str:
        """Kills what has not exited within the grace, and says how the command ended. Safe to call again."""
        with suppress(subprocess.TimeoutExpired):
            self._guard.wait(grace_s)
        if self._guard.stdin and not self._guard.stdin.closed:
            self._guard.communicate(b"end")
        status = self._guard.wait()
        status = status if status >= 0 else 128 - status  # The guard itself was killed.
        if status - 128 in signal.valid_signals():
            return f"signal {status - 128} ({signal.strsignal(status - 128)})"
        return f"exit status {status}"
