"""A worker process, as its supervisor sees it."""

import socket
from contextlib import closing, suppress

from milepost.runtime import LocalProcess, python_command
from milepost.tasks.channel import Channel


class WorkerProcess:
    def __init__(self, reward: str, timeout_s: float) -> None:
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        with theirs:
            fd = theirs.fileno()
            program = f"from milepost.tasks.worker import serve; serve({fd}, {reward!a}, {timeout_s!a})"
            self._process = LocalProcess(python_command(program), kept_fds=[fd])

    def end(self, grace_s: float = 0) -> str:
        """Ends the worker and all that it started, and says how it ended. Safe to call again.

        Within the grace an idle worker exits by itself, which flushes the files that the reward has open.
        """
        with closing(self.channel.socket) as connection:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            return self._process.end(grace_s)
