"""What lies under a folder, which need not exist yet."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")


class Disk(NamedTuple):
    mount: str = ""
    file_system: str = ""
    free_bytes: int = 0
    refusal: str = ""
    """Why no file can be made there. Nothing else is then known."""

    @property
    def is_memory(self) -> bool:
        return self.file_system in _IN_MEMORY


def disk_under(folder: Path) -> Disk:
    """It leaves nothing behind."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists()).resolve()
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return Disk(refusal=error.strerror or str(error))
    # Of two mounts at one place, the later hides the earlier.
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    mount = next((path for path in (nearest, *nearest.parents) if path in mounts), Path(nearest.anchor))
    return Disk(str(mount), mounts.get(mount, ""), shutil.disk_usage(nearest).free)
