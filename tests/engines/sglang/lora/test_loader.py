"""Adapters on their way to a real server. The reference is transformers, on weights with them summed in."""

import asyncio
import itertools
from contextlib import asynccontextmanager
from functools import partial

import numpy as np
import pytest

from milepost import InputError
from milepost.engines import EngineLost
from milepost.engines.sglang.lora.layout import AdapterLayout
from milepost.engines.sglang.routed import RoutedFleet
from milepost.engines.supervised import SupervisedFleet
from milepost.errors import RunError
from milepost.models.lora.peft import write_adapter
from milepost.weights import LocalSource, TransportError, open_transport
from tests.engines.contract import (
    LONG,
    NEAR,
    PROMPT,
    Contract,
    Subject,
    assert_near,
    in_loop,
    let_others_advance,
    logprobs,
    start,
    until_caught,
)
from tests.support.models import request, save_model
from tests.support.sglang_adapters import (
    OPTIONS,
    QuickServer,
    adapter_server,
    adapter_terms,
    adapters_on,
    draw_adapter,
    opened,
)
from tests.support.sglang_servers import ROUTER, Server, shared_model, shared_server

pytestmark = pytest.mark.environment("sglang")


@pytest.fixture
def real():
    return adapter_server()


@pytest.fixture
def terms():
    return adapter_terms(shared_model())


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    """Two very different adapters."""
    layout = adapter_terms(shared_model()).lora
    return [draw_adapter(tmp_path_factory.mktemp("drawn"), layout, seed) for seed in range(2)]


def assert_drawn_by(reply, models, prompt=PROMPT):
    """Each token by the model of the version that it carries, and by no other of them."""
    versions = reply.sampled.versions
    assert set(versions) <= models.keys()
    assert reply.sampled.context_versions.tolist() == versions.tolist()
    for version in set(versions):
        ours = versions == version
        for model in set(models.values()):
            errors = np.abs(reply.sampled.logprobs - logprobs(model, reply.tokens, prompt=prompt))[ours]
            assert (errors.max() < NEAR) == (model == models[version])


def deltas(folder):
    return open_transport("disk-delta", folder / "shared", 2**20, 120)


@in_loop
async def test_each_version_replaces_the_last_and_its_cache_and_the_base_stays(real, terms, drawn):
    models, base = {0: real.model, 1: drawn[0].merged, 2: drawn[1].merged}, real.checksum()
    async with opened(real, terms) as server:
        for version in models:
            if version:
                await server.take_folder(version, drawn[version - 1].folder)
            fresh, cached = [await server.client.generate(request(PROMPT)) for _ in range(2)]
            assert (fresh.usage.cached_tokens, cached.usage.cached_tokens) == (0, len(PROMPT) - 1)
            assert cached.sampled.versions.tolist() == [version] * 8
            assert_drawn_by(cached, models)
            assert adapters_on(real) == [terms.labels.of(version)] * bool(version)
        scores = await server.client.score(PROMPT, 1)
    assert_near(scores, logprobs(models[2], PROMPT[1:], prompt=PROMPT[:1]))
    assert (real.checksum(), adapters_on(real), real.is_paused) == (base, [], False)


@in_loop
async def test_a_reply_goes_on_under_the_next_adapter_and_says_where(real, terms, drawn):
    async def attempt():
        old, new = next(versions), next(versions)
        await server.take_folder(old, drawn[0].folder)
        call = start(server.client, request(PROMPT, 0, LONG))
        await let_others_advance(server.client)
        await server.take_folder(new, drawn[1].folder)
        reply = await call
        return (reply, old, new) if set(reply.sampled.versions) == {old, new} else None

    versions = itertools.count(1)
    async with opened(real, terms) as server:
        reply, old, new = await until_caught(attempt)
    assert (reply.finish, len(reply.tokens)) == ("length", LONG)
    assert_drawn_by(reply, {old: drawn[0].merged, new: drawn[1].merged})


@in_loop
async def test_a_server_that_is_not_told_of_the_adapter_is_refused(real, terms):
    async with QuickServer(real.url, terms) as server:
        send = server.client._send
        server.client._send = lambda payload, *rest: send(payload | {"lora_path": None}, *rest)
        with pytest.raises(InputError, match=r"ignores an adapter on model\.layers\.\*\.self_attn\.q_proj"):
            await server.room()
    assert adapters_on(real) == []


@in_loop
async def test_a_part_of_a_fused_product_is_used_or_found_to_be_skipped(real, tmp_path, monkeypatch):
    terms = adapter_terms(real.model, ("layers.1.self_attn.v_proj", "up_proj"))
    partial_adapter = draw_adapter(tmp_path, terms.lora, 0)
    async with opened(real, terms) as server:
        await server.take_folder(1, partial_adapter.folder)
        reply = await server.client.generate(request(PROMPT))
    assert_drawn_by(reply, {0: real.model, 1: partial_adapter.merged})

    monkeypatch.setattr(AdapterLayout, "_fused_with", lambda *_: [])  # As PEFT would write it.
    async with QuickServer(real.url, adapter_terms(real.model, ("v_proj",))) as server:
        with pytest.raises(InputError, match=r"ignores an adapter on .*v_proj"):
            await server.room()


@in_loop
async def test_a_server_without_the_options_is_told_them_and_left_alone(terms):
    plain = shared_server()
    options = "--enable-lora --max-lora-rank 4 --lora-target-modules qkv_proj o_proj gate_up_proj down_proj"
    async with QuickServer(plain.url, terms) as server:
        with pytest.raises(InputError, match=f"{plain.url} takes no adapter. Start it with {options}"):
            await server.room()
    assert (plain.label, plain.is_paused) == ("default", False)


@in_loop
async def test_a_server_with_another_base_is_refused(real, tmp_path):
    async with QuickServer(real.url, adapter_terms(save_model(tmp_path, seed=1))) as server:
        with pytest.raises(InputError, match=f"does not hold {tmp_path}"):
            await server.room()


@pytest.mark.long
@in_loop
async def test_nothing_is_sampled_between_a_failed_load_and_its_retry(real, terms, drawn, tmp_path):
    async def write_nothing(*_):
        return tmp_path

    write_adapter(dict(list(drawn[1].factors.items())[2:]), terms.lora.adapter, "", incomplete := tmp_path)
    async with opened(real, terms) as server:
        await server.take_folder(1, drawn[0].folder)
        with pytest.raises(TransportError, match=r"q_proj\.lora_A\.weight is missing"):
            await server.take_folder(2, incomplete)
        (tmp_path / "adapter_config.json").unlink()
        call_mirror, server._call_mirror = server._call_mirror, write_nothing
        with pytest.raises(ValueError, match="refused /load_lora_adapter"):
            await server.take_folder(2, drawn[1].folder)
        await server.wake()
        waiting = start(server.client, request(PROMPT))
        assert not (await asyncio.wait([waiting], timeout=1))[0]

        server._call_mirror = call_mirror
        await server.take_folder(2, drawn[1].folder)
        assert_drawn_by(await waiting, {2: drawn[1].merged})


@pytest.mark.long
@in_loop
async def test_a_killed_runs_pause_and_adapter_are_cleared_and_the_owners_adapter_stays(real, terms, drawn):
    for name in ("the-owners", adapter_terms(real.model).labels.of(3)):
        assert (
            real.call("/load_lora_adapter", {"lora_name": name, "lora_path": str(drawn[0].folder)})[0] == 200
        )
    real.call("/pause_generation", {"mode": "retract"})
    try:
        async with opened(real, terms) as server:
            assert adapters_on(real) == ["the-owners"]
            assert_drawn_by(await server.client.generate(request(PROMPT)), {0: real.model})
    finally:
        real.call("/unload_lora_adapter", {"lora_name": "the-owners"})


@pytest.mark.long
@in_loop
async def test_a_server_that_another_run_has_taken_is_never_sampled_from(real, terms, drawn):
    async with opened(real, terms) as server:
        await server.take_folder(1, drawn[0].folder)
        async with opened(real, adapter_terms(real.model)):
            with pytest.raises(EngineLost):
                await server.client.generate(request(PROMPT))


@pytest.mark.long
@in_loop
async def test_a_fleet_gives_its_adapter_again_to_a_server_that_lost_it(real, terms, drawn, tmp_path):
    launchers = [partial(QuickServer, real.url, terms)]
    async with SupervisedFleet(launchers, deltas(tmp_path), "engine", print) as fleet:
        await fleet.update_weights(7, LocalSource(drawn[0].factors.items()))
        real.call("/unload_lora_adapter", {"lora_name": terms.labels.of(7)})  # What a restart would leave.
        real.call("/update_weight_version", {"new_version": "default"})
        reply = await fleet.generate(request(PROMPT))
    assert (set(reply.sampled.versions), fleet.restarts) == ({7}, 1)
    assert_drawn_by(reply, {0: real.model, 7: drawn[0].merged})


@pytest.mark.long
@in_loop
async def test_two_servers_behind_smg_change_adapters_under_running_replies(real, terms, drawn, tmp_path):
    second, warnings = Server(real.model, 30121, *OPTIONS), []
    launchers = [partial(QuickServer, server.url, terms) for server in (real, second.wait())]
    fleet = RoutedFleet(
        launchers, deltas(tmp_path), "engine", warnings.append, ROUTER, terms, tmp_path / "log"
    )
    factors = {name: factor.clone() for name, factor in drawn[0].factors.items()}
    models, source = {0: real.model}, LocalSource(factors.items())
    try:
        async with fleet:
            replies = asyncio.gather(*(fleet.generate(request(PROMPT, seed, 3 * LONG)) for seed in range(8)))
            while not replies.done():
                version = len(models)
                for name, factor in drawn[version % 2].factors.items():
                    factors[name].copy_(factor)
                models[version] = drawn[version % 2].merged
                await fleet.update_weights(version, source)
                await asyncio.sleep(0.3)
    finally:
        second.kill()
    assert (warnings, fleet.restarts) == ([], 0)
    for reply in await replies:
        assert len(set(reply.sampled.versions)) > 2
        for version in set(reply.sampled.versions):
            ours = reply.sampled.versions == version
            assert_near(reply.sampled.logprobs[ours], logprobs(models[version], reply.tokens)[ours])


@pytest.mark.long
@in_loop
async def test_a_router_that_drops_the_adapters_name_ends_the_run(real, terms, drawn, tmp_path):
    launchers = [partial(QuickServer, real.url, terms)]
    async with RoutedFleet(launchers, None, "engine", print, ROUTER, terms, tmp_path / "log") as fleet:
        await fleet.load_folder(1, drawn[0].folder)
        post = fleet._gateway._post
        fleet._gateway._post = lambda payload, key: post(payload | {"lora_path": None}, key)
        with pytest.raises(RunError, match=r"adapter did not reach the server.*sglang\.router_command"):
            await fleet.generate(request(PROMPT))


@pytest.mark.long
class TestSglangWithAnAdapter(Contract):
    @pytest.fixture
    def other(self, drawn):
        return drawn[1].merged

    @pytest.fixture
    def open_engine(self, real, terms, drawn):
        adapters, versions = {each.merged: each.folder for each in drawn}, itertools.count(1)

        @asynccontextmanager
        async def open_engine():
            async def load(merged):
                await server.take_folder(version := next(versions), adapters[merged])
                return version

            async with opened(real, terms) as server:
                await load(drawn[0].merged)
                yield Subject(server.client, drawn[0].merged, load, NEAR)

        return open_engine
