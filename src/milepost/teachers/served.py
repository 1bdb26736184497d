"""A teacher behind `milepost serve` or an SGLang server."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import numpy as np

from milepost.config.distill import TEACHER_TOKEN_VARIABLE
from milepost.engines.http.connection import Connection
from milepost.engines.http.scoring import scores_in, scoring_body
from milepost.engines.http.wire import DetokenizeReply, GenerateReply, Reply
from milepost.engines.protocol import EngineLost
from milepost.errors import InputError, RunError
from milepost.models import TokenScores, Wanted
from milepost.runtime.waiting import results_of
from milepost.teachers.vocabulary import check_pieces
from milepost.trace import Ints, Trace

_REQUESTS_AT_ONCE = 256
_RETRY_S = 1.0
_SPARSE_POSITIONS = 2048
"""In one request, so that its reply stays small."""
_SGLANG_POSITIONS = 32
"""SGLang scores one list of ids at all of a request's positions, so its reply grows with their square."""
_IDS_PER_CALL = 16384


class _Limits(Reply):
    """Only Milepost's server tells them."""

    vocab_size: int | None = None
    context_tokens: int | None = None


class _Card(Reply):
    max_model_len: int


class _Cards(Reply):
    data: tuple[_Card, ...]


@dataclass(frozen=True)
class ServedTeacher:
    url: str
    timeout_s: float
    vocab_size: int
    context_tokens: int
    is_native: bool

    @classmethod
    async def open(cls, url: str, timeout_s: float, tokenizer: Any) -> Self:
        """Compares the server's own tokenizer with the student's. Raises InputError."""
        try:
            async with _connected(url) as connection, asyncio.timeout(timeout_s):
                limits = await connection.ask("/model_info", None, _Limits)
                ours = {n: text for n in range(len(tokenizer)) if (text := _text_of(tokenizer, n))}
                check_pieces(url, ours, await _pieces(connection, len(tokenizer)))
                if limits.vocab_size and limits.context_tokens:
                    return cls(url, timeout_s, limits.vocab_size, limits.context_tokens, is_native=True)
                card, *_ = (await connection.ask("/v1/models", None, _Cards)).data
                return cls(url, timeout_s, len(tokenizer), card.max_model_len - 1, is_native=False)
        except (EngineLost, RunError, ValueError, TimeoutError) as error:
            raise InputError(
                f"distill.teacher: {str(error) or f'{url} does not answer'}\nStart `milepost serve` or "
                f"SGLang there with the student's tokenizer, and put its token in {TEACHER_TOKEN_VARIABLE}."
            ) from None

    async def score(self, traces: Sequence[Trace], wanted: Wanted) -> TokenScores:
        if any(span.images for trace in traces for span in trace.spans()):
            raise RunError(f"An episode holds an image, which the served teacher {self.url} is never sent.")
        room = asyncio.Semaphore(_REQUESTS_AT_ONCE)

        async def score_trace(trace: Trace, done: int) -> TokenScores:
            """Piece after piece, so that each finds its context in the server's cache."""
            parts = []
            async with room:
                for tokens, first in self._cut(trace, wanted):
                    rows = slice(done, done := done + len(tokens) - first)
                    parts.append(await self._ask(connection, tokens, first, wanted.of(rows)))
            return TokenScores.joined(parts)

        async with _connected(self.url) as connection:
            starts = accumulate((trace.sampled_tokens for trace in traces), initial=0)
            tasks = [asyncio.create_task(score_trace(*pair)) for pair in zip(traces, starts, strict=False)]
            return TokenScores.joined(await results_of(tasks))

    def _cut(self, trace: Trace, wanted: Wanted) -> Iterator[tuple[Ints, int]]:
        """Sequences that end in sampled tokens, each with the position of the first to score."""
        most = _SPARSE_POSITIONS if self.is_native or wanted.ids is None else _SGLANG_POSITIONS
        for span, _ in trace.sampled_spans():
            tokens = np.concatenate([part.tokens for part in span.path()])
            for first in range(len(tokens) - len(span.tokens), len(tokens), most):
                yield tokens[: first + most], first

    async def _ask(self, connection: Connection, tokens: Ints, first: int, wanted: Wanted) -> TokenScores:
        body, failure = scoring_body(tokens, first, wanted, self.is_native), "It has not answered."
        try:
            async with asyncio.timeout(self.timeout_s):
                while True:
                    try:
                        reply = await connection.ask("/generate", body, GenerateReply)
                    except EngineLost as error:  # It may be starting again.
                        failure = str(error)
                    else:
                        if reply.meta_info.finish_reason.type != "abort":
                            break
                        failure = "It aborted the request."
                    await asyncio.sleep(_RETRY_S)
        except TimeoutError:
            raise RunError(
                f"The teacher at {self.url} gave no scores within distill.timeout_s. {failure}"
            ) from None
        except ValueError as error:
            raise RunError(f"distill.teacher: {error}") from None
        with connection.reading("reply with scores"):
            return scores_in(reply, tokens, first, wanted)


@asynccontextmanager
async def _connected(url: str) -> AsyncIterator[Connection]:
    connection = Connection(url, os.environ.get(TEACHER_TOKEN_VARIABLE, "").strip())
    try:
        yield connection
    finally:
        await connection.close()


def _text_of(tokenizer: Any, token: int) -> str:
    return str(tokenizer.decode([token], skip_special_tokens=False))


async def _pieces(connection: Connection, size: int) -> dict[int, str]:
    """The text of each of so many ids, and of the next if the server has one."""

    async def decode(ids: range) -> dict[int, str]:
        body = {"tokens": [[token] for token in ids], "skip_special_tokens": False}
        texts = (await connection.ask("/detokenize", body, DetokenizeReply)).text
        return {token: text for token, text in zip(ids, texts, strict=True) if text}

    pieces: dict[int, str] = {}
    for start in range(0, size, _IDS_PER_CALL):
        pieces |= await decode(range(start, min(size, start + _IDS_PER_CALL)))
    with suppress(ValueError):  # Its head is not padded.
        pieces |= await decode(range(size, size + 1))
    return pieces
