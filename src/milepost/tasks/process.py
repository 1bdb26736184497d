"""A worker process, as its supervisor sees it."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from milepost.tasks.channel import Channel

_GUARD = Path(__file__).with_name("guard.py")


class WorkerProcess:
    """A fresh interpreter under a guard. It never imports the caller's script, as multiprocessing would."""

    def __init__(self, reward: str, timeout_s: float) -> None:
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        with theirs:
            fd = theirs.fileno()
            # Our import path goes along in code: PYTHONPATH would leak into the programs that a reward runs.
            program = (
                f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!a}; "
                f"from milepost.tasks.worker import serve; serve({fd}, {reward!a}, {timeout_s!a})"
            )
            worker = [sys.executable, "-u", "-c", program]
            self._guard = subprocess.Popen(
                [sys.executable, "-P", _GUARD, str(os.getpid()), str(fd), *worker],
                stdin=subprocess.PIPE,
                pass_fds=[fd],
                start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
            )

    def end(self, grace_s: float = 0) -> str:
        """Ends the worker and all that it started, and says how it ended. Safe to call again.

        Within the grace an idle worker exits by itself, which flushes the files that the reward has open.
        """
        if self._guard.returncode is None:
            with suppress(OSError):
                self.channel.socket.shutdown(socket.SHUT_RDWR)
            with suppress(subprocess.TimeoutExpired):
                self._guard.wait(grace_s)
            self._guard.communicate(b"end")
            self.channel.socket.close()
        status = self._guard.returncode
        if status - 128 in signal.valid_signals():
            return f"signal {status - 128} ({signal.strsignal(status - 128)})"
        return f"exit status {status}"
