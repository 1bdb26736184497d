"""A mixture of experts on a real server: its routes, and its weights."""

import asyncio
import base64
import shutil
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import AsyncMock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from milepost import InputError
from milepost.engines.continuation import joined, rest_of
from milepost.engines.sglang.routed import RoutedFleet
from milepost.engines.sglang.server import SglangServer
from milepost.engines.sglang.witnesses import witness_of
from milepost.models.architecture import dtype_of
from milepost.trace import Span, Trace
from tests.engines.contract import (
    LONG,
    NEAR,
    PROMPT,
    assert_near,
    in_loop,
    let_others_advance,
    logprobs,
    start,
    until_caught,
)
from tests.engines.sglang.test_updates import sending, train_a_little, write
from tests.support.models import byte_tokenizer, load_reference, make_trainer, request
from tests.support.routes import reference_routes, trace_of_reply
from tests.support.sglang_servers import (
    ROUTER,
    ROUTES,
    Server,
    attach,
    mixture_server,
    save_mixture,
    shared_server,
    terms_for,
)

pytestmark = pytest.mark.environment("sglang")
TRANSPORTS = ("broadcast", "disk-delta")
routed = partial(request, records_routes=True)


@pytest.fixture
def real():
    return mixture_server()


@asynccontextmanager
async def opened(real, transport="broadcast", **settings):
    """Any warning would be of a weaker proof."""
    terms = terms_for(real.model, transport, pytest.fail, routes=True, **settings)
    async with attach(real.url, terms) as server:
        await server.room()
        await server.take_folder(0, real.model)
        yield server


def expected_routes(folder, asked, reply):
    tokens = np.concatenate([asked.prompt, reply.tokens[:-1]])
    return reference_routes(load_reference(folder), tokens)[asked.known_routes :]


def assert_routed_as_by_transformers(folder, asked, reply):
    np.testing.assert_array_equal(np.sort(reply.routes), expected_routes(folder, asked, reply))


def with_routers(model, folder, change):
    weights = load_file(shutil.copytree(model, folder) / "model.safetensors")
    routers = (name for name in weights if ".mlp.gate." in name)
    save_file(weights | {name: change(weights[name]) for name in routers}, folder / "model.safetensors")
    return folder


@in_loop
async def test_routes_are_the_servers_own_and_transformers_through_the_cache_and_a_second_turn(real):
    asked = routed(PROMPT, temperature=0)
    async with opened(real) as server:
        fresh, cached = [await server.client.generate(asked) for _ in range(2)]
        history = [*PROMPT, *fresh.tokens]
        later = replace(routed([*history, 7, 8, 9]), known_routes=len(history) - 1)
        second = await server.client.generate(later)
        assert (await server.client.generate(request(PROMPT))).routes is None
    params = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": PROMPT.tolist(), "sampling_params": params, "return_routed_experts": True}
    raw = np.frombuffer(
        base64.b64decode(real.call("/generate", body)[1]["meta_info"]["routed_experts"]), "<i4"
    )

    assert [reply.usage.cached_tokens for reply in (fresh, cached, second)] == [0, 69, 77]
    assert (fresh.routes.dtype, second.routes.shape) == (np.uint8, (11, 2, 3))
    np.testing.assert_array_equal(cached.routes, raw.reshape(77, 3, 3)[:, 1:])
    for each, reply in [(asked, fresh), (asked, cached), (later, second)]:
        assert_routed_as_by_transformers(real.model, each, reply)


@in_loop
async def test_an_aborted_reply_has_its_routes_and_can_be_carried_on(real):
    async def attempt():
        call = start(engine, asked)
        await let_others_advance(engine)
        await engine.abort(asked.id)
        fragment = await call
        return fragment if 0 < len(fragment.tokens) < LONG else None

    async with opened(real) as server:
        engine, asked = server.client, routed(PROMPT, 0, LONG)
        fragment = await until_caught(attempt)
        whole = joined(fragment, await engine.generate(rest_of(asked, fragment)))
    assert (fragment.finish, len(whole.tokens)) == ("abort", LONG)
    for reply in (fragment, whole):
        assert_routed_as_by_transformers(real.model, asked, reply)


@pytest.mark.parametrize("kv_on_update", ["recompute", "keep"])
@in_loop
async def test_the_first_routes_outlast_new_routers_in_mid_request(real, tmp_path, kv_on_update):
    swapped, asked = with_routers(real.model, tmp_path / "swapped", torch.neg), routed(PROMPT, 0, LONG)
    async with opened(real, kv_on_update=kv_on_update) as server:
        call = start(server.client, asked)
        await let_others_advance(server.client)
        print(f"It stood still for {await server.take_folder(1, swapped):.2f} s")
        reply = await call

    versions, routes = reply.sampled.versions.tolist(), np.sort(reply.routes)
    drawn = versions.count(0)
    assert 0 < drawn < LONG == drawn + versions.count(1)
    old, new = (expected_routes(folder, asked, reply) for folder in (real.model, swapped))
    cut = len(PROMPT) + drawn - 1
    assert (old[:, 0] != new[:, 0]).any(-1).mean() > 0.9
    np.testing.assert_array_equal(routes[:cut], old[:cut])
    assert (routes[cut:, 0] != old[cut:, 0]).any(-1).mean() > 0.9
    if kv_on_update == "recompute":
        np.testing.assert_array_equal(routes[cut:], new[cut:])
        assert reply.sampled.context_versions.tolist() == versions
        assert_near(reply.sampled.logprobs[drawn:], logprobs(swapped, reply.tokens)[drawn:])
    else:
        # The first mixture layer follows a dense one, which has not changed. The second reads the old cache.
        np.testing.assert_array_equal(routes[cut:, 0], new[cut:, 0])
        assert set(reply.sampled.context_versions) == {0}
        assert abs(reply.sampled.logprobs - logprobs(swapped, reply.tokens))[drawn:].mean() > 100 * NEAR


@in_loop
async def test_a_reply_meets_many_updates_behind_smg_and_still_ends_at_its_stop_string(real, tmp_path):
    terms, warnings = terms_for(real.model, routes=True), []
    launchers, log = [partial(attach, real.url, terms)], tmp_path / "smg.log"
    async with RoutedFleet(launchers, None, "engine", warnings.append, ROUTER, terms, log) as fleet:
        await fleet.load_folder(0, real.model)
        tokens = (await fleet.generate(routed(PROMPT, 0, LONG + 40))).tokens.tolist()
        # It is too long for any one part to hold.
        whole_text = byte_tokenizer().decode(tokens[:-20])
        asked = replace(routed(PROMPT, 0, LONG + 40, stop_strings=(whole_text[:-2],)), known_routes=5)
        call = start(fleet, asked)
        for version in range(1, 7):
            await let_others_advance(fleet)
            await fleet.load_folder(version, real.model)
        reply = await call
    assert (reply.finish, warnings) == ("stop", [])
    assert len(set(reply.sampled.versions)) > 5
    assert reply.tokens.tolist() == tokens[: len(reply.tokens)]
    assert whole_text[:-2] in byte_tokenizer().decode(reply.tokens)
    assert whole_text[:-2] not in byte_tokenizer().decode(reply.tokens[:-1])
    assert_routed_as_by_transformers(real.model, asked, reply)


async def gaps(engine, folder, dtype=torch.float32):
    """Between sampled and trained log-probabilities, with the routes and without."""
    requests = [routed(PROMPT[: 20 + seed], seed, 32) for seed in range(8)]
    replies = await asyncio.gather(*map(engine.generate, requests))
    sampled = np.concatenate([reply.sampled.logprobs for reply in replies])
    bare = [
        Trace((Span(r.tokens, Span(q.prompt), r.sampled),)) for q, r in zip(requests, replies, strict=True)
    ]
    trainer = make_trainer(folder, dtype=dtype)
    replayed, free = (
        abs(trainer.forward(traces).logprobs.numpy() - sampled)
        for traces in (list(map(trace_of_reply, requests, replies)), bare)
    )
    for name, gap in [("with", replayed), ("without", free)]:
        print(f"The gap of {len(gap)} tokens {name} replay: mean {gap.mean():.2g}, largest {gap.max():.2g}")
    return replayed, free


@in_loop
async def test_replay_closes_the_gap_that_nearly_tied_routers_open(real, tmp_path):
    def nearly_tied(weight):
        return weight[:1] + 1e-6 * weight if weight.ndim == 2 else 0 * weight

    tied = with_routers(real.model, tmp_path / "tied", nearly_tied)
    async with opened(real) as server:
        await server.take_folder(1, tied)
        replayed, free = await gaps(server.client, tied)
    assert replayed.max() < NEAR
    assert free.mean() > 100 * NEAR


async def assert_updates_are_proved(real, transport, tmp_path, dtype=torch.float32):
    """Buckets are smaller than a layer's experts. Then one bit of one expert goes wrong."""
    (folder := tmp_path / transport).mkdir()
    stored = load_file(real.model / "model.safetensors")
    weights = {name: tensor.to(dtype_of(name, dtype), copy=True) for name, tensor in stored.items()}
    async with (
        sending(transport, weights, folder, 2**15) as send,
        opened(real, transport, dtype=dtype) as server,
    ):
        for version in (1, 2):
            train_a_little(weights)
            assert await send(version, server) > 0
        held = real.checksum()
        await server.take_folder(3, right := write(weights, folder / "right"))
        assert real.checksum() == held

        name = max(name for name in weights if "experts.3." in name or "input_linear" in name)
        weights[name].view(torch.uint8).view(-1)[-4] ^= 1
        with pytest.raises(
            ValueError, match=r"1 of \d+ checksums differ, first that of .*experts\.w13_weight"
        ):
            await server._prover.prove(4, witness_of(weights))
        await server.take_folder(4, right)


@in_loop
async def test_experts_routers_and_their_bias_are_proved_bit_for_bit(real, tmp_path):
    await assert_updates_are_proved(real, "broadcast", tmp_path)


@pytest.mark.long
@in_loop
async def test_a_server_that_does_not_tell_its_experts_is_refused():
    real = shared_server()
    async with attach(real.url, terms_for(real.model, routes=True)) as server:
        with pytest.raises(
            InputError, match=rf"Start it with {ROUTES}, or set train\.replay_routing = false"
        ):
            await server.room()


WIDE = {"moe_intermediate_size": 64, "intermediate_size": 128}
"""On a CPU, SGLang pads narrower ones for two ranks."""


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", "--tp-size 2"),
        ("mixtral", "--tp-size 1"),
        ("granitemoe", "--tp-size 2"),
        ("glm4_moe", "--tp-size 2"),
        ("glm4_moe", "--dtype bfloat16"),
    ],
)
@in_loop
async def test_each_family_tells_its_routes_and_takes_its_weights(tmp_path, family, options):
    dtype = torch.bfloat16 if "bfloat16" in options else torch.float32
    real = Server(save_mixture(tmp_path / "model", family, **WIDE), 30104, ROUTES, *options.split())
    try:
        async with opened(real.wait(), dtype=dtype) as server:
            reply = await server.client.generate(asked := routed(PROMPT))
            replayed, free = await gaps(server.client, real.model, dtype)
        for transport in TRANSPORTS:
            await assert_updates_are_proved(real, transport, tmp_path, dtype)
    finally:
        real.kill()
    if dtype == torch.float32:
        assert_routed_as_by_transformers(real.model, asked, reply)
        assert replayed.max() < NEAR
    else:  # Few tokens flip, and rounding moves them all.
        assert replayed.max() < 0.1 < free.max()


@pytest.mark.long
@in_loop
async def test_experts_that_are_dealt_to_ranks_are_proved(tmp_path, monkeypatch):
    """On a CPU such a server can hold weights, but its first pass would end it."""
    monkeypatch.setattr(SglangServer, "_try_drawing", AsyncMock())
    options = ROUTES, "--tp-size=2", "--ep-size=2", "--skip-server-warmup"
    real = Server(save_mixture(tmp_path / "model", **WIDE), 30104, *options)
    try:
        for transport in TRANSPORTS:
            await assert_updates_are_proved(real.wait(), transport, tmp_path)
    finally:
        real.kill()
