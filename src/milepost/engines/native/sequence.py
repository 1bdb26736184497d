"""A request while the engine works on it."""

from array import array
from collections.abc import Callable
from typing import Literal

import numpy as np

from milepost.engines.native.pages import PAGE_TOKENS, next_key, root_key
from milepost.engines.protocol import Completion, Request
from milepost.trace import Finish, Ints, Sampled, Usage

Decode = Callable[[list[int]], str]
_PARTIAL_CHARACTER_TOKENS = 4


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = array("i", request.prompt.astype(np.int32).tobytes())
        self.pages = array("i")
        self.computed = 0
        """Tokens whose keys and values are in `pages`, or are written by the batch under way."""
        self.cached_tokens: int | None = None
        self.preemptions = 0
        self._keys: list[bytes] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._kept: list[Ints] = []

    def page_key(self, index: int, version: int) -> bytes:
        if self._keys[:1] != [root_key(version)]:
            self._keys = [root_key(version)]
        while len(self._keys) <= index + 1:
            end = len(self._keys) * PAGE_TOKENS
            self._keys.append(next_key(self._keys[-1], self.tokens[end - PAGE_TOKENS : end].tobytes()))
        return self._keys[index + 1]

    def append(self, token: int, logprob: float, version: int, kept: Ints | None) -> None:
        self.tokens.append(token)
        self._logprobs.append(logprob)
        self._versions.append(version)
        if kept is not None:
            self._kept.append(kept)

    def finish(self, decode: Decode) -> Finish | None:
        """Why the newest token ends the reply, if it does."""
        sampling, drawn = self.request.sampling, len(self._logprobs)
        if self.tokens[-1] in sampling.stop_tokens:
            return "stop"
        if sampling.stop_strings:
            # A token is at least one byte, so a new match lies within this many of them.
            reach = max(len(string.encode()) for string in sampling.stop_strings) + _PARTIAL_CHARACTER_TOKENS
            tail = decode(self.tokens[-min(reach, drawn) :].tolist())
            if any(string in tail for string in sampling.stop_strings):
                return "stop"
        return "length" if drawn == sampling.max_new_tokens else None

    def completion(self, finish: Finish | Literal["abort"]) -> Completion:
        versions = np.array(self._versions, dtype=np.int32)
        sampled = Sampled(
            logprobs=np.array(self._logprobs, dtype=np.float32),
            versions=versions,
            context_versions=versions,  # New weights recompute the whole context.
            temperature=self.request.sampling.temperature or 1.0,
            kept=tuple(self._kept) or None,
        )
        tokens = np.array(self.tokens[len(self.request.prompt) :], dtype=np.int32)
        usage = Usage(len(self.request.prompt), self.cached_tokens or 0, self.preemptions)
        return Completion(tokens, sampled, finish, usage)
