import asyncio
import dataclasses
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from milepost.engines.native import engine as engine_module
from milepost.engines.native.runner import cache_bytes_per_token
from milepost.errors import RunError
from milepost.models import Wanted, head
from milepost.trace import Span, Trace
from tests.support.models import (
    VOCAB,
    byte_tokenizer,
    generate,
    load_decoder,
    load_reference,
    make_engine,
    make_trainer,
    random_tokens,
    request,
    sampled_span,
    save_model,
    weighted_loss,
)

PROMPT = random_tokens(np.random.default_rng(0), 70)


def mixed_requests():
    """Groups with a common opening, of many lengths and ways of sampling."""
    rng = np.random.default_rng(1)
    samplings = [
        {},
        {"temperature": 0.7},
        {"top_p": 0.8},
        {"top_k": 20, "top_p": 0.9},
        {"temperature": 0},
        {},
    ]
    requests = []
    for own, sampling in zip([1, 8, 24, 57, 130, 3], samplings, strict=True):
        prompt = np.concatenate([PROMPT[:40], random_tokens(rng, own)])
        for _ in range(4):
            requests.append(request(prompt, len(requests), int(rng.integers(1, 90)), **sampling))
    return requests


def drawn(completions):
    return [(reply.tokens.tolist(), reply.sampled.logprobs.tolist()) for reply in completions]


@pytest.fixture(autouse=True)
def looking_ahead(monkeypatch):
    """As an engine does on a GPU. Whole runs on a CPU test the other way."""
    monkeypatch.setattr(engine_module, "_looks_ahead", lambda *_: True)


@pytest.fixture
def cramped(monkeypatch, device):
    """Settings under which prompts are prefilled in chunks, and sequences preempted."""
    monkeypatch.setitem(engine_module._PREFILL_TOKENS, device.type, 37)
    return {"kv_cache_tokens": 512}


@pytest.mark.parametrize(("family", "settings"), [("qwen3", {}), ("mistral", {"sliding_window": 45})])
def test_sampled_and_trained_logprobs_are_bit_equal(tmp_path, device, dtype, cramped, family, settings):
    trainer = make_trainer(save_model(tmp_path, family, **settings), device, dtype, tokens_per_microbatch=300)
    requests = mixed_requests()
    replies = generate(make_engine(trainer.model, **cramped), requests)
    assert sum(reply.usage.preemptions for reply in replies) > 0

    roots = {id(r.prompt): Span(r.prompt) for r in requests}
    pairs = zip(requests, replies, strict=True)
    traces = [Trace((Span(reply.tokens, roots[id(r.prompt)], reply.sampled),)) for r, reply in pairs]
    sampled = np.concatenate([reply.sampled.logprobs for reply in replies])
    backward = trainer.forward_backward(traces, weighted_loss, {"weights": torch.ones(len(sampled))})
    assert len(sampled) > 1000
    assert np.array_equal(backward.scores.logprobs.numpy(), sampled)


def test_a_sample_does_not_depend_on_its_batch(tiny, device, dtype, cramped):
    model, requests = load_decoder(tiny, device, dtype), mixed_requests()
    together = drawn(generate(make_engine(model), requests))
    assert drawn(generate(make_engine(model, **cramped), requests[::-1]))[::-1] == together
    assert drawn(generate(make_engine(model, max_running_requests=1), requests[::3])) == together[::3]


def test_further_ids_are_scored_with_the_trainers_bits(tiny, device, dtype, cramped):
    trainer, ids = make_trainer(tiny, device, dtype), torch.randint(VOCAB, (60, 3))
    engine, asked = (
        make_engine(trainer.model, **cramped),
        [Wanted(ids, 2), Wanted(), Wanted(top_k=5), Wanted(ids)],
    )

    async def together():
        return await asyncio.gather(
            *(engine.score_as(str(n), PROMPT, 10, (), own) for n, own in enumerate(asked))
        )

    for wanted, reply in zip(asked, asyncio.run(together()), strict=True):
        scores = trainer.forward([Trace((sampled_span(PROMPT[10:], Span(PROMPT[:10])),))], wanted=wanted)
        assert np.array_equal(reply.sampled.logprobs, scores.logprobs)
        if wanted.width:
            assert np.array_equal(reply.ids, scores.ids)
            assert np.array_equal(reply.id_logprobs, scores.id_logprobs)


def test_a_group_is_prefilled_once_and_a_later_request_reuses_its_pages(tiny):
    engine = make_engine(load_decoder(tiny))
    group = generate(engine, [request(PROMPT, seed) for seed in range(4)])
    assert [reply.usage.cached_tokens for reply in group] == [0, 70, 70, 70]

    (next_turn,) = generate(engine, [request([*PROMPT[:50], 9, 9, 9])])
    assert next_turn.usage.cached_tokens == 48


def test_ids_that_the_tokenizer_lacks_survive_stop_strings_and_a_second_turn(tiny):
    engine, sampling = make_engine(load_decoder(tiny)), {"max_new_tokens": 100, "stop_strings": ("never",)}
    (first,) = generate(engine, [request(PROMPT, **sampling)])
    (second,) = generate(engine, [request([*PROMPT, *first.tokens, 9], **sampling)])
    assert first.tokens.max() >= len(byte_tokenizer())
    assert (second.finish, second.usage.cached_tokens) == ("length", 160)


async def after_passes(count):
    for _ in range(count + 1):
        await asyncio.sleep(0)


def test_cancelling_frees_the_request(tiny):
    engine = make_engine(load_decoder(tiny))

    async def cancel():
        running = asyncio.create_task(engine.generate(request(PROMPT, max_new_tokens=20)))
        await after_passes(3)
        running.cancel()
        await asyncio.wait([running])
        assert not engine.requests

    asyncio.run(cancel())


async def update_halfway(engine, new):
    running = asyncio.create_task(engine.generate(request(PROMPT, max_new_tokens=40)))
    await after_passes(20)
    await engine.update_weights(1, new.named_weights().items())
    return await running


def test_after_an_update_a_request_goes_on_as_on_a_fresh_engine(tiny, tmp_path, device):
    old, new = load_decoder(tiny, device), load_decoder(save_model(tmp_path, seed=1), device)
    engine = make_engine(old)
    mixed = asyncio.run(update_halfway(engine, new))
    assert mixed.sampled.versions.tolist() == [0] * 20 + [1] * 20
    fresh = make_engine(new)
    (rest,) = generate(fresh, [request([*PROMPT, *mixed.tokens[:20]], max_new_tokens=20)])
    assert drawn([rest]) == [(mixed.tokens[20:].tolist(), mixed.sampled.logprobs[20:].tolist())]


def test_a_kept_context_keeps_its_version_and_serves_no_other_request(tiny, tmp_path, device):
    old, new = load_decoder(tiny, device), load_decoder(save_model(tmp_path, seed=1), device)
    engine = make_engine(old, kv_on_update="keep")
    mixed = asyncio.run(update_halfway(engine, new))
    assert mixed.sampled.versions.tolist() == [0] * 20 + [1] * 20
    assert mixed.sampled.context_versions.tolist() == [0] * 40

    ids = torch.tensor([*PROMPT, *mixed.tokens]).long()[None]
    with torch.no_grad():
        context = load_reference(tiny)(ids[:, :89]).past_key_values
        logits = load_reference(tmp_path)(ids[:, 89:-1], past_key_values=context).logits[0]
    expected = logits.log_softmax(-1).gather(1, ids[0, 90:, None])[:, 0]
    assert mixed.sampled.logprobs[20:] == pytest.approx(expected.numpy(), abs=1e-4)

    next_turn = [request([*PROMPT, *mixed.tokens], 5)]
    assert drawn(generate(engine, next_turn)) == drawn(generate(make_engine(new), next_turn))


@pytest.mark.parametrize("kv_on_update", ["keep", "recompute"])
def test_a_later_turn_finds_its_kept_context_only_where_contexts_are_kept(
    tiny, tmp_path, device, kv_on_update
):
    old, new = load_decoder(tiny, device), load_decoder(save_model(tmp_path, seed=1), device)
    engine = make_engine(old, kv_on_update=kv_on_update)
    (first,) = generate(engine, [request(PROMPT, max_new_tokens=30)])
    asyncio.run(engine.update_weights(1, new.named_weights().items()))
    prompt = [*PROMPT, *first.tokens, 7]
    (second,) = generate(engine, [dataclasses.replace(request(prompt, 5), kept_version=0)])

    cached = 96 if kv_on_update == "keep" else 0
    assert (second.usage.cached_tokens, second.sampled.context_versions[0]) == (cached, 0 if cached else 1)
    ids = torch.tensor([*prompt, *second.tokens]).long()[None]
    with torch.no_grad():
        context = load_reference(tiny)(ids[:, :cached]).past_key_values if cached else None
        logits = load_reference(tmp_path)(ids[:, cached:-1], past_key_values=context).logits[0, -8:]
    expected = logits.log_softmax(-1).gather(1, ids[0, -8:, None])[:, 0]
    assert second.sampled.logprobs == pytest.approx(expected.numpy(), abs=1e-4)


def test_looking_ahead_changes_no_sample_of_those_that_stop_early(tiny, device, cramped, monkeypatch):
    stops = frozenset(range(20))
    requests = [
        dataclasses.replace(r, sampling=dataclasses.replace(r.sampling, stop_tokens=stops))
        for r in mixed_requests()
    ]
    model = load_decoder(tiny, device)
    ahead = generate(make_engine(model, **cramped), requests)
    monkeypatch.setattr(engine_module, "_looks_ahead", lambda *_: False)
    assert {reply.finish for reply in ahead} == {"stop", "length"}
    assert drawn(ahead) == drawn(generate(make_engine(model), requests))


@pytest.mark.gpu
def test_no_kernel_is_compiled_again_for_new_lengths(tiny, monkeypatch):
    import triton

    trainer, compiled = make_trainer(tiny, torch.device("cuda", 0), torch.bfloat16), []
    engine, rng = make_engine(trainer.model), np.random.default_rng(0)

    def sample_and_train(count, length):
        requests = [request(random_tokens(rng, length), seed, 3) for seed in range(count)]
        pairs = zip(requests, generate(engine, requests), strict=True)
        traces = [Trace((Span(reply.tokens, Span(r.prompt), reply.sampled),)) for r, reply in pairs]
        trainer.forward_backward(traces, lambda scores, _: {"loss": scores.logprobs.sum()}, {})

    sample_and_train(8, 100)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for count, length in [(1, 1), (1, 14), (3, 63), (16, 16), (32, 129), (7, 201)]:
        sample_and_train(count, length)
    assert not compiled


def test_a_trainer_that_comes_and_goes_changes_no_sample(tiny, device, cramped):
    model, rng = load_decoder(tiny, device), np.random.default_rng(0)
    engine = make_engine(model, **cramped)
    engine._trainer_busy_s = lambda: rng.choice([None, 10.0])
    assert drawn(generate(engine, mixed_requests())) == drawn(generate(make_engine(model), mixed_requests()))


def test_the_engine_waits_out_only_the_start_of_a_trainers_job(tiny):
    engine, busy_s = make_engine(load_decoder(tiny)), [0.0]
    engine._trainer_busy_s = lambda: busy_s[0]

    async def beside_a_long_job():
        running = asyncio.create_task(engine.generate(request(PROMPT, max_new_tokens=2)))
        await after_passes(20)
        assert not running.done()
        busy_s[0] = 10.0
        return await asyncio.wait_for(running, 60)

    assert len(asyncio.run(beside_a_long_job()).tokens) == 2


def test_nothing_is_sampled_from_half_an_update_and_no_token_is_lost(tiny):
    model = load_decoder(tiny)
    engine, weights = make_engine(model), list(model.named_weights().items())
    (undisturbed,) = generate(engine, [request(PROMPT)])

    async def fail_then_retry():
        running = asyncio.create_task(engine.generate(request(PROMPT)))
        await after_passes(3)
        with pytest.raises(ValueError, match="missing"):
            await engine.update_weights(1, [(name, weight * 0) for name, weight in weights[:3]])
        await after_passes(20)
        await engine.update_weights(1, weights)
        return await running

    reply = asyncio.run(fail_then_retry())
    assert reply.sampled.versions.tolist() == [0] * 3 + [1] * 5
    assert drawn([reply]) == drawn([undisturbed])
    with pytest.raises(ValueError, match="does not follow"):
        asyncio.run(engine.update_weights(1, weights))


def test_damaged_weights_stop_sampling_and_scoring(tiny, device):
    model = load_decoder(tiny, device)
    model.norm.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        generate(make_engine(model), [request(PROMPT)])
    with pytest.raises(RunError, match="not finite"):
        asyncio.run(make_engine(model).score(PROMPT, 1))


def trained_scores(trainer, tokens, first):
    return trainer.forward([Trace((sampled_span(tokens[first:], Span(tokens[:first])),))]).logprobs.numpy()


def test_scores_are_bit_equal_to_the_trainers_and_change_no_sample(tiny, device, dtype, cramped, monkeypatch):
    monkeypatch.setattr(head, "chunk_bytes", lambda _: 16 * VOCAB * dtype.itemsize)
    trainer, requests = make_trainer(tiny, device, dtype), mixed_requests()[::2]
    # Without its last token, each is the twin of the request before it.
    asked = [(np.int32([*r.prompt, 7]), 1 + 13 * n % len(r.prompt)) for n, r in enumerate(requests)]
    asked[-1] = (random_tokens(np.random.default_rng(2), 512), 1)
    engine = make_engine(trainer.model, **cramped)

    async def interleaved():
        pairs = zip(requests, asked, strict=True)
        calls = [(engine.generate(r), engine.score_as(f"score {r.id}", *scored)) for r, scored in pairs]
        return await asyncio.gather(*itertools.chain(*calls))

    results = asyncio.run(interleaved())
    replies, scorings = results[::2], results[1::2]
    assert any(scoring.usage.cached_tokens for scoring in scorings)
    for scoring, (tokens, first) in zip(scorings, asked, strict=True):
        assert np.array_equal(scoring.sampled.logprobs, trained_scores(trainer, tokens, first))
    assert drawn(replies) == drawn(generate(make_engine(trainer.model), requests))


@pytest.mark.parametrize("kv_on_update", ["keep", "recompute"])
def test_scoring_starts_again_after_an_update_or_a_preemption(tiny, tmp_path, device, cramped, kv_on_update):
    new = make_trainer(save_model(tmp_path, seed=1), device)
    engine = make_engine(load_decoder(tiny, device), kv_on_update=kv_on_update, **cramped)
    tokens = random_tokens(np.random.default_rng(2), 200)

    async def interrupted():
        scoring = asyncio.create_task(engine.score_as("score", tokens, 20))
        await after_passes(2)
        await engine.update_weights(1, new.model.named_weights().items())
        await after_passes(2)
        engine.retract()
        return await scoring

    scoring = asyncio.run(interrupted())
    assert (scoring.usage.preemptions, set(scoring.sampled.versions)) == (1, {1})
    assert np.array_equal(scoring.sampled.logprobs, trained_scores(new, tokens, 20))


def test_replies_are_bit_equal_however_often_the_engine_sleeps(tiny, device, dtype, cramped):
    model, requests = load_decoder(tiny, device, dtype), mixed_requests()[::3]
    engine = make_engine(model, **cramped)

    async def with_naps():
        replies, naps = asyncio.gather(*map(engine.generate, requests)), 0
        while not replies.done():
            await after_passes(20)
            await engine.sleep()
            await after_passes(2)
            await engine.wake()
            naps += 1
        assert naps > 3
        return await replies

    assert drawn(asyncio.run(with_naps())) == drawn(generate(make_engine(model), requests))


def test_sleep_lets_go_of_the_cache_and_a_failed_wake_can_be_repeated(tiny, monkeypatch):
    engine = make_engine(load_decoder(tiny))
    before = drawn(generate(engine, [request(PROMPT)]))
    memory = StorageWeakRef(engine._core._runner._cache.untyped_storage())
    assert not memory.expired()
    asyncio.run(engine.sleep())
    assert memory.expired()

    def taken(*_, **__):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", taken)
        with pytest.raises(torch.OutOfMemoryError):
            asyncio.run(engine.wake())
    assert engine.asleep
    asyncio.run(engine.wake())
    assert drawn(generate(engine, [request(PROMPT)])) == before


@pytest.mark.gpu
def test_sleep_gives_the_driver_its_memory_back_every_time(tiny):
    model, tokens = load_decoder(tiny, torch.device("cuda", 0)), 2**21
    cache_bytes = tokens * cache_bytes_per_token(model.architecture, model.dtype)
    engine, requests, reserved = make_engine(model, kv_cache_tokens=tokens), mixed_requests(), []
    before = drawn(generate(engine, requests))
    for _ in range(3):
        assert engine._core._runner._graphs
        awake = torch.cuda.memory_reserved()  # The driver's own count moves with other processes.
        asyncio.run(engine.sleep())
        assert awake - torch.cuda.memory_reserved() >= cache_bytes
        reserved.append(torch.cuda.memory_reserved())
        asyncio.run(engine.wake())
        assert drawn(generate(engine, requests)) == before
    assert reserved[2] <= reserved[1]


@pytest.mark.gpu
def test_graphs_are_captured_while_another_thread_uses_the_gpu(tiny):
    engine, requests = make_engine(load_decoder(tiny, torch.device("cuda", 0))), mixed_requests()
    before, done = drawn(generate(engine, requests)), threading.Event()

    def allocate_and_read():
        for size in itertools.count(1):
            assert torch.ones(size % 64 + 1, 2**18, device="cuda")[:, 0].sum().item() == size % 64 + 1
            if done.wait(0.001):
                return

    asyncio.run(engine.sleep())
    asyncio.run(engine.wake())
    with ThreadPoolExecutor(1) as thread:
        neighbour = thread.submit(allocate_and_read)
        try:
            after = drawn(generate(engine, requests))
        finally:
            done.set()
    neighbour.result()
    assert engine._core._runner._graphs
    assert after == before
