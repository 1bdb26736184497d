"""Model folders that hold a step's weights still while training goes on."""

import asyncio
import errno
import shutil
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from milepost.evaluation.deadline import Deadline
from milepost.evaluation.results import NotMeasured, describe_error
from milepost.models import NamedWeights


class Snapshots:
    def __init__(
        self, folder: Path, weights: Callable[[], NamedWeights], export: Callable[[NamedWeights, Path], None]
    ) -> None:
        self._folder, self._weights, self._export = folder, weights, export
        self._writes: dict[int, Future[None]] = {}
        # One thread, so that a removal never overtakes its write. It first clears what a killed run left.
        self._disk = ThreadPoolExecutor(1, "snapshots", initializer=_remove, initargs=(folder,))

    async def take(self, step: int) -> None:
        """Returns once the trainer may change its weights. The folder is written in the background."""
        try:
            copies = await asyncio.to_thread(self._copy_to_host)
        except Exception as error:
            raise NotMeasured(f"Copying the weights to the host failed: {describe_error(error)}") from error
        self._writes[step] = self._disk.submit(self._write, copies, self._path(step))

    @asynccontextmanager
    async def use(self, step: int, deadline: Deadline) -> AsyncIterator[Path]:
        """The complete folder of a snapshot that was taken. It is removed afterwards."""
        write, path = self._writes.pop(step), self._path(step)
        try:
            await deadline.run(f"Writing the snapshot {path}", lambda: asyncio.wrap_future(write))
            yield path
        finally:
            self._disk.submit(_remove, path)

    async def close(self) -> None:
        await asyncio.to_thread(self._disk.shutdown, cancel_futures=True)
        await asyncio.to_thread(_remove, self._folder)

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:06}"

    def _copy_to_host(self) -> deque[tuple[str, Tensor]]:
        return deque((name, weight.detach().to("cpu", copy=True)) for name, weight in self._weights())

    def _write(self, copies: deque[tuple[str, Tensor]], path: Path) -> None:
        try:
            path.mkdir(parents=True)
            _check_room(path, sum(weight.nbytes for _, weight in copies))
            # The export makes its own copies, so ours are let go one by one.
            self._export((copies.popleft() for _ in range(len(copies))), path)
        except BaseException:
            _remove(path)
            raise


def read_weights(folder: Path) -> NamedWeights:
    return [weight for file in sorted(folder.glob("*.safetensors")) for weight in load_file(file).items()]


def _check_room(path: Path, needed: int) -> None:
    """Filling the disk, even for a moment, could fail the run's own writes."""
    if needed > (free := shutil.disk_usage(path).free):
        raise OSError(
            errno.ENOSPC, f"No space for {needed / 2**30:.1f} GiB: the disk has {free / 2**30:.1f} GiB free"
        )


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
