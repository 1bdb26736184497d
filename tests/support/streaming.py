"""Optimizer state outside the device."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from milepost.runtime import machine
from milepost.trainers.streaming import buckets

SMALL_BUCKETS = "from milepost.trainers.streaming import buckets; buckets.BUCKET_ELEMENTS = {}; "


def use_buckets_of(monkeypatch, elements):
    """In this process, and in the workers that it starts."""
    command = machine.python_command
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", elements)
    monkeypatch.setattr(
        machine, "python_command", lambda code: command(SMALL_BUCKETS.format(elements) + code)
    )


def placed(state, folder):
    """The settings of `[train]`."""
    return {"optimizer_state": state} | ({"scratch_dir": folder / "scratch"} if state == "disk" else {})


def open_files_in(folder, pid=None):
    """The status of each, though it has no name."""
    files = []
    for link in Path(f"/proc/{psutil.Process(pid).pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # The listing's own has been closed.
            files += [link.stat()] if Path(os.readlink(link)).parent == folder.resolve() else []
    return files


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
