"""Runs a check on many seeded inputs. FUZZ_SEED chooses them, and FUZZ_COUNT how many each test gets."""

import asyncio
import os
import random
import resource
import signal
import sys
import traceback
from contextlib import contextmanager

import pytest

SEED = os.environ.get("FUZZ_SEED", "0")
COUNT = int(os.environ.get("FUZZ_COUNT", "0"))
HANG_S = 60
MAX_GROWTH_BYTES = 2**30
MIN_ACCEPTED_SHARE = 0.05
"""With fewer, the inputs would test little but a parser's first check."""


@pytest.fixture
def fuzz(request, tmp_path):
    def fuzz(draw, check, quick_count):
        """`draw` makes the arguments of `check` from a Random. `check` says whether they were accepted."""
        count, accepted, failures = COUNT or quick_count, 0, {}
        for number in range(count):
            case = draw(random.Random(f"{SEED}/{number}"))
            shown = f"Input {number} of FUZZ_SEED={SEED}: {case!a}"
            last_input.seek(0)
            last_input.truncate(last_input.write(shown))
            try:
                with bounded():
                    accepted += check(*case)
            except (Exception, pytest.fail.Exception) as error:
                failures.setdefault(origin_of(error), []).append(f"{shown}\n{traceback.format_exc(-4)}")
        print(f"\n{request.node.nodeid}: {count:,} inputs, {accepted / count:.0%} accepted")
        if failures:
            shortest = (f"{len(alike)} like this. {min(alike, key=len)}" for alike in failures.values())
            pytest.fail("\n".join(shortest), pytrace=False)
        assert accepted >= MIN_ACCEPTED_SHARE * count

    with (tmp_path / "last-input.txt").open("w") as last_input:  # A crash in native code prints none.
        yield fuzz


@pytest.fixture
def run():
    """Runs coroutines on one loop, so that a server lasts from one input to the next."""
    with asyncio.Runner() as runner:
        yield runner.run


@contextmanager
def bounded():
    # No parser catches pytest's failure, which is not an Exception.
    handler = signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"It hangs for {HANG_S} s."))
    signal.alarm(HANG_S)
    before = peak_bytes()
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)
    assert peak_bytes() - before < MAX_GROWTH_BYTES


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def origin_of(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return type(error), frame.filename, frame.lineno
