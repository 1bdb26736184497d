"""The failures that are reported as a message rather than as a traceback of ours."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """Bad config, data or model. The message names the file, row or key, and the remedy."""


class RunError(Exception):
    """A run that started and cannot go on. The message says why."""


class RankLost(RunError):
    """One of the trainer's processes died or hung, and the others have been ended."""


class BadRequest(ValueError):
    """A session cannot answer this request. The message names the field and the remedy."""


class BadImage(ValueError):
    """The message has no full stop, so that whoever knows the image's place can put that before it."""


class UnfitImage(BadImage):
    """It is sound, and the model takes images, but none of this size."""


class LimitReached(Exception):
    """A session refuses a turn, because its episode has used up its turns or tokens, or has ended."""


class ContextFull(LimitReached):
    """The conversation leaves no room for a reply. A shorter one may still be answered."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(tokens, limit)
        self.tokens, self.limit = tokens, limit

    def __str__(self) -> str:
        return f"The conversation has {self.tokens} tokens, which fills the context of {self.limit}."


class SandboxError(Exception):
    """The sandbox itself failed, not a command in it. The episode is left unscored."""


@contextmanager
def naming(kind: str, name: str) -> Iterator[None]:
    """Says which adapter or dataset has failed. Where there is only one, it has no name."""
    try:
        yield
    except (InputError, RunError) as error:
        if name:
            error.args = (f"The {kind} {name}: {error}",)
        raise
