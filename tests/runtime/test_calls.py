import asyncio
import errno
import threading
from types import SimpleNamespace

import pytest

from milepost import InputError, RunError
from milepost.engines.sglang.mirror import advance
from milepost.runtime.calls import Call, Unreachable, call_worker, ping, serve_calls
from milepost.runtime.machine import listen_on
from milepost.runtime.workers import LOOPBACK, TOKEN_VARIABLE, Place

TOKEN = "right"


@pytest.fixture
def served(monkeypatch):
    """A worker on a thread. Only Milepost's functions can be called, so `advance` carries a test's."""
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    listener, state = listen_on(LOOPBACK), SimpleNamespace()
    worker = SimpleNamespace(place=Place(LOOPBACK), port=listener.getsockname()[1])
    threading.Thread(target=serve_calls, args=(listener.detach(), state), daemon=True).start()

    def call(act, token=TOKEN):
        state.advance = lambda _, number: setattr(state, "folder", act(number))
        return call_worker(worker, token, Call(advance, (None, 3)))

    asyncio.run(call(str))
    return SimpleNamespace(worker=worker, call=call)


def test_a_wrong_token_runs_nothing(served):
    calls = []
    with pytest.raises(Unreachable):
        asyncio.run(served.call(calls.append, token="wrong"))
    assert not calls


@pytest.mark.parametrize(
    ("raised", "seen"), [(InputError, InputError), (FileNotFoundError, OSError), (KeyError, RunError)]
)
def test_an_error_reaches_the_caller_and_the_worker_goes_on(served, raised, seen):
    def fail(_):
        raise raised("the cause")

    with pytest.raises(seen, match="the cause"):
        asyncio.run(served.call(fail))
    assert asyncio.run(served.call(lambda n: n + 1)) == 4


def test_a_lack_of_descriptors_is_waited_out(served, monkeypatch):
    connect, attempts = asyncio.open_connection, []

    def crowded_at_first(*arguments, **options):
        attempts.append(arguments)
        if len(attempts) < 3:
            raise OSError(errno.EMFILE, "Too many open files")
        return connect(*arguments, **options)

    monkeypatch.setattr(asyncio, "open_connection", crowded_at_first)
    assert asyncio.run(served.call(str)) == "3"


def test_a_health_check_is_answered_during_a_long_call(served):
    began, may_end = threading.Event(), threading.Event()

    async def scenario():
        long = asyncio.create_task(served.call(lambda _: began.set() or may_end.wait(60)))
        await asyncio.to_thread(began.wait, 60)
        await call_worker(served.worker, TOKEN, Call(ping, aside=True))
        may_end.set()
        return await long

    assert asyncio.run(scenario())
