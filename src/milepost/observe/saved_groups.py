"""A step's saved samples, read back into the groups that the trainer was given."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, NamedTuple, Self
from zipfile import BadZipFile

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from milepost.errors import InputError
from milepost.images import Image, Placed
from milepost.observe.samples import IMAGES, KEPT_SUFFIX, ROUTES_SUFFIX, checksum_of
from milepost.trace import (
    Episode,
    Example,
    Finish,
    Group,
    Ints,
    Limit,
    Routes,
    Sampled,
    Score,
    Span,
    Trace,
    Turn,
)

_Number = Annotated[int, Field(ge=-1, lt=2**31)]


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _Placed(_Record):
    image: str = Field(pattern=r"^[0-9a-f]{64}\.[a-z]+$")
    start: int
    length: int


class _Span(_Record):
    id: int
    length: int = Field(ge=1)
    turn: int | None = Field(default=None, ge=0, le=2**20)
    temperature: float = Field(default=1.0, gt=0)
    restricted: bool = False
    context_versions: list[_Number] | None = None
    images: list[_Placed] = []


class _Line(_Record):
    example_id: str
    dataset: str = ""
    group_id: str
    episode_id: str
    step_episodes: int
    reward: float | None
    reward_parts: dict[str, float]
    turn_rewards: list[float]
    failure: str | None
    finish: Finish
    limit: Limit | None
    continues: list[int | None]
    branches: int
    spans: list[_Span]
    tokens: list[Annotated[int, Field(ge=0, lt=2**31)]]
    logprobs: list[float]
    versions: list[_Number]

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        lengths = {
            len(self.tokens),
            len(self.logprobs),
            len(self.versions),
            sum(s.length for s in self.spans),
        }
        if len(lengths) > 1 or any(
            len(s.context_versions or range(s.length)) != s.length for s in self.spans
        ):
            raise ValueError("its tokens, logprobs, versions and spans differ in length")
        turns = [span.turn for span in self.spans if span.turn is not None]
        in_order = all(earlier is None or 0 <= earlier < turn for turn, earlier in enumerate(self.continues))
        if not in_order or max([*turns, len(self.turn_rewards) - 1]) >= len(self.continues):
            raise ValueError("its spans and turn_rewards do not fit the turns in `continues`")
        if self.spans and (self.spans[0].turn is not None or self.spans[-1].turn is None):
            raise ValueError("its first span must be given, and its last sampled")
        return self


class _Beside(NamedTuple):
    """What the files beside the records hold, in the order of the spans."""

    kept: Iterator[Ints]
    routes: Iterator[tuple[int, Routes]] | None
    image: Callable[[str], Image]


def read_groups(path: Path, with_routes: bool = False) -> list[Group]:
    """Raises InputError unless the file holds its whole step."""
    try:
        lines = list(_read_lines(path))
        routes = _read_routes(path.with_suffix(ROUTES_SUFFIX)) if with_routes else None
        beside = _Beside(
            _read_kept(path.with_suffix(KEPT_SUFFIX)),
            routes,
            cache(partial(_read_image, path.parent.parent / IMAGES)),
        )
        if not lines:
            raise ValueError("it is empty")
        groups: dict[str, list[Episode]] = {}
        for (group_id, _), own in itertools.groupby(lines, lambda line: (line.group_id, line.episode_id)):
            groups.setdefault(group_id, []).append(_episode(list(own), beside))
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise InputError(f"{path} cannot be replayed: {error}. Use the file as its run wrote it.") from None
    episodes = [episode.id for group in groups.values() for episode in group]
    total = lines[0].step_episodes
    if not len(episodes) == len(set(episodes)) == total:
        raise InputError(
            f"{path} cannot be replayed: it holds {len(episodes)} episodes, and its step had {total}. "
            f"Save a run with run.saved_episodes of at least {total}, and keep its lines in order."
        )
    return [Group(group_id, tuple(episodes)) for group_id, episodes in groups.items()]


def _read_lines(path: Path) -> Iterator[_Line]:
    with path.open(encoding="utf-8-sig") as file:
        for number, text in enumerate(file, 1):
            try:
                if text.strip():
                    yield _Line.model_validate(json.loads(text))
            except ValidationError as error:
                problem = error.errors(include_input=False)[0]
                raise ValueError(
                    f"line {number}, {'.'.join(map(str, problem['loc']))}: {problem['msg']}"
                ) from None
            except (json.JSONDecodeError, RecursionError):
                raise ValueError(f"line {number} is not whole JSON") from None


def _read_kept(path: Path) -> Iterator[Ints]:
    if not path.exists():
        return iter(())
    with np.load(path) as arrays:
        return iter(np.split(arrays["ids"], arrays["counts"].cumsum()[:-1]))


def _read_routes(path: Path) -> Iterator[tuple[int, Routes]]:
    with np.load(path) as arrays:
        routes = np.split(arrays["experts"], arrays["counts"].cumsum()[:-1])
        return zip(arrays["checksums"].tolist(), routes, strict=True)


def _read_image(folder: Path, name: str) -> Image:
    if not (folder / name).is_file():
        raise InputError(f"There is no {folder / name} to replay. Save a run with run.save_images.")
    if str(image := Image.from_file(folder / name)) != name:
        raise ValueError(f"{folder / name} has changed")
    return image


def _episode(lines: list[_Line], beside: _Beside) -> Episode:
    """With what training needs, which is no text."""
    if len({line.spans[-1].id for line in lines if line.spans}) != lines[0].branches or len(lines) > max(
        lines[0].branches, 1
    ):
        raise ValueError(f"episode {lines[0].episode_id} lacks a sequence, or repeats one")
    if len({(line.reward, *line.turn_rewards) for line in lines}) > 1:
        raise ValueError(f"the lines of episode {lines[0].episode_id} disagree on its reward")
    spans: dict[int, Span] = {}
    for line in lines:
        parent, start = None, 0
        for record in line.spans:
            if record.id not in spans:
                spans[record.id] = _span(line, record, slice(start, start + record.length), parent, beside)
            parent, start = spans[record.id], start + record.length
    last = lines[-1]
    return Episode(
        last.episode_id,
        Example(last.example_id, [], dataset=last.dataset),
        Trace(tuple(spans[line.spans[-1].id] for line in lines if line.spans)),
        "",
        last.finish,
        Score(last.reward, last.reward_parts, last.failure, last.turn_rewards),
        turns=[Turn([{"role": "assistant", "content": ""}], earlier) for earlier in last.continues],
        limit=last.limit,
    )


def _span(line: _Line, record: _Span, part: slice, parent: Span | None, beside: _Beside) -> Span:
    tokens, versions = np.array(line.tokens[part], np.int32), np.array(line.versions[part], np.int32)
    routes = None
    if beside.routes:
        checksum, routes = next(beside.routes, (None, None))
        if checksum != checksum_of(tokens):
            raise ValueError(f"its {ROUTES_SUFFIX} file belongs to other samples")
    if record.turn is None:
        images = tuple(Placed(beside.image(own.image), own.start, own.length) for own in record.images)
        return Span(tokens, parent, routes=routes, images=images)
    contexts = np.array(record.context_versions or versions, np.int32)
    sampled = Sampled(np.array(line.logprobs[part], np.float32), versions, contexts, record.temperature)
    if record.restricted:
        sets = tuple(itertools.islice(beside.kept, len(tokens)))
        if len(sets) < len(tokens) or not all(token in ids for token, ids in zip(tokens, sets, strict=True)):
            raise ValueError(f"its {KEPT_SUFFIX} file is missing, or belongs to other samples")
        sampled = replace(sampled, kept=sets)
    return Span(tokens, parent, sampled, record.turn, routes)
