"""This machine as a host of workers."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from milepost import accelerators, hardware
from milepost.runtime.disks import Disk, disk_under
from milepost.runtime.local import LocalProcess, python_command
from milepost.runtime.workers import LOOPBACK, Launch, Place

_LAST_WORDS_BYTES = 1500


class Machine:
    def __init__(self, address: str = LOOPBACK, own_gpu: int | None = None) -> None:
        """Workers listen on `address`, and on no other. This process itself computes on `own_gpu`."""
        self._own_gpu = own_gpu
        self.place = Place(address, accelerators.visible_gpus())
        self.threads = torch.get_num_threads()

    def free_bytes(self, gpu: int | None) -> int:
        if gpu is None:
            return hardware.free_bytes(torch.device("cpu"))
        if gpu == self._own_gpu:
            return hardware.free_bytes(torch.device("cuda", gpu))
        return accelerators.free_bytes_of_another(gpu)

    def has(self, path: Path) -> bool:
        return path.exists()

    def disk_under(self, folder: Path) -> Disk:
        return disk_under(folder)

    def launch(self, launch: Launch, gpus: Sequence[int]) -> "LocalWorker":
        return LocalWorker(launch, Place(self.place.address, tuple(self.place.gpus[gpu] for gpu in gpus)))

    def stop_waiting(self) -> None:
        """Nothing here waits."""


class LocalWorker:
    def __init__(self, launch: Launch, place: Place) -> None:
        self.place, self._log = place, launch.log
        module, _, function = launch.entry.partition(":")
        launch.log.parent.mkdir(parents=True, exist_ok=True)
        # The socket is made here, so its port is known at once and calls queue until the worker is ready.
        with listen_on(place.address) as listener, launch.log.open("ab") as log:
            fd, self.port, self._log_start = listener.fileno(), int(listener.getsockname()[1]), log.tell()
            self._process = LocalProcess(
                python_command(f"from {module} import {function}; {function}({fd}, {launch.settings!a})"),
                kept_fds=[fd],
                environment={
                    **accelerators.showing(place.gpus),
                    **_interface_for_gloo(place.address),
                    **launch.environment,
                },
                stdout=log,
                stderr=log,
            )

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def end(self) -> str:
        return self._process.end()

    def last_words(self) -> str:
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - _LAST_WORDS_BYTES))
            return log.read().decode(errors="replace").strip()


def listen_on(address: str) -> socket.socket:
    """On a port that the system picks."""
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def _interface_for_gloo(address: str) -> dict[str, str]:
    """Left to itself, gloo listens wherever the machine's name resolves to."""
    names = [name for name, found in psutil.net_if_addrs().items() if address in (a.address for a in found)]
    return {"GLOO_SOCKET_IFNAME": names[0]} if names and "GLOO_SOCKET_IFNAME" not in os.environ else {}
