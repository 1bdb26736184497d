"""Run folders, and kills at chosen points while they change."""

import os
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from milepost.observe import RunFolder


class Killed(BaseException):
    pass


@contextmanager
def begun(config, step=0):
    with RunFolder(config.run) as folder:
        folder.claim()
        folder.begin(config, step)
        yield folder


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@contextmanager
def killed_after(changes):
    """Like a SIGKILL after so many changes to the disk: no later one happens, not even to clean up."""
    outcome, left = SimpleNamespace(killed=False), iter(range(changes))

    def mortal(change):
        def attempt(*arguments, **options):
            if next(left, None) is None:
                outcome.killed = True
                raise Killed
            return change(*arguments, **options)

        return attempt

    def write_in_halves(path, content):
        write = mortal(write_bytes)
        write(path, content[: len(content) // 2])
        write(path, content)

    write_bytes = Path.write_bytes
    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        patch.setattr(Path, "write_bytes", write_in_halves)
        yield outcome
