"""The JSON bodies that client and server exchange. Their names are SGLang's."""

import base64
import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from milepost.config import MAX_KEPT_TOKENS
from milepost.config.values import Temperature
from milepost.trace import Routes

_INT32_MAX = 2**31 - 1

Natural = Annotated[int, Field(ge=0, le=_INT32_MAX)]
TokenIds = Annotated[list[Natural], Field(fail_fast=True)]
_Span = Annotated[list[Natural], Field(min_length=2, max_length=2)]
Rid = Annotated[str, Field(min_length=1, max_length=1024)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
PauseMode = Literal["abort", "retract", "in_place"]
"""Requests under way end; or wait, and give up their part of the cache; or wait with it."""


class Body(BaseModel):
    """What a server is sent. Nothing in it is coerced or ignored."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _keys_are_supported(cls, data: Any) -> Any:
        # Stops at the first, where `extra="forbid"` would describe each of a million.
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                keys = ", ".join(cls.model_fields) or "none"
                raise ValueError(f"{key[:80]!r} is not supported. The keys are {keys}")
        return data


class CustomParams(Body):
    """SGLang takes any table here, and by default reads none of it."""

    only_listed_stop_tokens: bool = False
    """Unlike `ignore_eos`, this turns off the model's end tokens and leaves `stop_token_ids` on."""
    kept_version: Natural | None = None
    """The context version of the turn that this one continues, whose cached context it may use."""
    routes_from: Natural | None = None
    """Asks for the experts of each token from this position of the prompt on."""
    image_spans: Annotated[list[_Span], Field(fail_fast=True)] | None = None
    """For each of `image_data`, the position of its first placeholder and that after its last.

    If it is given, even empty, any other placeholder is known to be no image's.
    """
    scored_ids: Annotated[list[TokenIds], Field(fail_fast=True, min_length=1)] | None = None
    """For each position that is scored, equally many further ids."""


class SamplingParams(Body):
    max_new_tokens: int = Field(default=128, ge=0, le=_INT32_MAX)
    temperature: Temperature = 1.0
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = -1
    stop: Annotated[list[StopString], Field(max_length=256)] | None = None
    stop_token_ids: Annotated[TokenIds, Field(max_length=1024)] | None = None
    ignore_eos: bool = False
    sampling_seed: int | None = Field(default=None, ge=-(2**63), le=2**64 - 1)
    custom_params: CustomParams = CustomParams()

    @property
    def restricts(self) -> bool:
        """Whether tokens are drawn from a kept set rather than from all ids."""
        return self.top_k > 0 or self.top_p < 1 or not self.temperature

    @field_validator("stop", mode="before")
    @classmethod
    def _one_string_is_a_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("top_k")
    @classmethod
    def _top_k_is_off_or_in_range(cls, top_k: int) -> int:
        if top_k != -1 and not 1 <= top_k <= MAX_KEPT_TOKENS:
            raise ValueError(f"must be -1 for all ids, or from 1 to {MAX_KEPT_TOKENS}")
        return top_k


class GenerateBody(Body):
    """One request, or one member of a batch."""

    input_ids: TokenIds | None = None
    text: str | None = None
    image_data: Annotated[list[str], Field(fail_fast=True)] | None = None
    """Each in base64, or as a data URL. `input_ids` already hold all their tokens."""
    sampling_params: SamplingParams = SamplingParams()
    rid: Rid | None = None
    return_logprob: bool = False
    logprob_start_len: int = Field(default=-1, ge=-1, le=_INT32_MAX)
    """The prompt's tokens after this position are scored. With -1, none are."""
    top_logprobs_num: int = Field(default=0, ge=0, le=MAX_KEPT_TOKENS)
    """So many of the likeliest ids at each of those positions are scored too."""
    return_sampling_mask: bool = False
    stream: bool = False

    @model_validator(mode="after")
    def _can_be_answered(self) -> Self:
        if self.stream:
            raise ValueError("stream is not supported")
        if (self.input_ids is None) == (self.text is None):
            raise ValueError("give exactly one of input_ids and text")
        if len(self.image_data or ()) != len(self.sampling_params.custom_params.image_spans or ()):
            raise ValueError("sampling_params.custom_params.image_spans needs a span for each of image_data")
        if self.return_sampling_mask and not self.sampling_params.restricts:
            raise ValueError("return_sampling_mask needs top_k, a top_p below 1 or a temperature of 0")
        if self.scores != (self.sampling_params.max_new_tokens == 0):
            raise ValueError(
                "to score a prompt, give both logprob_start_len and a max_new_tokens of 0; to draw, neither"
            )
        if self.scores and (self.return_sampling_mask or not self.return_logprob):
            raise ValueError("logprob_start_len needs return_logprob, and no return_sampling_mask")
        ids = self.sampling_params.custom_params.scored_ids
        if not self.scores and (self.top_logprobs_num or ids is not None):
            raise ValueError("top_logprobs_num and scored_ids need logprob_start_len")
        if ids and len(set(map(len, ids))) > 1:
            raise ValueError("scored_ids needs equally many ids for each position")
        return self

    @property
    def scores(self) -> bool:
        return self.logprob_start_len >= 0


class DetokenizeBody(Body):
    tokens: Annotated[
        list[Annotated[TokenIds, Field(max_length=64)]], Field(fail_fast=True, max_length=16384)
    ]
    skip_special_tokens: bool = True


class AbortBody(Body):
    rid: Rid | None = None
    abort_all: bool = False

    @model_validator(mode="after")
    def _names_its_target(self) -> Self:
        if self.abort_all == (self.rid is not None):
            raise ValueError("give exactly one of rid and abort_all")
        return self


class PauseBody(Body):
    mode: PauseMode = "abort"


class ContinueBody(Body):
    """SGLang needs a body, though it may be empty."""


class MemoryBody(Body):
    """Without tags, SGLang frees the weights too. Ours never does."""

    tags: Annotated[list[Literal["kv_cache", "cuda_graph"]], Field(fail_fast=True)] | None = None
    """Ours frees both for either, since its graphs are of no use without the cache."""


class DiskUpdateBody(Body):
    model_path: str = Field(min_length=1, max_length=4096)
    weight_version: Natural

    @field_validator("weight_version", mode="before")
    @classmethod
    def _digits_are_a_number(cls, version: object) -> object:
        return int(version) if isinstance(version, str) and version.isdecimal() else version


class Reply(BaseModel):
    """What a client reads. SGLang sends more keys, which are of no concern to it."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


# SGLang calls the weights that it started with "default".
VersionLabel = Annotated[str, Field(pattern=r"^([0-9]{1,10}|default)$")]


def version_of(label: str) -> int:
    return 0 if label == "default" else int(label)


class VersionRange(Reply):
    version: VersionLabel
    start: Natural
    end: Natural


class FinishReason(Reply):
    type: Literal["stop", "length", "abort"]
    matched: int | str | None = None


class EncodedRoutes(Reply):
    """SGLang's `routed_experts` take four bytes a choice, and do not tell their shape."""

    dtype: Literal["|u1", "<i2"]
    shape: tuple[Natural, Natural, Natural]
    base64: str

    @classmethod
    def of(cls, routes: Routes) -> Self:
        data = base64.b64encode(routes.tobytes()).decode()
        return cls.model_validate({"dtype": routes.dtype.str, "shape": routes.shape, "base64": data})

    def decode(self) -> Routes:
        routes = np.frombuffer(base64.b64decode(self.base64), self.dtype)
        if len(routes) != math.prod(self.shape):
            raise ValueError(f"its routes hold {len(routes)} choices, for a shape of {list(self.shape)}")
        return routes.reshape(self.shape)


ScoredIds = list[list[tuple[float, Natural, str | None]] | None]
"""For each position from `logprob_start_len` on. The first has none."""


class MetaInfo(Reply):
    """A reply without tokens may leave out the lists, so it is their lengths that are checked."""

    finish_reason: FinishReason
    prompt_tokens: Natural
    cached_tokens: Natural
    num_retractions: Natural
    weight_versions: list[VersionRange] = []
    context_versions: list[VersionRange] | None = None
    input_token_logprobs: list[tuple[float | None, Natural, str | None]] = []
    input_top_logprobs: ScoredIds = []
    input_token_ids_logprobs: ScoredIds = []
    output_token_logprobs: list[tuple[float, Natural, str | None]] = []
    output_token_sampling_mask: list[TokenIds] = []
    output_token_sampling_logprobs: list[float] = []
    routes: EncodedRoutes | None = None


class GenerateReply(Reply):
    output_ids: TokenIds
    meta_info: MetaInfo


class DetokenizeReply(Reply):
    text: list[str]


class UpdateReply(Reply):
    success: Literal[True] = True
    message: str
    paused_s: float


class ServerInfo(Reply):
    model_path: str
    weight_version: VersionLabel
    vocab_size: int
    context_tokens: int
    cache_tokens: int
    max_running_requests: int

    @property
    def version(self) -> int:
        return version_of(self.weight_version)


def describe_problem(error: ValidationError) -> str:
    """The first one, without the value, which may be huge."""
    problem = error.errors(include_input=False)[0]
    place, message = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message
