"""A mount namespace for the run, with small disks that can really be filled.

Each part of the run folder is a tmpfs of its own, so that a fault can choose which write meets ENOSPC.
The mounts go with the namespace's last process, so a test that is killed leaves none behind.
"""

import errno
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

DISKS = {"rows": ".", **{name: name for name in ("samples", "weights", "checkpoints", "snapshots", "logs")}}
"""Where each is mounted in the run folder. `rows` has the files at the top, such as `metrics.jsonl`."""
SHARED_MEMORY = Path("/dev/shm")


class Namespace:
    def __init__(self, holder, run_folder):
        self._holder = holder
        self.run_folder = Path(f"/proc/{holder.pid}/root{run_folder}")
        self.shared_memory = Path(f"/proc/{holder.pid}/root{SHARED_MEMORY}")
        """Both as the test reaches them from outside."""
        self.enter = ["nsenter", "--mount", f"--target={holder.pid}"]
        """Runs the command that follows it in the namespace, with no process in between."""

    def processes(self):
        """All that the run has started and that still live, whoever their parent has become."""
        ours, found = os.readlink(f"/proc/{self._holder.pid}/ns/mnt"), []
        for pid in set(psutil.pids()) - {self._holder.pid}:
            with suppress(OSError, psutil.NoSuchProcess):
                if os.readlink(f"/proc/{pid}/ns/mnt") == ours:
                    found.append(psutil.Process(pid))
        return found

    @contextmanager
    def ballast(self, disks):
        """Gives a function that takes all free space. Call it often, since the run frees some as it goes."""
        with ExitStack() as stack:
            folders = [self.run_folder / DISKS[disk] for disk in disks]
            # Without names, the files are neither seen nor removed by the run.
            files = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for folder in folders]

            def fill():
                for folder, file in zip(folders, files, strict=True):
                    _grow(file.fileno(), shutil.disk_usage(folder).free)

            fill()
            yield fill


def _grow(descriptor, size):
    try:
        if size:
            os.posix_fallocate(descriptor, os.fstat(descriptor).st_size, size)
    except OSError as error:
        if error.errno != errno.ENOSPC:  # The run has just taken some of it.
            raise


@contextmanager
def namespace_around(run_folder):
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("the soak needs Linux's unshare and nsenter")
    folders = [*(run_folder / place for place in DISKS.values()), SHARED_MEMORY]
    mounts = [
        f"mkdir -p {path} && mount -t tmpfs -o size=32m soak {path}"
        for path in (shlex.quote(str(folder)) for folder in folders)
    ]
    command = ["unshare", "--mount", "sh", "-c", " && ".join([*mounts, "echo mounted", "exec cat"])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as holder:
        if (answer := holder.stdout.readline().strip()) != "mounted":
            pytest.skip(f"the soak needs root's right to mount a tmpfs: {answer}")
        namespace = Namespace(holder, run_folder)
        # A folder that is not empty is refused unless it is marked as a run's.
        marker = {"format_version": 1, "milepost_version": version("milepost")}
        (namespace.run_folder / "run.json").write_text(json.dumps(marker))
        yield namespace
