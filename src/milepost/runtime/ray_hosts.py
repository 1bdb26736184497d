"""A Ray bundle as a `Host`, and the workers that its keeper holds, as the driver sees them."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Protocol

from milepost.errors import InputError, RunError
from milepost.runtime.disks import Disk
from milepost.runtime.ray_keeper import Ending, installation
from milepost.runtime.workers import Launch, Place

_TICK_S = 0.1
_ANSWER_S = 60.0
"""Longer than Ray takes to declare a silent machine dead."""
_LOST = Ending("the loss of its machine, or of the Ray actor that kept it", "")


class KeeperLost(Exception):
    """Its actor has died, or cannot be reached."""


class HostFailed(RunError, OSError):
    """A launch's caller takes it for the OSError that it expects. Anywhere else it stops the run."""


class Actor(Protocol):
    """One life of a `Keeper`. It starts once Ray has placed its bundle."""

    def ask(self, method: str, *arguments: object) -> Future[Any]:
        """Never blocks. The future raises KeeperLost, or HostFailed for an error in the method."""

    def kill(self) -> None: ...

    def whereabouts(self) -> str:
        """Its machine, in words for a message."""


class RayHost:
    place: Place
    threads: int

    def __init__(self, new_actor: Callable[[], Actor], wait_s: float, say: Callable[[str], None]) -> None:
        """Its keeper starts in the background. Call `meet` before anything else."""
        self._new_actor, self._wait_s, self._say = new_actor, wait_s, say
        self._actor, self._has_met = new_actor(), False
        self._asking, self._stopped_waiting = threading.Lock(), threading.Event()

    def meet(self) -> None:
        try:
            self._ask("describe")
        except HostFailed as error:
            raise InputError(str(error)) from None

    def free_bytes(self, gpu: int | None) -> int:
        return int(self._ask("free_bytes", gpu)[1])

    def has(self, path: Path) -> bool:
        return bool(self._ask("has", path)[1])

    def disk_under(self, folder: Path) -> Disk:
        return Disk(*self._ask("disk_under", folder)[1])

    def launch(self, launch: Launch, gpus: Sequence[int]) -> "RayWorker":
        key = secrets.token_hex(8)
        actor, (place, port) = self._ask("launch", key, launch, gpus)
        return RayWorker(actor, key, place, port)

    def stop_waiting(self) -> None:
        self._stopped_waiting.set()

    def _ask(self, method: str, *arguments: object) -> tuple[Actor, Any]:
        """A keeper that turns out to be lost is replaced, and the new one is asked."""
        deadline, has_said = time.monotonic() + self._wait_s, False
        with self._asking:
            while True:
                try:
                    if not self._has_met:
                        self._adopt(*self._answer(self._actor.ask("describe"), deadline))
                    return self._actor, self._answer(self._actor.ask(method, *arguments), deadline)
                except KeeperLost as loss:
                    if self._stopped_waiting.wait(_TICK_S) or time.monotonic() > deadline:
                        raise HostFailed(f"Ray cannot keep an actor running: {loss}") from None
                    if self._has_met and not has_said:
                        self._say(f"Lost {self.place}. Waiting up to {self._wait_s:g} s for a replacement.")
                    self._actor.kill()
                    self._actor, self._has_met, has_said = self._new_actor(), False, True

    def _adopt(self, place: Place, threads: int, theirs: str) -> None:
        if theirs != installation():
            raise HostFailed(
                f"The machine {place.address} has {theirs}, but this one has {installation()}. "
                "Install the same on every machine."
            )
        self.place, self.threads, self._has_met = place, threads, True

    def _answer(self, question: Future[Any], deadline: float) -> Any:
        while not wait([question], _TICK_S).done:
            if self._stopped_waiting.is_set():
                raise HostFailed("The run is ending.")
            if time.monotonic() > deadline:
                raise HostFailed(
                    f"Ray has found no machine that answers in {self._wait_s:g} s (cluster.wait_s). "
                    "See `ray status`."
                )
        try:
            return question.result()
        except HostFailed as error:
            remedy = "" if self._has_met else "\nInstall the same Milepost on every machine."
            raise HostFailed(f"On {self._actor.whereabouts()}: {error}{remedy}") from None


class RayWorker:
    def __init__(self, actor: Actor, key: str, place: Place, port: int) -> None:
        self._actor, self._key, self.place, self.port = actor, key, place, port
        self._watching: Future[Ending] = actor.ask("watch", key)
        self._ending: Ending | None = None

    def has_ended(self) -> bool:
        return self._ending is not None or self._watching.done()

    def end(self) -> str:
        return self._end().how

    def last_words(self) -> str:
        if self.has_ended():
            return self._end().last_words
        try:
            return str(self._actor.ask("last_words", self._key).result(_ANSWER_S))
        except (KeeperLost, OSError):
            return ""

    def _end(self) -> Ending:
        if not self._ending:
            if not self._watching.done():
                self._actor.ask("end", self._key)
            try:
                self._ending = self._watching.result(_ANSWER_S)
            except (KeeperLost, OSError):
                self._actor.kill()  # It may only be out of reach, and would then keep the worker alive.
                self._ending = _LOST
        return self._ending
