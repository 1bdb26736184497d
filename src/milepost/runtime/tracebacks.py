"""Tracebacks that show a user their own code."""

import traceback
from pathlib import Path

_OUR_FOLDER = Path(__file__).parents[1]


def user_traceback(error: BaseException) -> str:
    """The error as Python would print it, less our frames and those of the import system."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not _is_machinery(frame.filename)]
    return "".join(report.format()).rstrip()


def _is_machinery(filename: str) -> bool:
    path = Path(filename)
    return (
        path.is_relative_to(_OUR_FOLDER)
        or path.parent.name == "importlib"
        or filename.startswith("<frozen importlib")
    )
