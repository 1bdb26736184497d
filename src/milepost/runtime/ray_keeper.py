"""What runs inside a Ray actor: a machine, cut down to one bundle, that keeps workers for the driver."""

import functools
import hashlib
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import PIL
import psutil
import torch

from milepost.runtime.disks import Disk
from milepost.runtime.machine import LocalWorker, Machine
from milepost.runtime.workers import Launch, Place

_PACKAGE = Path(__file__).parents[1]
_POLL_S = 0.05


class Ending(NamedTuple):
    how: str
    last_words: str


@functools.cache
def installation() -> str:
    """Equal on two machines only if they would run the same code."""
    digest = hashlib.blake2b(digest_size=6)
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(bytes(path.relative_to(_PACKAGE)) + path.read_bytes())
    packages = f"PyTorch {torch.__version__.partition('+')[0]} and Pillow {PIL.__version__}"
    return f"Milepost sources {digest.hexdigest()} with {packages}"


class Keeper:
    """Its calls come on many threads. The driver names each worker with a key."""

    def __init__(self, place: Place, cpus: int, environment: Mapping[str, str]) -> None:
        """The machine's own variables win over `environment`."""
        for name, value in environment.items():
            os.environ.setdefault(name, value)
        self._machine = Machine(place.address)
        self._machine.place, self._machine.threads = place, _threads(cpus)
        self._workers: dict[str, tuple[LocalWorker, threading.Event]] = {}

    def describe(self) -> tuple[Place, int, str]:
        return self._machine.place, self._machine.threads, installation()

    def free_bytes(self, gpu: int | None) -> int:
        return self._machine.free_bytes(gpu)

    def has(self, path: Path) -> bool:
        return self._machine.has(path)

    def disk_under(self, folder: Path) -> Disk:
        return self._machine.disk_under(folder)

    def launch(self, key: str, launch: Launch, gpus: Sequence[int]) -> tuple[Place, int]:
        worker = self._machine.launch(launch, gpus)
        self._workers[key] = worker, threading.Event()
        return worker.place, worker.port

    def watch(self, key: str) -> Ending:
        """Lasts as long as the worker, so the driver hears of its end without asking again and again."""
        worker, unwanted = self._workers[key]
        while not (worker.has_ended() or unwanted.wait(_POLL_S)):
            pass
        return Ending(worker.end(), self.last_words(key))

    def end(self, key: str) -> None:
        self._workers[key][1].set()

    def last_words(self, key: str) -> str:
        try:
            return self._workers[key][0].last_words()
        except OSError:  # The log has been removed.
            return ""


def _threads(cpus: int) -> int:
    """One for each physical core, as PyTorch would choose had Ray not set OMP_NUM_THREADS."""
    cores = psutil.cpu_count(logical=False) or 1
    return int(min(cores, cpus or cores))
