"""Where SGLang's `/generate` differs from that of our own server, whose client does the rest."""

from typing import Any

from pydantic_core import to_json

from milepost.config import MAX_KEPT_TOKENS
from milepost.engines.http.wire import EncodedRoutes, GenerateBody, SamplingParams
from milepost.engines.protocol import EngineLost
from milepost.engines.sglang.images import Reading
from milepost.engines.sglang.labels import Labels
from milepost.engines.sglang.routes import read_routes
from milepost.engines.sglang.terms import Terms

Json = dict[str, Any]
_PER_TOKEN = ("output_token_logprobs", "output_token_sampling_mask", "output_token_sampling_logprobs")


def to_sglang(body: GenerateBody) -> Json:
    payload = body.model_dump(exclude_none=True, exclude={"sampling_params": {"custom_params"}})
    params = payload["sampling_params"]
    if "sampling_seed" in params:
        params["sampling_seed"] %= 2**63  # SGLang takes an int64, and its router a uint64.
    if not params["temperature"]:
        payload["return_sampling_mask"] = False  # It is the token alone, and speculative decoding has none.
    elif body.return_sampling_mask and params["top_k"] < 0:
        params["top_k"] = MAX_KEPT_TOKENS  # SGLang returns kept sets only under a top-k.
    if (first := body.sampling_params.custom_params.routes_from) is not None:
        payload |= {"return_routed_experts": True, "routed_experts_start_len": first}
    return payload


def show(payload: Json, body: GenerateBody, reading: Reading, placeholders: tuple[int, ...]) -> None:
    """Completes the payload for a model that sees, with or without images."""
    payload["input_ids"], params = reading.sent, payload["sampling_params"]
    if reading.pictures:
        payload |= {"image_data": reading.pictures, "return_prompt_token_ids": True}
    if not body.scores:
        # SGLang would read a placeholder that it draws as itself, so the reply goes on in another request.
        stops = [] if params["ignore_eos"] else params.get("stop_token_ids", [])
        params |= {"stop_token_ids": [*stops, *placeholders], "ignore_eos": False}
    elif reading.ids != body.input_ids:  # It scores the stand-ins.
        payload["token_ids_logprob"] = list(placeholders)


def check_shown(reply: Json, body: GenerateBody, reading: Reading) -> None:
    """Raises ValueError unless the server ran the ids that it should. Puts stray placeholders back."""
    meta = reply["meta_info"]
    if meta["finish_reason"]["type"] == "abort" and not reply["output_ids"]:
        meta["prompt_tokens"] = len(reading.ids)  # It may not have come to the images.
        return
    if reading.pictures:
        if reply["prompt_token_ids"] != reading.ids:
            raise ValueError("it made other tokens of a prompt with images than the trainer does")
        if meta["image_tokens"] != len(reading.ids) - len(reading.sent) + len(reading.pictures):
            raise ValueError(
                f"it put images in the place of {meta['image_tokens']} tokens, not of all theirs"
            )
    if body.scores:
        first, entries = body.logprob_start_len, meta["input_token_logprobs"]
        scored = zip(entries, (body.input_ids or [])[first:], reading.ids[first:], strict=True)
        for n, (entry, ours, read) in enumerate(scored):
            if not n and reading.pictures:  # It has no score, and SGLang calls an image's token id 0.
                entry[1] = ours
            elif ours != read:
                asked = meta["input_token_ids_logprobs"][n] if n else [[None, ours]]
                entry[:2] = {token: logprob for logprob, token, *_ in asked}[ours], ours


def from_sglang(
    reply: Json, body: GenerateBody, terms: Terms, context: int | None, adapted: int | None
) -> bytes:
    """`context` is the oldest version in the cache that the request used, or None if that is never stale.

    `adapted` is the version of the adapter that it named, if any, for SGLang labels only the base.
    Raises EngineLost for a token that our weights did not draw.
    """
    meta, tokens = reply["meta_info"], reply["output_ids"]
    drawn, routed_experts = len(tokens), meta.pop("routed_experts", None)
    if meta["finish_reason"]["type"] == "abort":  # One that was still queued has no counts.
        meta = reply["meta_info"] = _no_counts(body) | meta
        _drop_overshoot(tokens, meta, body.sampling_params, terms.placeholders)
    if not body.sampling_params.temperature:
        meta["output_token_sampling_mask"] = [[token] for token in tokens]
        meta["output_token_sampling_logprobs"] = [0.0] * len(tokens)

    labels = terms.labels
    if body.scores and meta["finish_reason"]["type"] != "abort":
        _version_of(meta["weight_version"], labels)
        last_id, scored = terms.model.architecture.vocab_size - 1, body.input_ids or []
        for entry, token in zip(meta["input_token_logprobs"], scored[body.logprob_start_len :], strict=True):
            if token == last_id:  # SGLang scores it rightly, but reports it as id 0.
                entry[1] = token
    spans = meta["weight_versions"] if tokens else []
    versions = [_version_of(span["version"], labels) for span in spans]
    if adapted is not None:
        versions = [adapted] * len(spans)
    contexts = versions if context is None else [min(context, version) for version in versions]
    for key, numbers in [("weight_versions", versions), ("context_versions", contexts)]:
        meta[key] = [span | {"version": str(number)} for span, number in zip(spans, numbers, strict=True)]

    if tokens and (first := body.sampling_params.custom_params.routes_from) is not None:
        if len(set(versions)) > 1 and meta["num_retractions"]:
            raise ValueError("its routed_experts were chosen again, by later weights than drew its tokens")
        before_reply = len(body.input_ids or ()) - first - 1
        routes = read_routes(routed_experts, before_reply + drawn, terms.shape)
        meta["routes"] = EncodedRoutes.of(routes[: before_reply + len(tokens)])
    return to_json(reply)


def aborted(body: GenerateBody) -> bytes:
    """The reply to a request that ended before any token reached us."""
    return to_json({"output_ids": [], "meta_info": {"finish_reason": {"type": "abort"}, **_no_counts(body)}})


def _drop_overshoot(tokens: list[int], meta: Json, params: SamplingParams, others: tuple[int, ...]) -> None:
    """SGLang looks for no end in the pass that an abort meets, in which drafts may add several tokens."""
    stops = {*(params.stop_token_ids or ()), *others}
    end = min([params.max_new_tokens, *(n + 1 for n, token in enumerate(tokens) if token in stops)])
    if end < len(tokens):
        for entries in (tokens, *(meta.get(key) or [] for key in _PER_TOKEN)):
            del entries[end:]
        spans = (span for span in meta["weight_versions"] if span["start"] < end)
        meta["weight_versions"] = [span | {"end": min(span["end"], end)} for span in spans]


def _no_counts(body: GenerateBody) -> Json:
    return {"prompt_tokens": len(body.input_ids or ()), "cached_tokens": 0, "num_retractions": 0}


def _version_of(label: str, labels: Labels) -> int:
    if (version := labels.version_of(label)) is None:
        raise EngineLost(f"it answered with weights that this run did not give it ({label[:80]!r})")
    return version
