"""`milepost train`, which kills itself half way through a write after so many optimizer updates.

The arguments are "scratch" or "checkpoint", that count, and then the command's own.
"""

import os
import signal
import sys

from milepost import cli
from milepost.trainers import snapshots
from milepost.trainers.streaming import buckets
from milepost.trainers.streaming.optimizer import StreamedOptimizer

kind, count = sys.argv.pop(1), int(sys.argv.pop(1))
buckets.BUCKET_ELEMENTS = 4096
update, pwrite, write_file = StreamedOptimizer._update, os.pwrite, snapshots.write_file


def write_half_a_bucket(file, data, offset):
    if offset < 8 * len(data):  # So that earlier buckets are new, and later ones old.
        return pwrite(file, data, offset)
    pwrite(file, data[: len(data) // 2], offset)
    return os.kill(os.getpid(), signal.SIGKILL)


def write_half_a_moment(tensors, path):
    write_file(tensors, path)
    if path.parent.name == "means":
        os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)


def arm_and_update(optimizer, lr):
    if optimizer.updates == count and kind == "scratch":
        os.pwrite = write_half_a_bucket
    elif optimizer.updates == count:
        snapshots.write_file = write_half_a_moment
    update(optimizer, lr)


StreamedOptimizer._update = arm_and_update
cli.main()
