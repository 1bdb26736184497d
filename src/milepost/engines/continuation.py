"""A reply that was cut off, carried on by a second request."""

import bisect
import dataclasses
from collections.abc import Callable

import numpy as np

from milepost.engines.protocol import Completion, Request
from milepost.trace import Sampled, Usage


def nothing_yet(request: Request) -> Completion:
    none = np.empty(0, np.int32)
    sampled = Sampled(np.empty(0, np.float32), none, none, request.sampling.temperature or 1.0)
    return Completion(none, sampled, "abort", Usage())


def rest_of(request: Request, fragment: Completion) -> Request:
    """Randomness goes by position, so under the same weights the rest is what would have been drawn."""
    if not len(fragment.tokens):
        return request
    room = request.sampling.max_new_tokens - len(fragment.tokens)
    return dataclasses.replace(
        request,
        prompt=np.concatenate([request.prompt, fragment.tokens]),
        sampling=dataclasses.replace(request.sampling, max_new_tokens=room),
        known_routes=len(request.prompt) + len(fragment.tokens) - 1,
    )


def joined(fragment: Completion, rest: Completion) -> Completion:
    if not len(fragment.tokens):
        return rest
    first, second = fragment.sampled, rest.sampled
    sampled = Sampled(
        np.concatenate([first.logprobs, second.logprobs]),
        np.concatenate([first.versions, second.versions]),
        np.concatenate([first.context_versions, second.context_versions]),
        first.temperature,
        first.kept and first.kept + (second.kept or ()),
    )
    usage = dataclasses.replace(
        fragment.usage, preemptions=fragment.usage.preemptions + rest.usage.preemptions
    )
    routes = [part.routes for part in (fragment, rest) if part.routes is not None]
    unrestricted = [p.unrestricted_logprobs for p in (fragment, rest) if p.unrestricted_logprobs is not None]
    tokens = np.concatenate([fragment.tokens, rest.tokens])
    return Completion(
        tokens,
        sampled,
        rest.finish,
        usage,
        np.concatenate(unrestricted) if unrestricted else None,
        np.concatenate(routes) if routes else None,
    )


def ended(
    request: Request, reply: Completion, checked: int, decode: Callable[[list[int]], str]
) -> Completion:
    """Finds the ends that a cut hides: a stop string across it, and any end on the last token before it.

    The first `checked` tokens are known to hold none.
    """
    sampling, tokens = request.sampling, reply.tokens
    if len(tokens) == checked or (not checked and reply.finish != "abort"):
        return reply
    if strings := sampling.stop_strings:
        start = max(0, checked - sampling.stop_reach)

        def has_stopped(end: int) -> bool:
            text = decode(tokens[start:end].tolist())
            return any(string in text for string in strings)

        if has_stopped(len(tokens)):
            end = bisect.bisect_left(range(len(tokens)), True, lo=checked + 1, key=has_stopped)
            return _stopped_at(reply, end)
    if reply.finish == "abort" and tokens[-1] in sampling.stop_tokens:
        return dataclasses.replace(reply, finish="stop")
    if reply.finish == "abort" and len(tokens) == sampling.max_new_tokens:
        return dataclasses.replace(reply, finish="length")
    return reply


def _stopped_at(reply: Completion, end: int) -> Completion:
    whole, routes, unrestricted = reply.sampled, reply.routes, reply.unrestricted_logprobs
    sampled = Sampled(
        whole.logprobs[:end],
        whole.versions[:end],
        whole.context_versions[:end],
        whole.temperature,
        whole.kept and whole.kept[:end],
    )
    return Completion(
        reply.tokens[:end],
        sampled,
        "stop",
        reply.usage,
        None if unrestricted is None else unrestricted[:end],
        None if routes is None else routes[: len(routes) - len(reply.tokens) + end],
    )
