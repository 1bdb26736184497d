"""Where workers live. A worker is a guarded process with a socket to serve on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from milepost.runtime.disks import Disk

LOOPBACK = "127.0.0.1"
TOKEN_VARIABLE = "MILEPOST_TOKEN"
"""Secrets reach a worker in its environment, since every user of a machine can read its command line."""


class Place(NamedTuple):
    """Two workers with equal places share their hardware."""

    address: str
    gpus: tuple[str, ...] = ()
    """As CUDA_VISIBLE_DEVICES names them. There are none on a CPU."""

    def __str__(self) -> str:
        devices = f"GPU {', '.join(self.gpus)}" if self.gpus else "the CPU"
        return devices if self.address == LOOPBACK else f"{devices} of {self.address}"


class Launch(NamedTuple):
    entry: str
    """`module:function`. It is called with the descriptor of a listening socket, and with `settings`."""
    settings: str
    log: Path
    environment: Mapping[str, str]


def threads_environment(threads: int) -> dict[str, str]:
    return dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))


class Worker(Protocol):
    """It ends with `end`, or with the run's process, however that dies."""

    @property
    def place(self) -> Place: ...

    @property
    def port(self) -> int:
        """Connections to it queue until the worker accepts them."""

    def has_ended(self) -> bool:
        """Never blocks."""

    def end(self) -> str:
        """Kills it unless it has ended, and says how it did. Safe to call again."""

    def last_words(self) -> str:
        """The end of what it wrote to its log."""


class Host(Protocol):
    """A machine, or the part of one that a cluster has set aside. Its calls block, on any thread."""

    @property
    def place(self) -> Place:
        """With all the GPUs that are ours. It changes when a cluster replaces a lost machine."""

    @property
    def threads(self) -> int:
        """For all the workers at this address together."""

    def free_bytes(self, gpu: int | None) -> int:
        """Of one of its GPUs, or else of its own memory."""

    def has(self, path: Path) -> bool: ...

    def disk_under(self, folder: Path) -> Disk: ...

    def launch(self, launch: Launch, gpus: Sequence[int]) -> Worker:
        """The worker sees these GPUs alone, numbered from 0. Raises OSError if it cannot be started."""

    def stop_waiting(self) -> None:
        """The run is ending. A call that waits for a lost machine's replacement, now or later, gives up."""


@dataclass(frozen=True)
class Slot:
    """Room for one worker."""

    host: Host
    gpus: tuple[int, ...] = ()
    """Positions among the host's."""

    @property
    def place(self) -> Place:
        whole = self.host.place
        return Place(whole.address, tuple(whole.gpus[gpu] for gpu in self.gpus))

    def free_bytes(self) -> int:
        return min(map(self.host.free_bytes, self.gpus or [None]))

    def launch(self, launch: Launch) -> Worker:
        return self.host.launch(launch, self.gpus)


class Need(NamedTuple):
    """So many hosts, each with so many GPUs of one machine."""

    hosts: int
    gpus_each: int
    settings: str
    """What asks for them, in words for a message: "train.ranks is 8"."""


class Cluster(Protocol):
    @property
    def has_gpus(self) -> bool: ...

    def reserve(self, needs: Mapping[str, Need]) -> dict[str, list[Host]]:
        """By role, with the hosts of one machine next to each other. Raises InputError if it has too few."""

    def other_machines(self) -> list[Host]:
        """One of the reserved hosts of each machine, but for the one that this process is on."""
