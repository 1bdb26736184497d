import asyncio
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from milepost.trace import Score, Span, Trace

EVALUATES_THE_REPLY = """
import asyncio, os, re, signal, sys, time

{kind} reward(episode):
    return eval(episode.text)
"""
PLAIN = EVALUATES_THE_REPLY.format(kind="def")
ASYNC = EVALUATES_THE_REPLY.format(kind="async def")
AWAITS_THEN_EVALUATES = """
import asyncio, os, re, time

async def reward(episode):
    await asyncio.sleep(episode.metadata["wait_s"])
    return eval(episode.text)
"""
SPIN = "re.match('(a+)+$', 'a' * 99 + 'b')"

plain_and_async = pytest.mark.parametrize("source", [PLAIN, ASYNC], ids=["plain", "async"])


def rewards(scores):
    return [score.reward for score in scores]


def test_the_reward_sees_the_episode_and_each_score_finds_its_caller(pool_of, score_all, episode):
    source = """
    def reward(episode):
        assert episode.messages[-1] == {"role": "assistant", "content": episode.text}
        assert episode.finish == "length"
        print("chatter", end="")
        return {"text": len(episode.text), "label": episode.label, "level": episode.metadata["level"]}
    """
    lengths = [*range(300), 2_000_000]
    with pool_of(source, workers=2) as pool:
        scores = score_all(pool, [episode("x" * n, -n, "length", level=2) for n in lengths])
    assert scores == [Score(2, {"text": n, "label": -n, "level": 2}) for n in lengths]


@pytest.mark.parametrize("workers", [1, 3])
def test_so_many_workers_share_the_calls(workers, pool_of, score_all, episode):
    with pool_of(PLAIN, workers=workers) as pool:
        scores = score_all(pool, [episode("time.sleep(0.2) or os.getpid()")] * 9)
    assert len(set(rewards(scores))) == workers


@plain_and_async
def test_a_failed_reward_is_never_a_number_and_the_pool_carries_on(source, pool_of, score_all, episode):
    failures = {
        "1 / 0": "ZeroDivisionError",
        "float('nan')": "nan",
        "sys.exit(3)": "SystemExit: 3",
        "os._exit(3)": "exit status 3",
        "os.kill(os.getpid(), signal.SIGKILL)": "signal 9",
    }
    with pool_of(source) as pool:
        *failed, one, declined, zero = score_all(pool, map(episode, [*failures, "1", "None", "0"]))
    assert [one, declined, zero] == [Score(1), Score(None), Score(0)]
    for score, reason in zip(failed, failures.values(), strict=True):
        assert score.reward is None
        assert reason in score.failure
    assert 'task.py", line 4, in reward' in failed[0].failure
    assert "worker.py" not in failed[0].failure


def test_a_reward_is_not_sent_the_routes_and_the_trainer_keeps_them(pool_of, score_all, episode):
    source = """
    def reward(episode):
        (span,) = episode.trace.spans()
        return int(span.tokens.sum()) if span.routes is None else None
    """
    span = Span(np.int32([3, 4]), routes=np.zeros((2, 1, 1), np.uint8))
    with pool_of(source) as pool:
        assert score_all(pool, [replace(episode(""), trace=Trace((span,)))]) == [Score(7)]
    assert span.routes is not None


def test_a_plain_reward_may_run_its_own_event_loop(pool_of, score_all, episode):
    with pool_of(PLAIN) as pool:
        assert score_all(pool, [episode("asyncio.run(asyncio.sleep(0, 5))")]) == [Score(5)]


def test_a_reward_can_declare_what_a_timeout_scores(pool_of, score_all, episode):
    with pool_of(PLAIN + "reward.on_timeout = -1", timeout_s=0.3) as pool:
        assert score_all(pool, [episode(SPIN)]) == [Score(-1)]


@plain_and_async
def test_neither_import_nor_queueing_counts_against_the_timeout(source, pool_of, score_all, episode):
    with pool_of(source + "time.sleep(0.7)", timeout_s=0.6) as pool:
        assert rewards(score_all(pool, [episode("time.sleep(0.15) or 1")] * 6)) == [1] * 6


def test_timeouts_hold_while_the_callers_loop_is_blocked(pool_of, episode):
    async def score_while_blocked(pool):
        replies = ["time.sleep(0.1) or 1", "time.sleep(1) or 1"]
        tasks = [asyncio.create_task(pool.score(episode(reply))) for reply in replies]
        await asyncio.sleep(0)
        time.sleep(1.5)
        return await asyncio.gather(*tasks)

    with pool_of(PLAIN, timeout_s=0.5) as pool:
        quick, slow = asyncio.run(score_while_blocked(pool))
    assert quick == Score(1)
    assert "timed out after 0.5 s" in slow.failure


def test_a_cancelled_call_disturbs_no_other(pool_of, episode):
    async def cancel_two(pool):
        tasks = [asyncio.create_task(pool.score(episode(f"time.sleep(0.2) or {n}"))) for n in range(3)]
        await asyncio.sleep(0.1)
        tasks[0].cancel()
        tasks[1].cancel()
        return await asyncio.wait_for(tasks[2], 20)

    with pool_of(PLAIN) as pool:
        assert asyncio.run(cancel_two(pool)) == Score(2)


def test_a_worker_that_cannot_be_replaced_fails_calls_until_it_can(pool_of, score_all, episode, tmp_path):
    with pool_of(PLAIN) as pool:
        (tmp_path / "task.py").unlink()
        _, orphan = score_all(pool, [episode("os._exit(1)"), episode("1")])
        assert "There is no file" in orphan.failure
        (tmp_path / "task.py").write_text(PLAIN)
        assert score_all(pool, [episode("1")] * 2)[-1] == Score(1)


def test_async_calls_overlap_in_one_worker(pool_of, score_all, episode):
    source = """
    import asyncio

    everyone = asyncio.Barrier(40)

    async def reward(episode):
        await everyone.wait()
        return 1
    """
    with pool_of(source, timeout_s=5) as pool:
        assert rewards(score_all(pool, [episode()] * 40)) == [1] * 40


@pytest.mark.parametrize(
    ("reply", "wait_s", "reason"),
    [("1", 999, "timed out"), (SPIN, 0.1, "timed out"), ("os._exit(3)", 0.1, "exit status 3")],
    ids=["waits", "spins", "crashes"],
)
def test_only_the_async_call_at_fault_fails(reply, wait_s, reason, pool_of, score_all, episode):
    innocent = episode("1", wait_s=0.2)
    with pool_of(AWAITS_THEN_EVALUATES, timeout_s=0.6) as pool:
        before, culprit, after = score_all(pool, [innocent, episode(reply, wait_s=wait_s), innocent])
    assert before == after == Score(1)
    assert reason in culprit.failure


def test_an_async_call_is_not_charged_while_others_block_its_worker(pool_of, score_all, episode):
    blockers = [episode("time.sleep(0.3) or 1", wait_s=0.1)] * 3
    with pool_of(AWAITS_THEN_EVALUATES, timeout_s=0.6) as pool:
        assert rewards(score_all(pool, [episode("1", wait_s=0.3), *blockers])) == [1] * 4


def test_closing_flushes_the_files_that_a_reward_keeps_open(pool_of, score_all, episode, tmp_path):
    source = "log = open(__file__ + '.log', 'w')\ndef reward(episode): return log.write(episode.text)"
    with pool_of(source) as pool:
        score_all(pool, [episode("seen")])
    assert (tmp_path / "task.py.log").read_text() == "seen"


def test_a_pool_closes_after_serving_a_caller_that_keeps_the_interpreter_busy(pool_of, episode):
    async def score_between_forward_passes(pool):
        scores = []
        for _ in range(10):
            scores.append(asyncio.ensure_future(pool.score(episode("1"))))
            await asyncio.sleep(0)
            sum(n for n in range(300_000))
        return await asyncio.gather(*scores)

    def use_pool():
        for _ in range(3):
            with pool_of(PLAIN, workers=8) as pool:
                scores.extend(asyncio.run(score_between_forward_passes(pool)))

    scores, caller = [], threading.Thread(target=use_pool, daemon=True)
    caller.start()
    caller.join(timeout=120)
    assert not caller.is_alive()
    assert scores == [Score(1.0)] * 30
