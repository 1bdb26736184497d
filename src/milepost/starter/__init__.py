"""`milepost init`. It copies what is in `files/`."""

import shlex
from importlib.resources import files
from pathlib import Path

from milepost.errors import InputError

_CONFIG, _TASK = "config.toml", "my_task.py"


def write_starter(folder: Path) -> str:
    """Returns what to do next."""
    paths = [folder / _CONFIG, folder / _TASK]
    try:
        for path in paths:
            if path.exists():
                raise InputError(f"{path} exists already, so nothing was written. Give another folder.")
        (folder / "runs").mkdir(parents=True, exist_ok=True)  # So that the dashboard can start first.
        for path in paths:
            with path.open("xb") as file:
                file.write((files(__name__) / "files" / path.name).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot write {error.filename or folder}: {error.strerror}.") from None
    return (
        f"Wrote {paths[0]} and {paths[1]}. To train, and to watch from another terminal:\n"
        f"  milepost train {shlex.quote(str(paths[0]))}\n"
        f"  milepost view {shlex.quote(str(folder / 'runs'))}"
    )
