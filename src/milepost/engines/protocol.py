"""What the rest of a run knows of an engine: token ids in; ids, log-probabilities and versions out."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from milepost.images import Images
from milepost.models import NamedWeights
from milepost.trace import Finish, Floats, Ints, Routes, Sampled, Usage

_PARTIAL_CHARACTER_TOKENS = 4


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    top_k: int | None = None
    stop_tokens: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    records_routes: bool = False
    """Only for a mixture of experts."""

    @property
    def stop_reach(self) -> int:
        """A stop string that a token completes lies within so many tokens, each being at least a byte."""
        return max(len(string.encode()) for string in self.stop_strings) + _PARTIAL_CHARACTER_TOKENS


class Affinity(NamedTuple):
    engine: int
    group: int
    """Counts the groups that have been placed on that engine."""


@dataclass(frozen=True, eq=False)
class Request:
    id: str
    prompt: Ints
    seed: int
    """64 bits. With a token's position, it is all the randomness that goes into drawing that token."""
    sampling: Sampling
    kept_version: int | None = None
    """The context version of the turn that this one continues. An engine that keeps contexts looks there."""
    affinity: Affinity | None = None
    """Requests with equal ones share a prefix, so an engine of several parts keeps them on one."""
    known_routes: int = 0
    """The experts of so many of the prompt's first tokens are not wanted again. The last one's always are."""
    images: Images = ()
    """Among the prompt's tokens. They are part of any cache's key."""
    adapter: int = 0
    """Its number, on an engine in this process that holds several."""


@dataclass(frozen=True, eq=False)
class Completion:
    tokens: Ints
    """Every token drawn, including the one that ended the reply."""
    sampled: Sampled
    finish: Finish | Literal["abort"]
    usage: Usage
    unrestricted_logprobs: Floats | None = None
    """Where only some ids were kept: each token's log-probability among all ids, if the engine tells."""
    routes: Routes | None = None
    """If asked for and any token was drawn: from `known_routes` on, up to the token before the last drawn.

    Each is from the first pass that drew a token after it, whatever was computed again later.
    """
    ids: Ints | None = None
    id_logprobs: Floats | None = None
    """`[tokens, width]`, of a scoring that wanted further ids."""


class EngineLost(Exception):
    """The engine died, hung or failed. The request is not at fault, and may go to another."""


class Generator(Protocol):
    async def generate(self, request: Request) -> Completion:
        """Concurrent calls are batched. Cancelling one aborts its request."""

    async def abort(self, request_id: str) -> None:
        """Ends a request, if it is still going, with the tokens that it has."""


class Engine(Generator, Protocol):
    """An impossible request raises ValueError. Each control may be repeated, and holds across an update."""

    async def score(self, tokens: Ints, first: int, images: Images = ()) -> Floats:
        """The log-probability of each of `tokens[first:]` given those before it, at temperature 1.

        All come from one version of the weights. It needs `1 <= first < len(tokens)`, and any
        images before `first`.
        """

    async def pause(self) -> None:
        """Once this returns, old and new requests wait for `resume`. They can still be aborted."""

    async def resume(self) -> None: ...

    async def sleep(self) -> None:
        """Frees the cache's memory for other processes, and keeps the weights. Requests wait for `wake`."""

    async def wake(self) -> None: ...


class LocalEngine(Protocol):
    """What a fleet asks of one in this process, besides requests. Others get weights through a transport."""

    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...

    async def update_weights(self, version: int, weights: NamedWeights) -> None:
        """Every token drawn after this returns is drawn by the new weights."""


def check_scored_range(tokens: Ints, first: int) -> None:
    if not 1 <= first < len(tokens):
        raise ValueError(f"of {len(tokens)} tokens, the first to score must be from 1 to {len(tokens) - 1}")
