"""A request while the engine works on it."""

from array import array
from collections.abc import Callable
from typing import Literal

import numpy as np

from milepost.engines.native.pages import PAGE_TOKENS, next_key, root_key
from milepost.engines.protocol import Completion, Request, Sampling
from milepost.images import Images
from milepost.models import NOTHING_MORE, Wanted
from milepost.trace import Finish, Ints, Routes, Sampled, Usage

Decode = Callable[[list[int]], str]

Draw = tuple[int, float, float, Ints | None]
"""A token, its log-probability among the kept ids and among all, and the kept ids unless they are all."""


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request, self.adapter = request, request.adapter
        self.tokens = array("i", request.prompt.astype(np.int32).tobytes())
        self.pages = array("i")
        self.computed = 0
        """Tokens whose keys and values are in `pages`, or are written by the batch under way."""
        self.context_version = 0
        """The oldest weights that computed anything in `pages`."""
        self.cached_tokens: int | None = None
        self.preemptions = 0
        self._keys: list[bytes] = []
        # Plain numbers, which the garbage collector need not visit.
        self._logprobs, self._unrestricted_logprobs = array("f"), array("f")
        self._versions, self._context_versions = array("i"), array("i")
        self._kept: list[Ints] = []
        self._routes: list[Routes] = []
        self.routed = 0
        """Tokens whose experts it has."""

    @property
    def drawn(self) -> int:
        return len(self._logprobs)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache, which holds no hidden states and so gives no logits."""
        return len(self.tokens) - 1

    def page_key(self, index: int, version: int) -> bytes:
        if self._keys[:1] != [root := root_key(version, self.adapter)]:
            self._keys = [root]
        while len(self._keys) <= index + 1:
            end = len(self._keys) * PAGE_TOKENS
            self._keys.append(next_key(self._keys[-1], self.tokens[end - PAGE_TOKENS : end].tobytes()))
        return self._keys[index + 1]

    def expect(self, row: int, version: int) -> bool:
        """A token is being drawn in this row of a pass. Returns whether it is the last that may be.

        Until `fill`, the negative `~row` holds its place.
        """
        self.tokens.append(~row)
        self._versions.append(version)
        self._context_versions.append(self.context_version)
        return len(self._versions) == self.request.sampling.max_new_tokens

    def fill(self, draw: Draw) -> None:
        self.tokens[-1], logprob, unrestricted_logprob, kept = draw
        self._logprobs.append(logprob)
        if kept is not None:
            self._kept.append(kept)
            self._unrestricted_logprobs.append(unrestricted_logprob)

    def add_routes(self, routes: Routes) -> None:
        self._routes.append(routes)
        self.routed += len(routes)

    def finish(self, decode: Decode) -> Finish | None:
        """Why the newest token ends the reply, if it does."""
        sampling, drawn = self.request.sampling, len(self._logprobs)
        if self.tokens[-1] in sampling.stop_tokens:
            return "stop"
        if sampling.stop_strings:
            tail = decode(self.tokens[-min(sampling.stop_reach, drawn) :].tolist())
            if any(string in tail for string in sampling.stop_strings):
                return "stop"
        return "length" if drawn == sampling.max_new_tokens else None

    def completion(self, finish: Finish | Literal["abort"]) -> Completion:
        sampled = Sampled(
            logprobs=np.array(self._logprobs, dtype=np.float32),
            versions=np.array(self._versions, dtype=np.int32),
            context_versions=np.array(self._context_versions, dtype=np.int32),
            temperature=self.request.sampling.temperature or 1.0,
            kept=tuple(self._kept) or None,
        )
        tokens = np.array(self.tokens[len(self.request.prompt) :], dtype=np.int32)
        usage = Usage(len(self.request.prompt), self.cached_tokens or 0, self.preemptions)
        unrestricted = np.array(self._unrestricted_logprobs, dtype=np.float32) if self._kept else None
        routes = np.concatenate(self._routes) if self._routes else None
        return Completion(tokens, sampled, finish, usage, unrestricted, routes)


class Scoring(Sequence):
    """Draws nothing: its completion holds the given tokens, with their log-probabilities.

    Whenever it gives up its pages it starts again, so that one version of the weights computes every score.
    """

    def __init__(
        self, request_id: str, tokens: Ints, first: int, images: Images = (), wanted: Wanted = NOTHING_MORE
    ) -> None:
        super().__init__(Request(request_id, tokens[:-1], 0, Sampling(max_new_tokens=0), images=images))
        self._first = first
        self.targets = tokens[1:].astype(np.int32)
        self.scores = np.zeros(len(self.targets), dtype=np.float32)
        """Like `targets`, indexed by the position that predicts the token."""
        self.wanted = wanted
        self.ids = np.zeros((len(tokens) - first, wanted.width), np.int32)
        self.id_logprobs = np.zeros(self.ids.shape, np.float32)

    @property
    def reusable(self) -> int:
        return self._first - 1

    def completion(self, finish: Finish | Literal["abort"]) -> Completion:
        scored = slice(0) if finish == "abort" else slice(self.reusable, None)
        versions = np.full_like(self.targets[scored], self.context_version)
        sampled = Sampled(self.scores[scored], versions, versions, temperature=1.0, kept=None)
        usage = Usage(len(self.targets) + 1, self.cached_tokens or 0, self.preemptions)
        return Completion(
            self.targets[scored], sampled, finish, usage, ids=self.ids, id_logprobs=self.id_logprobs
        )
