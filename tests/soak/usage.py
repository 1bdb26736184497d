"""What a run's processes hold, read while its agents stand still so that readings can be compared."""

import time
from typing import NamedTuple

import psutil

_SETTLING_S = 0.3
_LOOKS, _BETWEEN_LOOKS_S = 5, 0.03
PARTS = ("launcher", "children", "oldest_engine")


class Usage(NamedTuple):
    processes: int
    descriptors: int
    threads: int
    resident_mib: float


class Reading(NamedTuple):
    step: int
    launcher_pid: int
    launcher: Usage
    children: Usage
    oldest_engine: Usage


def read_usage(run):
    oldest_engine, launcher = run.serving_engines()[0], psutil.Process(run.launcher.process.pid)
    with run.held():
        run.wait_until(lambda: _is_at_rest(run, launcher))
        children = [process for process in run.namespace.processes() if process != launcher]
        return Reading(run.step(), launcher.pid, *map(_usage_of, ([launcher], children, [oldest_engine])))


def _is_at_rest(run, launcher):
    """No request, checkpoint or evaluation is under way, and no step or process has come or gone of late."""

    def is_busy():
        has_requests = any(each.status == psutil.CONN_ESTABLISHED for each in launcher.net_connections())
        return has_requests or [*run.folder.glob("snapshots/*"), *run.folder.glob("checkpoints/*.partial")]

    if is_busy():
        return False
    before = run.step(), set(run.namespace.processes())
    time.sleep(_SETTLING_S)
    return not is_busy() and (run.step(), set(run.namespace.processes())) == before


def _usage_of(processes):
    """The least of a few looks, since each health check opens a connection for a moment."""
    looks = []
    for _ in range(_LOOKS):
        descriptors = sum(process.num_fds() for process in processes)
        threads = sum(process.num_threads() for process in processes)
        resident_mib = round(sum(process.memory_info().rss for process in processes) / 2**20, 1)
        looks.append(Usage(len(processes), descriptors, threads, resident_mib))
        time.sleep(_BETWEEN_LOOKS_S)
    return min(looks)
