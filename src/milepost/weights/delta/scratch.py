"""A temporary folder. If its process is killed, the next one to make such a folder beside it removes it."""

import os
import secrets
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

_PREFIX = "milepost-mirror-"


class Scratch:
    def __init__(self, home: Path | None = None) -> None:
        """Without a `home`, it is private. With one, other machines' workers may have to read it."""
        sweep(home)
        self.path = Path(home or tempfile.gettempdir()) / f"{_PREFIX}{secrets.token_hex(8)}"
        lock = _take_lock(self.path)  # First, so that no sweep ever finds a live folder unlocked.
        self.remove = weakref.finalize(self, _remove, self.path, lock)
        self.path.mkdir(mode=0o777 if home else 0o700)


def sweep(home: Path | None = None) -> None:
    """Removes those of this user's dead processes."""
    for folder in Path(home or tempfile.gettempdir()).glob(_PREFIX + "[0-9a-f]" * 16):
        with suppress(OSError):  # It is in use, or another sweep has just taken it.
            if folder.lstat().st_uid == os.getuid():
                _remove(folder, _take_lock(folder))


def _take_lock(folder: Path) -> BaseFileLock:
    """The system drops it when its process dies."""
    lock = FileLock(folder.with_suffix(".lock"), blocking=False, thread_local=False)
    lock.acquire()
    return lock


def _remove(folder: Path, lock: BaseFileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    Path(lock.lock_file).unlink(missing_ok=True)
    lock.release()
