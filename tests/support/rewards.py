import asyncio
import zlib
from pathlib import Path


def letters(episode):
    return sum("a" <= character <= "z" for character in episode.text) / 8


def declines(episode):
    return None


def broken(episode):
    return episode.metadata["missing column"]


def fails_on_odd_samples(episode):
    if int(episode.id[-1]) % 2:
        raise RuntimeError("the judge is away")
    return {"letters": letters(episode), "bonus": 1.0}


def equals_label(episode):
    return episode.text == episode.label


def constant(episode):
    return 0.5


def flat_on_odd_prompts(episode):
    return 0.5 if int(episode.example.id) % 2 else varied(episode)


def varied(episode):
    return zlib.crc32(episode.text.encode()) / 2**32


def repeats(episode):
    tokens = episode.trace.leaves[0].tokens.tolist()
    return max(map(tokens.count, tokens))


async def slow(episode):
    await asyncio.sleep(1.5)
    return varied(episode)


async def slow_on_odd_prompts(episode):
    await asyncio.sleep(0.5 if int(episode.example.id) % 2 else 0.05)
    return varied(episode)


async def as_the_prompt_says(episode):
    """A prompt `wait for step N of PATH` is scored once that run has got there. `fail` is never scored."""
    match episode.messages[0]["content"].split():
        case ["fail"]:
            raise RuntimeError("the judge is away")
        case ["wait", "for", "step", step, "of", run]:
            metrics = Path(run, "metrics.jsonl")
            while not metrics.exists() or metrics.read_text().count("\n") < int(step):
                await asyncio.sleep(0.02)
    return letters(episode)
