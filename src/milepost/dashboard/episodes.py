"""A step's saved episodes: a summary of each, and any one in full, with its tokens spelled out."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from milepost.observe.samples import TOKENIZER

_SUMMARY = ("episode_id", "group_id", "reward", "advantage", "branches", "tile", "grid")
_EXCERPT_CHARACTERS = 300


class _Indexed(NamedTuple):
    summary: dict[str, Any]
    offsets: list[int]
    """Of its lines, which are too large to keep."""
    texts: set[str]


def list_episodes(path: Path, wanted: str = "") -> list[dict[str, Any]]:
    """Those whose id or conversation holds `wanted`, in any case."""
    episodes, wanted = _index(path, _stamp(path)).values(), wanted.casefold()
    return [episode.summary for episode in episodes if any(wanted in text for text in episode.texts)]


def read_episode(path: Path, episode_id: str) -> list[dict[str, Any]]:
    """Its lines. Each has `pieces`, which is its tokens' text, if the run saved a tokenizer."""
    lines = []
    with path.open("rb") as file:
        for offset in _index(path, _stamp(path))[episode_id].offsets:
            file.seek(offset)
            lines.append(json.loads(file.readline()))
    saved = path.with_name(TOKENIZER)
    if saved.exists() and (tokenizer := _tokenizer(saved, _stamp(saved))):
        lines = [line | {"pieces": list(_pieces(tokenizer, line.get("tokens", ())))} for line in lines]
    return lines


def _stamp(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


@lru_cache(maxsize=4)
def _index(path: Path, stamp: tuple[int, int]) -> dict[str, _Indexed]:
    episodes, offset = dict[str, _Indexed](), 0
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.endswith(b"\n"):  # It is still being written.
                break
            try:
                line = json.loads(text)
                episode = episodes.setdefault(line["episode_id"], _Indexed(_summarise(line), [], set()))
                episode.texts.update(text.casefold() for text in _texts(line))
                episode.summary["tokens"] += sum(line.get("loss_mask", ()))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"{path}, line {number} is damaged: {error!r}") from None
            episode.offsets.append(offset)
            offset += len(text)
    return episodes


def _texts(line: dict[str, Any]) -> Iterator[str]:
    yield from (line["episode_id"], line.get("prompt", ""), line.get("text", ""))
    for message in line.get("messages", ()):
        yield from (_text_of(message), message.get("reasoning_content") or "")
        yield from (json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls") or ())


def _text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "[image]") for part in content)


def _question(line: dict[str, Any]) -> str:
    """What the model's first reply answers. Worked examples may come before it, and tools' results after."""
    messages, turns = (
        line.get("messages", []),
        {span["turn"] for span in line.get("spans", ()) if "turn" in span},
    )
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    given = messages[: replies[-len(turns) :][0]] if turns and replies else messages
    return next((_text_of(message) for message in reversed(given) if message["role"] == "user"), "")


def _summarise(line: dict[str, Any]) -> dict[str, Any]:
    return {name: line.get(name) for name in _SUMMARY} | {
        "prompt": (line.get("prompt") or _question(line))[:_EXCERPT_CHARACTERS],
        "text": line.get("text", "")[-_EXCERPT_CHARACTERS:],  # The answer comes last.
        "is_truncated": line.get("finish") == "length" and bool(line.get("limit") or line.get("tokens")),
        "has_failed": bool(line.get("failure")),
        "turns": len(line.get("continues", ())),
        "tokens": 0,
    }


@lru_cache(maxsize=4)
def _tokenizer(path: Path, stamp: tuple[int, int]) -> Tokenizer | None:
    try:
        return Tokenizer.from_file(str(path))
    except Exception:  # The library has no class for a damaged file.
        return None


def _pieces(tokenizer: Tokenizer, ids: Sequence[int]) -> Iterator[str]:
    """A character that several tokens spell belongs to the last of them."""
    stream = DecodeStream(skip_special_tokens=False)
    for token in ids:
        try:
            yield stream.step(tokenizer, token) or ""
        except Exception:  # The library has no class for a byte that changes the text before it.
            stream = DecodeStream(skip_special_tokens=False)
            yield tokenizer.decode([token], skip_special_tokens=False)
