"""Episodes as flat records, one per root-to-leaf sequence, with all that a replay needs."""

import zlib
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from milepost.observe.text import joined, json_line
from milepost.runtime import atomic
from milepost.trace import Episode, Group, Ints, Span

KEPT_SUFFIX = ".kept.npz"
"""Beside the records: the ids that top-p or top-k kept for each token, which are too many for JSON."""
ROUTES_SUFFIX = ".routes.npz"
"""Likewise, the experts of each span's tokens, with a checksum that ties them to those tokens."""
GRID_SUFFIX = ".webp"
"""Likewise, a diffusion model's samples side by side."""
HELD_OUT = "held-out"
"""The folder among the records, with a folder of such grids for each held-out set."""
TOKENIZER = "tokenizer.json"
"""Among the records: what spells their ids, so that they can be read without the model."""
IMAGES = "images"
"""The folder beside that of the records, which holds each image under its hash."""
_COLUMNS = ("tokens", "loss_mask", "logprobs", "versions")


def write_samples(
    path: Path,
    groups: Sequence[Group],
    advantages: Mapping[str, Sequence[float]],
    max_episodes: int,
    with_routes: bool,
    encoded: Mapping[str, list[bytes]],
) -> None:
    """`encoded` holds, by episode id, what `encode_sequences` has given already."""
    total = sum(len(group.episodes) for group in groups)
    saved = list(islice(((group, episode) for group in groups for episode in group.episodes), max_episodes))
    with path.open("wb") as file:
        for group, episode in saved:
            credit = advantages.get(episode.id)
            shared = _describe(group, episode, credit) | {"step_episodes": total}
            ends = encoded.get(episode.id) or encode_sequences(episode)
            for own, end in zip(_spans(episode, credit), ends, strict=True):
                file.write(joined(json_line(shared | {"spans": own}), end))
    records = (record for _, episode in saved for _, record in episode.trace.sampled_spans())
    if kept := [ids for record in records for ids in record.kept or ()]:
        np.savez(path.with_suffix(KEPT_SUFFIX), counts=list(map(len, kept)), ids=np.concatenate(kept))
    spans = [span for _, episode in saved for span in episode.trace.spans()] if with_routes else []
    if routes := [span.routes for span in spans if span.routes is not None]:
        checksums = [checksum_of(span.tokens) for span in spans]
        np.savez(
            path.with_suffix(ROUTES_SUFFIX),
            counts=list(map(len, routes)),
            checksums=checksums,
            experts=np.concatenate(routes),
        )


def write_images(folder: Path, groups: Sequence[Group], max_episodes: int) -> None:
    episodes = islice((episode for group in groups for episode in group.episodes), max_episodes)
    for image in {placed.image for e in episodes for span in e.trace.spans() for placed in span.images}:
        if not (path := folder / str(image)).exists():
            folder.mkdir(exist_ok=True)
            atomic.write_file(path, image.data)


def checksum_of(tokens: Ints) -> int:
    return zlib.crc32(tokens.astype("<i4").tobytes())


def _describe(group: Group, episode: Episode, credit: Sequence[float] | None) -> dict[str, Any]:
    return {
        "example_id": episode.example.id,
        **({"dataset": group.dataset} if group.dataset else {}),
        "group_id": group.id,
        "episode_id": episode.id,
        "reward": episode.score.reward,
        "reward_parts": episode.score.parts,
        "turn_rewards": list(episode.score.turns),
        "failure": episode.score.failure,
        "advantage": credit and credit[0],
        "finish": episode.finish,
        "limit": episode.limit,
        "continues": [turn.continues for turn in episode.turns],
        "branches": len(episode.trace.leaves),
    }


def encode_sequences(episode: Episode) -> list[bytes]:
    """For each of its lines, the bulk: all that does not depend on its advantage."""
    if not episode.trace.leaves:  # It failed before its first reply, and that is worth a line.
        return [json_line({"text": "", "messages": episode.messages, **{name: [] for name in _COLUMNS}})]
    lines, seen = [], set[Span]()
    for leaf in episode.trace.leaves:
        columns = zip(*(_columns(span, is_new=span not in seen) for span in leaf.path()), strict=True)
        numbers = {name: np.concatenate(own).tolist() for name, own in zip(_COLUMNS, columns, strict=True)}
        texts = json_line(
            {"text": episode.turns[leaf.turn].text, "messages": episode.conversation(leaf.turn)}
        )
        # Numbers need no escaping, and Rust writes them several times as fast.
        lines.append(joined(texts, to_json(numbers, inf_nan_mode="null") + b"\n"))
        seen.update(leaf.path())
    return lines


def _spans(episode: Episode, credit: Sequence[float] | None) -> list[list[dict[str, Any]]]:
    """For each of its lines."""
    numbers = {span: number for number, span in enumerate(episode.trace.spans())}
    paths = [leaf.path() for leaf in episode.trace.leaves] or [[]]
    return [[_span(span, numbers[span], credit) for span in path] for path in paths]


def _span(span: Span, number: int, credit: Sequence[float] | None) -> dict[str, Any]:
    record: dict[str, Any] = {"id": number, "length": len(span.tokens)}
    if span.images:
        record["images"] = [placed._asdict() for placed in span.images]
    if sampled := span.sampled:
        record |= {"turn": span.turn, "advantage": credit and credit[span.turn]}
        record |= {"temperature": sampled.temperature, "restricted": sampled.kept is not None}
        if not np.array_equal(sampled.context_versions, sampled.versions):
            record["context_versions"] = sampled.context_versions
    return record


def _columns(span: Span, is_new: bool) -> tuple[NDArray[Any], ...]:
    """A span that several sequences share is trained once, so only the first has it in its mask."""
    length, sampled = len(span.tokens), span.sampled
    return (
        span.tokens,
        np.full(length, 1 if sampled and is_new else 0),
        sampled.logprobs if sampled else np.zeros(length, np.float32),
        sampled.versions if sampled else np.full(length, -1),
    )
