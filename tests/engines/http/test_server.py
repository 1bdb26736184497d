import asyncio

import pytest

from milepost.engines.http import server as server_module
from milepost.engines.http.generation import MAX_BATCH, MAX_TEXT_CHARACTERS
from milepost.runtime.http import MAX_BODY_BYTES
from tests.engines.http.served import TOKEN, run, served, until
from tests.support.models import EOS, VOCAB, byte_tokenizer

GOOD = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 1, "sampling_seed": 0}}
SCORED = GOOD | {"sampling_params": {"max_new_tokens": 0}, "return_logprob": True, "logprob_start_len": 0}
CONTROLS = [
    "/pause_generation",
    "/continue_generation",
    "/release_memory_occupation",
    "/resume_memory_occupation",
]


def sampled_with(**params):
    return GOOD | {"sampling_params": GOOD["sampling_params"] | params}


BAD_GENERATIONS = [
    (b"", "not valid JSON"),
    (b'{"input_ids": [1', "not valid JSON"),
    (b"\xff\xfe", "not valid JSON"),
    (b'{"text": "\\ud800"}', "not valid JSON"),
    (b"[" * 100_000, "not valid JSON"),
    (b'{"input_ids": [' + b"9" * 10_000 + b"]}", "not valid JSON"),
    ([GOOD], "JSON object"),
    ({}, "one of input_ids and text"),
    (GOOD | {"text": "hi"}, "one of input_ids and text"),
    *[({"input_ids": [5, token]}, "input_ids.1") for token in (-1, 2**32 + 5, 10**40, True, 5.0, "5", None)],
    ({"input_ids": "5"}, "input_ids"),
    ({"input_ids": [[[5]]]}, "input_ids"),
    ({"input_ids": []}, "ids from 0 to 271"),
    ({"input_ids": [VOCAB]}, "ids from 0 to 271"),
    (GOOD | {"input_ids": [5] * 512}, "context of 512"),
    ({"text": 5}, "text"),
    ({"text": "x" * (MAX_TEXT_CHARACTERS + 1)}, "characters of text"),
    (GOOD | {"stream": True}, "stream is not supported"),
    (GOOD | {"token_ids_logprob": [2]}, "'token_ids_logprob' is not supported"),
    (GOOD | {"top_logprobs_num": 2}, "need logprob_start_len"),
    (GOOD | {"return_logprob": 1}, "return_logprob"),
    (GOOD | {"return_sampling_mask": True}, "return_sampling_mask needs"),
    (SCORED | {"sampling_params": {}}, "a max_new_tokens of 0"),
    (SCORED | {"return_logprob": False}, "needs return_logprob"),
    *[(SCORED | {"logprob_start_len": start}, "logprob_start_len") for start in (-2, -1, 2, 2**31, True)],
    (SCORED | {"input_ids": [5, VOCAB]}, "ids from 0 to 271"),
    (SCORED | {"input_ids": [5] * 513}, "context of 512"),
    (GOOD | {"sampling_params": 3}, "sampling_params"),
    *[(GOOD | {"rid": rid}, "rid") for rid in ("", 5, ["a"], "r" * 2000)],
    (sampled_with(repetition_penalty=1.1), "'repetition_penalty' is not supported"),
    (sampled_with(custom_params={"other": 1}), "'other' is not supported"),
    (sampled_with(max_new_tokens=510), "context of 512"),
    (sampled_with(ignore_eos=True, stop_token_ids=[5]), "ignore_eos"),
    *[
        (sampled_with(**{name: value}), name)
        for name, values in {
            "max_new_tokens": [0, -1, 1.0, True, None, 10**30],
            "temperature": [-1, 1e-40, 1e300, 10**400, float("nan"), float("inf"), True, "1"],
            "top_p": [0, 1.5, float("nan")],
            "top_k": [0, -2, 1025, 2.0],
            "stop": ["", [""], [5], ["x"] * 257, "x" * 1025],
            "stop_token_ids": [[VOCAB], [-1], 5, [5] * 1025],
            "sampling_seed": [2**64, -(2**63) - 1, 0.5],
        }.items()
        for value in values
    ],
    ({"input_ids": [[5], [VOCAB]]}, "member 1 of the batch"),
    ({"input_ids": [[5], 6]}, "member 1 of the batch"),
    ({"input_ids": [[5]] * (MAX_BATCH + 1)}, "at most 4096 prompts"),
    ({"input_ids": [[5], [6]], "rid": ["a", "a"]}, "rid of its own"),
    ({"input_ids": [[5], [6]], "sampling_params": [{}]}, "1 entries, for a batch of 2"),
]
BAD_CALLS = [
    *[("/generate", body, 400, complaint) for body, complaint in BAD_GENERATIONS],
    ("/generate", b" " * (MAX_BODY_BYTES + 1), 413, "size"),
    ("/generate", None, 405, "Not Allowed"),
    ("/flush_cache", {}, 404, "Not Found"),
    ("/abort_request", {}, 400, "one of rid and abort_all"),
    *[(path, b"", 400, "not valid JSON") for path in CONTROLS],
    *[(path, {"other": 1}, 400, "'other' is not supported") for path in CONTROLS],
    ("/pause_generation", {"mode": "drain"}, 400, "'abort', 'retract' or 'in_place'"),
    ("/release_memory_occupation", {"tags": ["kv_cache", "weights"]}, 400, "'kv_cache' or 'cuda_graph'"),
    ("/update_weights", {"version": "1"}, 400, "version"),
    ("/update_weights", b"[" * 100_000, 400, "JSON"),
    ("/update_weights_from_disk", {"model_path": "x"}, 400, "weight_version"),
    ("/update_weights_from_disk", {"model_path": "x", "weight_version": "d1"}, 400, "weight_version"),
    ("/update_weights_from_disk", {"model_path": "x", "weight_version": 2**31}, 400, "weight_version"),
    ("/update_weights_from_disk", {"model_path": "x\0", "weight_version": 1}, 400, "not a folder"),
]


def test_a_bad_call_is_refused_by_name_and_the_server_still_generates(tiny):
    async def scenario():
        async with served(tiny) as server:
            _, expected = await server.call("/generate", GOOD)
            for path, body, expected_status, complaint in BAD_CALLS:
                status, reply = await server.call(path, body)
                assert status == expected_status, str(body)[:200]
                assert complaint in reply["error"]["message"], str(body)[:200]
                assert not server.engine.requests
                assert (await server.call("/generate", GOOD))[1]["output_ids"] == expected["output_ids"]

    run(scenario())


def test_every_route_but_health_needs_the_token(tiny):
    posts = ["/generate", "/abort_request", "/update_weights", "/update_weights_from_disk"]
    wrong = ["", TOKEN, "Bearer", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", "Bearer é"]

    async def scenario():
        async with served(tiny) as server:
            for headers in [{}, *({"Authorization": value} for value in wrong)]:
                for path, body in [("/model_info", None), *((path, GOOD) for path in posts + CONTROLS)]:
                    status, reply = await server.call(path, body, headers)
                    assert status == 401
                    assert "Authorization: Bearer TOKEN" in reply["error"]["message"]
                for path in ("/health", "/health_generate"):
                    assert await server.call(path, headers=headers) == (200, None)

    run(scenario())


def test_text_and_batches_give_what_single_requests_of_ids_give(tiny):
    texts, tokenizer = ["one", "and two"], byte_tokenizer()
    ids = [tokenizer.encode(text) for text in texts]
    params = [{"max_new_tokens": 3 + seed, "sampling_seed": seed} for seed in range(2)]

    async def scenario():
        async with served(tiny) as server:

            async def generate(**body):
                return (await server.call("/generate", body))[1]

            singles = [
                await generate(input_ids=ids[n], sampling_params=params[n], rid="ab"[n]) for n in (0, 1)
            ]
            assert await generate(text=texts[0], sampling_params=params[0], rid="a") == singles[0]
            assert await generate(text=texts, sampling_params=params, rid=["a", "b"]) == singles
            assert await generate(input_ids=ids, sampling_params=params, rid=["a", "b"]) == singles
            assert singles[1]["text"] == tokenizer.decode(singles[1]["output_ids"])
            unseeded = await generate(input_ids=[ids[0]] * 2, sampling_params={"ignore_eos": True})
            assert unseeded[0]["output_ids"] != unseeded[1]["output_ids"]

    run(scenario())


def test_what_stops_a_reply_stays_in_its_ids_and_leaves_its_text(tiny):
    decode = byte_tokenizer().decode

    async def scenario():
        async with served(tiny) as server:

            async def generate(seed, **params):
                body = sampled_with(max_new_tokens=60, temperature=100, sampling_seed=seed, **params)
                _, reply = await server.call("/generate", body)
                return reply["output_ids"], reply["text"], reply["meta_info"]["finish_reason"]

            endless = await asyncio.gather(*(generate(seed, ignore_eos=True) for seed in range(32)))
            seed, (ids, text, reason) = next(pair for pair in enumerate(endless) if EOS in pair[1][0])
            assert reason == {"type": "length", "length": 60}
            before = ids[: ids.index(EOS)]
            assert await generate(seed) == ([*before, EOS], decode(before), {"type": "stop", "matched": EOS})
            letter = next(character for character in text if character in "abcdefghijklmnopqr")
            ids, cut, reason = await generate(seed, ignore_eos=True, stop=letter)
            assert (cut, reason) == (text[: text.index(letter)], {"type": "stop", "matched": letter})
            assert decode(ids) == cut + letter

    run(scenario())


def test_a_batch_can_score_and_draw_and_its_scores_are_in_sglangs_form(tiny):
    async def scenario():
        async with served(tiny) as server:
            _, drawn = await server.call("/generate", GOOD | {"return_logprob": True})
            ((logprob, token, _),) = drawn["meta_info"]["output_token_logprobs"]
            batch = {
                "input_ids": [[5, 6, 7, token], [5, 6, 7]],
                "sampling_params": [SCORED["sampling_params"], GOOD["sampling_params"]],
                "logprob_start_len": [2, -1],
                "return_logprob": True,
            }
            _, (scored, again) = await server.call("/generate", batch)
        assert (scored["output_ids"], again["output_ids"]) == ([], [token])
        assert scored["meta_info"]["input_token_logprobs"] == [[None, 7, None], [logprob, token, None]]
        assert (scored["meta_info"]["prompt_tokens"], scored["meta_info"]["weight_version"]) == (4, "0")

    run(scenario())


@pytest.mark.parametrize(
    ("body", "ending"),
    [({}, ("abort", 0)), ({"mode": "retract"}, ("length", 1)), ({"mode": "in_place"}, ("length", 0))],
)
def test_the_mode_of_a_pause_decides_what_a_running_request_keeps(tiny, monkeypatch, body, ending):
    async def scenario():
        async with served(tiny) as server:
            _, whole = await server.call("/generate", long := sampled_with(max_new_tokens=8, ignore_eos=True))
            step = server.engine._step
            with monkeypatch.context() as patch:
                # The engine stands still after one pass, so the pause finds the request running.
                patch.setattr(server.engine, "_step", lambda: server.engine._core._running or step())
                call = asyncio.create_task(server.call("/generate", long))
                await until(lambda: server.engine.requests)
                assert (await server.call("/pause_generation", body))[0] == 200
            assert server.engine.paused
            assert await server.call("/health") == (200, None)
            await server.call("/continue_generation", {})
            _, reply = await call
        assert (reply["meta_info"]["finish_reason"]["type"], reply["meta_info"]["num_retractions"]) == ending
        assert reply["output_ids"] == whole["output_ids"][: 1 if ending[0] == "abort" else 8]

    run(scenario())


def test_a_sleeping_server_is_healthy_and_can_abort_a_scoring(tiny):
    async def scenario():
        async with served(tiny) as server:
            assert await server.call("/release_memory_occupation", {}) == (200, None)
            call = asyncio.create_task(server.call("/generate", SCORED | {"rid": "a"}))
            await until(lambda: server.engine.requests)
            assert await server.call("/health") == (200, None)
            await server.call("/abort_request", {"rid": "a"})
            meta_info = (await call)[1]["meta_info"]
        assert (meta_info["finish_reason"]["type"], meta_info["input_token_logprobs"]) == ("abort", [])

    run(scenario())


@pytest.fixture
def stalled(tiny):
    """Runs a scenario on a server whose two requests, "a" and "ab", wait for as long as they are let."""

    async def with_batch(scenario):
        async with served(tiny) as server:
            await server.engine.pause()
            body = {"input_ids": [[5], [6]], "rid": ["a", "ab"]}
            batch = asyncio.create_task(server.call("/generate", body))
            await until(lambda: server.engine.requests == 2)
            await scenario(server, batch)

    return lambda scenario: run(with_batch(scenario))


def test_a_taken_rid_and_a_full_queue_are_refused(stalled, monkeypatch):
    monkeypatch.setattr(server_module, "MAX_REQUESTS", 3)

    async def scenario(server, batch):
        assert (await server.call("/generate", GOOD | {"rid": "a"}))[0] == 400
        assert (await server.call("/generate", {"input_ids": [[5], [6]]}))[0] == 429
        await server.call("/abort_request", {"rid": "a"})
        assert server.engine.requests == 1
        await server.call("/abort_request", {"abort_all": True})
        assert [reply["meta_info"]["finish_reason"]["type"] for reply in (await batch)[1]] == ["abort"] * 2

    stalled(scenario)


def test_a_client_that_disconnects_aborts_its_whole_batch(stalled):
    async def scenario(server, batch):
        batch.cancel()
        await until(lambda: not server.engine.requests)
        await server.engine.resume()
        assert (await server.call("/generate", GOOD | {"rid": "a"}))[0] == 200

    stalled(scenario)


def test_scored_ids_for_no_position_are_the_callers_fault(tiny):
    params = {"max_new_tokens": 0, "custom_params": {"scored_ids": []}}
    body = {"input_ids": [5, 6], "return_logprob": True, "logprob_start_len": 0, "sampling_params": params}

    async def scenario():
        async with served(tiny) as server:
            return await server.call("/generate", body)

    status, reply = run(scenario())
    assert status == 400
    assert reply["error"]["message"].startswith("sampling_params.custom_params.scored_ids:")
