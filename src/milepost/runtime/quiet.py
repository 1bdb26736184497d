"""Keeps Hugging Face's libraries from writing over a run's own output. Each is given as its `logging`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType


@contextmanager
def without_warnings(*libraries: ModuleType) -> Iterator[None]:
    with ExitStack() as afterwards:
        for library in libraries:
            afterwards.callback(library.set_verbosity, library.get_verbosity())
            library.set_verbosity_error()
        yield


@contextmanager
def without_progress_bars(*libraries: ModuleType) -> Iterator[None]:
    with ExitStack() as afterwards:
        for library in libraries:
            if library.is_progress_bar_enabled():
                afterwards.callback(library.enable_progress_bar)
                library.disable_progress_bar()
        yield
