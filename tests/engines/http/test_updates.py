import asyncio
import shutil
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from milepost.engines import EngineLost
from milepost.engines.http.updates import Updater
from milepost.weights import LocalSource
from milepost.weights.p2p import Arrival
from milepost.weights.parcels import Receiver
from milepost.weights.pieces import pieces_by_rank
from tests.engines.http.served import DEADLINE_S, bits, run, served, until
from tests.support.models import load_decoder, make_engine, request, save_model
from tests.weights.ends import local_engines, opened
from tests.weights.publishing import Publisher

ASKED = request(range(2, 30))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("trained"), seed=1)


@pytest.fixture
def weights(trained):
    return load_decoder(trained).named_weights()


@pytest.fixture
def publish(tmp_path):
    publisher = Publisher("disk", tmp_path / "parcels")
    return lambda version, weights: [publisher.publish(version, weights.items())]


async def assert_samples_from(server, folder, version):
    reply, expected = await server.client.generate(ASKED), make_engine(load_decoder(folder)).generate(ASKED)
    assert np.array_equal(reply.sampled.logprobs, (await expected).sampled.logprobs)
    assert set(reply.sampled.versions) == {version} == {(await server.client.info()).version}


@pytest.mark.parametrize("kv_on_update", ["recompute", "keep"])
def test_an_update_under_a_running_request_equals_one_in_process(
    tiny, weights, publish, kv_on_update, monkeypatch
):
    asked = request(ASKED.prompt, max_new_tokens=20, top_k=8)

    async def scenario():
        async with local_engines(tiny, precision="fp32", kv_on_update=kv_on_update) as [server]:
            aside, verified = Updater._aside, asyncio.Event()

            async def stop_in_mid_reply(updater, work, *arguments):
                result = await aside(updater, work, *arguments)
                if work == updater._rows_for:  # The last that it does while it samples.
                    verified.set()
                    await until(lambda: server.native.requests)
                    for _ in range(5):
                        await asyncio.sleep(0)
                return result

            monkeypatch.setattr(Updater, "_aside", stop_in_mid_reply)
            sending = asyncio.create_task(server.take_parcels(publish(3, weights)))
            await verified.wait()
            reply = await server.client.generate(asked)
            assert await sending > 0
        assert set(reply.sampled.versions) == {0, 3}
        assert reply.sampled.context_versions[-1] == (0 if kv_on_update == "keep" else 3)

        native = make_engine(load_decoder(tiny), kv_on_update=kv_on_update)
        call = asyncio.create_task(native.generate(asked))
        await until(lambda: native.requests)
        for _ in range((reply.sampled.versions == 0).sum()):
            await asyncio.sleep(0)  # One pass.
        await native.update_weights(3, weights.items())
        assert bits(reply) == bits(await call)

    run(scenario())


def test_sampling_goes_on_during_a_read_and_an_update_outlives_its_sender(
    tiny, trained, weights, publish, monkeypatch
):
    receive, reading, may_finish = Receiver.receive, threading.Event(), threading.Event()

    def slow_receive(receiver, parcels):
        reading.set()
        may_finish.wait(DEADLINE_S)
        return receive(receiver, parcels)

    monkeypatch.setattr(Receiver, "receive", slow_receive)

    async def scenario():
        async with local_engines(tiny, precision="fp32") as [server]:
            sending = asyncio.create_task(server.take_parcels(publish(1, weights)))
            await until(reading.is_set)
            sending.cancel()
            await assert_samples_from(server, tiny, version=0)
            may_finish.set()
            await until(lambda: server.native.version == 1)
            await assert_samples_from(server, trained, version=1)

    run(scenario())


def test_a_refused_call_changes_nothing_and_a_retry_completes(tiny, trained, weights, publish):
    async def scenario():
        async with local_engines(tiny, precision="fp32") as [server]:
            source = LocalSource(weights.items())
            [pieces], vanished, parcels = (
                await pieces_by_rank(source),
                publish(3, weights),
                publish(4, weights),
            )
            for complaint, call in {
                "unchanged.*removed": server.take_parcels(vanished),
                "several versions": server.take_parcels(vanished + parcels),
                "row 0 .* is repeated": server.take_parcels(parcels + parcels),
                "no broadcast has been received": server.commit(1, pieces, source),
                "not in the group": server.receive_broadcast(1, "absent", [source.specs]),
            }.items():
                with pytest.raises(ValueError, match=complaint):
                    await call
            await assert_samples_from(server, tiny, version=0)

            twice = [server.take_parcels(parcels) for _ in range(2)]
            outcomes = await asyncio.gather(*twice, return_exceptions=True)
            assert {type(outcome) for outcome in outcomes} == {float, ValueError}
            await assert_samples_from(server, trained, version=4)

    run(scenario())


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda arrivals: arrivals[1:], "missing"),
        (lambda arrivals: arrivals + arrivals[:1], "repeated"),
        (lambda arrivals: [Arrival(rank=1, pieces=a.pieces) for a in arrivals], "ranks must be below 1"),
        (lambda arrivals: [*arrivals, Arrival(rank=0, pieces=[])], "one dtype"),
    ],
)
def test_a_bad_plan_is_refused_before_the_engine_stops(tiny, weights, tmp_path, spoil, complaint):
    async def scenario():
        async with local_engines(tiny, precision="fp32") as [server], opened("p2p", tmp_path, 1) as transport:
            take = server.take_from_peers
            server.take_from_peers = lambda version, name, arrivals: take(version, name, spoil(arrivals))
            delivery = await transport.publish(1, LocalSource(weights.items()))
            with pytest.raises(ValueError, match=f"unchanged.*{complaint}"):
                raise (await delivery.send([server]))[0]
            await assert_samples_from(server, tiny, version=0)

    run(scenario())


def test_a_parcel_that_is_overwritten_in_the_pause_is_never_sampled(tiny, weights, tmp_path):
    async def scenario():
        async with (
            local_engines(tiny, precision="fp32") as [server],
            opened("disk", tmp_path) as transport,
        ):
            delivery, begin = (
                await transport.publish(1, LocalSource(weights.items())),
                server.native.begin_update,
            )
            [parcel] = delivery.parcels

            def overwrite_then_begin(version):
                with open(parcel.address.path, "r+b") as file:
                    file.seek(parcel.manifest[-1].offset)
                    file.write(b"oops")
                return begin(version)

            server.native.begin_update = overwrite_then_begin
            with pytest.raises(ValueError, match=f"nothing is sampled.*{parcel.manifest[-1].name}"):
                await server.take_parcels([parcel])

    run(scenario())


def test_a_failed_pass_is_reported_with_its_message(tiny, weights, publish):
    async def scenario():
        async with local_engines(tiny, precision="fp32") as [server]:
            await server.take_parcels(publish(1, weights | {"model.norm.weight": torch.ones(64) / 0}))
            for call in (server.client.generate(ASKED), server.client.check_health()):
                with pytest.raises(EngineLost, match="logits are not finite"):
                    await call

    run(scenario())


def test_a_folder_is_checked_before_it_replaces_the_weights(tiny, trained, tmp_path):
    incomplete = shutil.copytree(trained, tmp_path / "incomplete")
    tensors = load_file(trained / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, incomplete / "model.safetensors")
    refused = [
        (incomplete, 1, "model.norm.weight"),
        (save_model(tmp_path / "other", rms_norm_eps=0.1), 1, "norm_eps"),
        (tmp_path, 1, "config.json"),
        (tmp_path / "absent", 1, "not a folder"),
        (trained, 0, "version must be from 1"),
    ]

    async def scenario():
        async with served(tiny, max_context_tokens=64) as server:

            async def update(folder, version):
                body = {"model_path": str(folder), "weight_version": version}
                return await server.call("/update_weights_from_disk", body)

            for folder, version, complaint in refused:
                status, reply = await update(folder, version)
                assert (status, reply["success"]) == (400, False)
                assert complaint in reply["message"]
            await assert_samples_from(server, tiny, version=0)
            assert (await update(trained, "7"))[1]["success"]
            await assert_samples_from(server, trained, version=7)

    run(scenario())


def test_a_folder_with_a_null_in_its_name_is_the_callers_fault(tiny):
    async def scenario():
        async with served(tiny) as server:
            return await server.call("/update_weights_from_delta", {"version": 1, "folder": "a\0b"})

    status, reply = run(scenario())
    assert (status, reply["error"]["message"].partition(":")[0]) == (400, "folder")
