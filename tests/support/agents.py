"""Agents, sources and rewards for whole runs. What they note goes to the file in $NOTES."""

import asyncio
import itertools
import os
import sys
import time
from pathlib import Path

import milepost

_first, _arrivals = None, itertools.count()


def note(text):
    with open(os.environ["NOTES"], "a") as file:
        print(text, file=file)


def user(text):
    return {"role": "user", "content": text}


def noise(session):
    return session.seed % 97 / 97


def add(a: int, b: int = 1):
    """Adds two numbers."""
    return a + b


async def divide(a: float, by: float):
    return {"quotient": a / by}


async def tools(example, session):
    await milepost.run_tools(session, example.messages, [add, divide])
    return noise(session)


async def chatter(example, session):
    """It never stops by itself."""
    while True:
        example.messages.extend([await session.chat(example.messages), user("More.")])


async def dawdles(example, session):
    """All but the run's first group pause in mid-episode, until the first step has been recorded."""
    global _first
    _first = _first or example.id
    while True:
        example.messages.extend([await session.chat(example.messages), user("More.")])
        while (
            example.id != _first and len(example.messages) == 7 and not Path(os.environ["METRICS"]).exists()
        ):
            await asyncio.sleep(0.01)


async def two_turns(example, session):
    reply = await session.chat(example.messages)
    await session.chat([*example.messages, reply, user("More.")])


async def branching(example, session):
    """A turn, a retry of it, and two sub-agents at once that go on from it."""
    first = await session.chat(example.messages)
    await session.chat(example.messages)
    await asyncio.gather(*(session.chat([*example.messages, first, user(task)]) for task in "ab"))
    session.reward_turn(noise(session), first)
    return session.seed % 3


async def stepwise(example, session):
    reply = await session.chat(example.messages)
    session.reward_turn(session.seed % 5)
    await session.chat([*example.messages, reply, user("Next.")])
    return 1.0


async def by_ids(example, session):
    ids = session.tokenizer.encode(example.messages[0]["content"])
    for _ in range(3):
        drawn = await session.generate(ids, max_tokens=4)
        ids += [*drawn.ids, 9, 9]
    return drawn.logprobs[0]


async def stalls(example, session):
    await session.chat(example.messages)
    try:
        await asyncio.sleep(600)
    finally:
        note("cancelled")


def stalls_in_a_thread(example, session):
    asyncio.run(session.chat(example.messages))
    time.sleep(600)


async def unreliable(example, session):
    if example.id == "0":
        raise ConnectionError("the environment is down")
    await session.chat(example.messages)
    if example.id == "1":
        sys.exit("it gave up")
    return noise(session)


async def mostly_crashes(example, session):
    if session.seed % 4:
        raise ConnectionError("the environment is down")
    await session.chat(example.messages)
    return noise(session)


async def fails_after_its_limit(example, session):
    try:
        await chatter(example, session)
    except milepost.LimitReached:
        raise OSError("the verifier is broken") from None


async def fans_out(example, session):
    await asyncio.gather(*(session.chat(example.messages) for _ in range(5 if example.id == "0" else 1)))
    return 1.0


async def cleans_up_slowly(example, session):
    """The last to arrive stops the run, while the others wait."""
    await session.chat(example.messages)
    if (place := next(_arrivals)) == 3:
        raise milepost.InputError("stop")
    try:
        await asyncio.sleep(600)
    finally:
        await asyncio.sleep(0.1 * (place + 1))
        note("closed")


async def silent(example, session):
    return 1.0


async def swallows_everything(example, session):
    try:
        await session.chat(example.messages)
        async with session.sandbox(image="python:3" if example.id == "0" else None) as box:
            output = await box.run("sleep 60", timeout_s=0.1)
    except Exception:
        return 0.0
    return -1.0 if output.timed_out else 1.0


async def curriculum(example, rollout):
    """Three episodes of an example of its own making, of which it keeps two and rewards them itself."""
    easier = milepost.Example(f"easier {example.id}", [user("Easy.")])
    episodes = await asyncio.gather(*(rollout.episode(two_turns, easier) for _ in range(3)))
    return [episodes[0].with_reward(0), episodes[2].with_reward(rollout.version + 1)]


async def repeats_an_episode(example, rollout):
    return [await rollout.episode()] * 2


def turn_lengths(episode):
    return [len(turn.text) for turn in episode.turns]


def one(episode):
    return 1.0


def ranks(episodes):
    return [place + (episode.score.reward or 0) for place, episode in enumerate(episodes)]


def too_few(episodes):
    return [1.0]


def rows():
    return ({"question": f"What is {n} + 1?", "answer": n + 1, "level": "easy"} for n in range(4))
