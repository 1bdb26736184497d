"""What a model cannot be asked. Each check raises ValueError."""

import numpy as np

from milepost.config import MAX_KEPT_TOKENS
from milepost.engines.protocol import Request, check_scored_range
from milepost.images import Images, lie_within
from milepost.models import Architecture, Wanted
from milepost.models.vision.processor import NoImages
from milepost.trace import Ints

_MAX_SCORES = 2**21


def check_request(request: Request, shape: Architecture) -> None:
    prompt, sampling = request.prompt, request.sampling
    _check_ids(prompt, shape, f"request {request.id} needs a prompt of")
    if not 0 < sampling.max_new_tokens <= shape.context_tokens - len(prompt):
        raise ValueError(
            f"request {request.id} does not fit a context of {shape.context_tokens} tokens: its prompt "
            f"has {len(prompt)}, and max_new_tokens is {sampling.max_new_tokens}"
        )
    if (sampling.top_k or 0) > MAX_KEPT_TOKENS:
        raise ValueError(f"request {request.id} has a top_k above {MAX_KEPT_TOKENS}")
    if sampling.records_routes and not shape.mixture:
        raise ValueError(f"request {request.id} asks for routes, but the model has no experts")
    if not 0 <= request.known_routes < len(prompt):
        raise ValueError(f"the routes of request {request.id} must start within its {len(prompt)} tokens")
    check_images(prompt, request.images, shape)


def check_scoring(tokens: Ints, first: int, images: Images, shape: Architecture, wanted: Wanted) -> None:
    _check_ids(tokens, shape, "scoring needs")
    check_scored_range(tokens, first)
    if len(tokens) > shape.context_tokens:
        raise ValueError(f"{len(tokens)} tokens to score do not fit a context of {shape.context_tokens}")
    check_images(tokens[:first], images, shape)
    if wanted.top_k > shape.vocab_size or (len(tokens) - first) * wanted.width > _MAX_SCORES:
        raise ValueError(
            f"one request scores at most {_MAX_SCORES} further ids, of {shape.vocab_size} in all"
        )
    if wanted.ids is not None:
        _check_ids(wanted.ids.numpy().ravel(), shape, "each position needs")
        if len(wanted.ids) != len(tokens) - first:
            raise ValueError(f"{len(tokens) - first} positions are scored, but {len(wanted.ids)} have ids")


def check_images(tokens: Ints, images: Images, shape: Architecture) -> None:
    if not lie_within(images, len(tokens)):
        raise ValueError(f"images must lie, in order, within the first {len(tokens)} tokens")
    for placed in images:
        if isinstance(shape.vision, NoImages):
            shape.vision.refuse()
        if not np.array_equal(tokens[placed.start : placed.end], own := shape.vision.tokens_of(placed.image)):
            raise ValueError(f"the ids from {placed.start} on are not the {len(own)} that its image has here")


def _check_ids(tokens: Ints, shape: Architecture, needs: str) -> None:
    if not len(tokens) or tokens.min() < 0 or tokens.max() >= shape.vocab_size:
        raise ValueError(f"{needs} ids from 0 to {shape.vocab_size - 1}")
