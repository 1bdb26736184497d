"""The server's half of `/generate`: a body becomes requests to draw or score, and each gets a reply."""

import itertools
import secrets
import uuid
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import torch

from milepost.engines.http.loading import ServedModel
from milepost.engines.http.wire import EncodedRoutes, GenerateBody, SamplingParams
from milepost.engines.native.checks import check_request, check_scoring
from milepost.engines.protocol import Completion, Request, Sampling
from milepost.images import Image, Images, Placed
from milepost.models import Wanted
from milepost.models.vision.processor import ImageProcessor
from milepost.trace import Ints

MAX_BATCH = 4096
MAX_TEXT_CHARACTERS = 2**22
"""In one call. The engine stands still while they are tokenised."""
_PER_MEMBER_KEYS = [key for key in GenerateBody.model_fields if key != "stream"]
_ABORTED = {"type": "abort", "message": "Aborted"}


def split_batch(body: dict[str, Any]) -> list[dict[str, Any]] | None:
    """A body for each member, or None if this is no batch. A setting is one for all, or a list."""
    match body:
        case {"input_ids": [list(), *_] as prompts} | {"text": [_, *_] as prompts}:
            size = len(prompts)
        case _:
            return None
    if size > MAX_BATCH:
        raise ValueError(f"a batch holds at most {MAX_BATCH} prompts, and this one has {size}")
    lists = {key: body[key] for key in _PER_MEMBER_KEYS if isinstance(body.get(key), list)}
    for key, values in lists.items():
        if len(values) != size:
            raise ValueError(f"{key} has {len(values)} entries, for a batch of {size}")
    return [body | {key: values[index] for key, values in lists.items()} for index in range(size)]


def accept(model: ServedModel, body: GenerateBody) -> "Job":
    """Raises ValueError for what this model cannot do."""
    prompt = np.array(body.input_ids if body.text is None else model.encode(body.text), dtype=np.int32)
    return (_Scoring if body.scores else _Generation).of(model, body, body.rid or uuid.uuid4().hex, prompt)


def _images_of(model: ServedModel, body: GenerateBody, prompt: Ints) -> Images:
    vision, spans = model.architecture.vision, body.sampling_params.custom_params.image_spans
    if spans is None and isinstance(vision, ImageProcessor) and vision.placeholder in prompt:
        raise ValueError("the prompt holds an image's tokens. Give image_data and custom_params.image_spans")
    pairs = zip(body.image_data or (), spans or (), strict=True)
    return tuple(Placed(Image.from_base64(data), start, end - start) for data, (start, end) in pairs)


class Job(Protocol):
    """A request that the engine will take."""

    @property
    def rid(self) -> str: ...

    async def answer(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class _Scoring:
    model: ServedModel
    rid: str
    tokens: Ints
    first: int
    images: Images
    wanted: Wanted

    @classmethod
    def of(cls, model: ServedModel, body: GenerateBody, rid: str, prompt: Ints) -> Self:
        first = body.logprob_start_len + 1
        if 0 < len(prompt) <= first:
            raise ValueError(f"logprob_start_len must leave one of the {len(prompt)} tokens after it")
        ids = body.sampling_params.custom_params.scored_ids
        wanted = Wanted(None if ids is None else torch.tensor(ids, dtype=torch.long), body.top_logprobs_num)
        check_scoring(prompt, first, images := _images_of(model, body, prompt), model.architecture, wanted)
        return cls(model, rid, prompt, first, images, wanted)

    async def answer(self) -> dict[str, Any]:
        completion = await self.model.engine.score_as(
            self.rid, self.tokens, self.first, self.images, self.wanted
        )
        meta_info = _meta_info(self.model, self.rid, completion) | {"completion_tokens": 0}
        if completion.finish == "abort":
            meta_info |= {"finish_reason": _ABORTED, "input_token_logprobs": []}
        else:
            logprobs, tokens = [None, *completion.sampled.logprobs.tolist()], self.tokens[self.first - 1 :]
            meta_info["finish_reason"] = {"type": "length", "length": 0}
            meta_info["input_token_logprobs"] = list(zip(logprobs, tokens.tolist(), itertools.repeat(None)))
            meta_info |= self._further_scores(completion)
        return {"text": "", "output_ids": [], "meta_info": meta_info}

    def _further_scores(self, completion: Completion) -> dict[str, Any]:
        assert completion.ids is not None
        assert completion.id_logprobs is not None
        found, top_k = {}, self.wanted.top_k
        for key, own in (
            ("input_top_logprobs", slice(top_k)),
            ("input_token_ids_logprobs", slice(top_k, None)),
        ):
            if (ids := completion.ids[:, own]).size:
                rows = zip(completion.id_logprobs[:, own].tolist(), ids.tolist(), strict=True)
                found[key] = [None, *(list(zip(*row, itertools.repeat(None), strict=False)) for row in rows)]
        return found


@dataclass(frozen=True)
class _Generation:
    model: ServedModel
    body: GenerateBody
    request: Request

    @classmethod
    def of(cls, model: ServedModel, body: GenerateBody, rid: str, prompt: Ints) -> Self:
        params, custom = body.sampling_params, body.sampling_params.custom_params
        seed = secrets.randbits(64) if params.sampling_seed is None else params.sampling_seed % 2**64
        sampling = Sampling(
            params.max_new_tokens,
            params.temperature,
            params.top_p,
            params.top_k if params.top_k > 0 else None,
            _stop_tokens(model, params),
            tuple(params.stop or ()),
            records_routes=custom.routes_from is not None,
        )
        request = Request(
            rid,
            prompt,
            seed,
            sampling,
            custom.kept_version,
            known_routes=custom.routes_from or 0,
            images=_images_of(model, body, prompt),
        )
        check_request(request, model.architecture)
        return cls(model, body, request)

    @property
    def rid(self) -> str:
        return self.request.id

    async def answer(self) -> dict[str, Any]:
        completion = await self.model.engine.generate(self.request)
        tokens, sampled = completion.tokens.tolist(), completion.sampled
        text, finish_reason = self._ending(tokens, completion.finish)
        meta_info = _meta_info(self.model, self.rid, completion) | {
            "finish_reason": finish_reason,
            "completion_tokens": len(tokens),
            "weight_versions": _ranges(sampled.versions),
            "context_versions": _ranges(sampled.context_versions),
        }
        if self.body.return_logprob:
            unrestricted = completion.unrestricted_logprobs
            logprobs = (sampled.logprobs if unrestricted is None else unrestricted).tolist()
            meta_info["output_token_logprobs"] = list(zip(logprobs, tokens, itertools.repeat(None)))
        if self.body.return_sampling_mask:
            meta_info["output_token_sampling_mask"] = [ids.tolist() for ids in sampled.kept or ()]
            meta_info["output_token_sampling_logprobs"] = sampled.logprobs.tolist()
        if completion.routes is not None:
            meta_info["routes"] = EncodedRoutes.of(completion.routes).model_dump()
        return {"text": text, "output_ids": tokens, "meta_info": meta_info}

    def _ending(self, tokens: list[int], finish: str) -> tuple[str, dict[str, Any]]:
        """The text without what stopped it, and the finish reason."""
        sampling = self.request.sampling
        if finish == "stop" and tokens[-1] in sampling.stop_tokens:
            return self.model.pretrained.decode(tokens[:-1]), {"type": "stop", "matched": tokens[-1]}
        text = self.model.pretrained.decode(tokens)
        if finish == "stop":
            matches = [(text.index(string), string) for string in sampling.stop_strings if string in text]
            # The engine decodes only a reply's tail, which can read differently from the whole.
            end, matched = min(matches, default=(len(text), None))
            return text[:end], {"type": "stop", "matched": matched}
        if finish == "length":
            return text, {"type": "length", "length": len(tokens)}
        return text, _ABORTED


def _meta_info(model: ServedModel, rid: str, completion: Completion) -> dict[str, Any]:
    versions = completion.sampled.versions
    return {
        "id": rid,
        "prompt_tokens": completion.usage.prompt_tokens,
        "cached_tokens": completion.usage.cached_tokens,
        "num_retractions": completion.usage.preemptions,
        "weight_version": str(versions[-1] if len(versions) else model.engine.version),
    }


def _stop_tokens(model: ServedModel, params: SamplingParams) -> frozenset[int]:
    listed, size = frozenset(params.stop_token_ids or ()), model.architecture.vocab_size
    if max(listed, default=0) >= size:
        raise ValueError(f"stop_token_ids holds {max(listed)}, but the model's last id is {size - 1}")
    if params.ignore_eos and listed:
        raise ValueError(
            "ignore_eos turns off stop_token_ids too, so give one of them. To stop at these ids alone, "
            'send "custom_params": {"only_listed_stop_tokens": true}'
        )
    if params.ignore_eos or params.custom_params.only_listed_stop_tokens:
        return listed
    return listed | model.pretrained.stop_tokens


def _ranges(versions: Ints) -> list[dict[str, Any]]:
    starts = np.flatnonzero(np.diff(versions, prepend=-1)).tolist()
    return [
        {"version": str(versions[start]), "start": start, "end": end}
        for start, end in itertools.pairwise([*starts, len(versions)])
    ]
