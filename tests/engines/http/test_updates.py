import asyncio
import shutil
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from milepost.engines import EngineLost
from milepost.models import Decoder
from milepost.weights import Receiver, open_transport
from tests.engines.http.served import DEADLINE_S, bits, run, served, until
from tests.support.models import load_decoder, make_engine, request, save_model

ASKED = request(range(2, 30))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("trained"), seed=1)


@pytest.fixture
def weights(trained):
    return load_decoder(trained).named_weights()


@pytest.fixture
def publish(tmp_path):
    transport = open_transport("disk", tmp_path / "parcels")
    return lambda version, weights: transport.publish(version, weights.items())


async def assert_samples_from(server, folder, version):
    reply, expected = await server.client.generate(ASKED), make_engine(load_decoder(folder)).generate(ASKED)
    assert np.array_equal(reply.sampled.logprobs, (await expected).sampled.logprobs)
    assert set(reply.sampled.versions) == {version} == {(await server.client.info()).version}


@pytest.mark.parametrize("kv_on_update", ["recompute", "keep"])
def test_an_update_under_a_running_request_equals_one_in_process(tiny, weights, publish, kv_on_update):
    asked = request(ASKED.prompt, max_new_tokens=20, top_k=8)

    async def scenario():
        async with served(tiny, kv_on_update=kv_on_update) as server:
            update_weights, verified = server.engine.update_weights, asyncio.Event()

            async def update_in_mid_reply(version, stream):
                verified.set()
                await until(lambda: server.engine.requests)
                for _ in range(5):
                    await asyncio.sleep(0)
                await update_weights(version, stream)

            server.engine.update_weights = update_in_mid_reply
            sending = asyncio.create_task(server.client.send_weights(publish(3, weights)))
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


def test_sampling_goes_on_during_a_read_and_a_sender_that_leaves_blocks_nobody(
    tiny, trained, weights, publish, monkeypatch
):
    receive, reading, may_finish = Receiver.receive, threading.Event(), threading.Event()

    def slow_receive(receiver, parcel):
        reading.set()
        may_finish.wait(DEADLINE_S)
        return receive(receiver, parcel)

    monkeypatch.setattr(Receiver, "receive", slow_receive)

    async def scenario():
        parcel = publish(1, weights)
        async with served(tiny) as server:
            sending = asyncio.create_task(server.client.send_weights(parcel))
            await until(reading.is_set)
            sending.cancel()
            await assert_samples_from(server, tiny, version=0)
            may_finish.set()
            await server.client.send_weights(parcel)
            await assert_samples_from(server, trained, version=1)

    run(scenario())


def test_a_refused_parcel_changes_nothing_and_a_retry_completes(tiny, trained, weights, publish, tmp_path):
    *_, last = weights
    misfits = {
        "missing": {name: weight for name, weight in weights.items() if name != last},
        "unknown": weights | {"extra.weight": torch.zeros(1)},
        r"is \[1\], not": weights | {last: torch.zeros(1)},
    }

    async def scenario():
        async with served(tiny) as server:
            for version, (complaint, misfit) in enumerate(misfits.items(), start=1):
                with pytest.raises(ValueError, match=complaint):
                    await server.client.send_weights(publish(version, misfit))
            vanished = open_transport("disk", tmp_path / "vanished").publish(4, weights.items())
            shutil.rmtree(tmp_path / "vanished")
            with pytest.raises(ValueError, match="unchanged"):
                await server.client.send_weights(vanished)
            await assert_samples_from(server, tiny, version=0)

            parcel = publish(4, weights)
            twice = [server.client.send_weights(parcel) for _ in range(2)]
            outcomes = await asyncio.gather(*twice, return_exceptions=True)
            assert {type(outcome) for outcome in outcomes} == {float, ValueError}
            await assert_samples_from(server, trained, version=4)

    run(scenario())


def test_half_an_update_is_never_sampled_and_a_retry_completes(tiny, weights, publish, monkeypatch):
    load_weights = Decoder.load_weights

    def fail_halfway(model, stream):
        load_weights(model, stream[: len(stream) // 2])

    async def scenario():
        parcel = publish(1, weights)
        async with served(tiny) as server:
            with monkeypatch.context() as patch:
                patch.setattr(Decoder, "load_weights", fail_halfway)
                with pytest.raises(EngineLost, match="weights are missing"):
                    await server.client.send_weights(parcel)
            waiting = asyncio.create_task(server.client.generate(ASKED))
            await until(lambda: server.engine.requests)
            with pytest.raises(EngineLost, match=r"503.*weights are missing"):
                await server.client.check_health()
            await server.client.send_weights(parcel)
            await server.client.check_health()
            assert set((await waiting).sampled.versions) == {1}

    run(scenario())


def test_a_failed_pass_is_reported_with_its_message(tiny, weights, publish):
    async def scenario():
        async with served(tiny) as server:
            await server.client.send_weights(publish(1, weights | {"model.norm.weight": torch.ones(64) / 0}))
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
