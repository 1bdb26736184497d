"""What every transport promises, from real trainers to real servers.

cuda-ipc cannot reach a server in the sender's process. test_processes.py and test_parcels.py cover it.
"""

import asyncio
import gc
import itertools
import threading

import psutil
import pytest
import torch

from milepost.engines.http import updates
from milepost.weights import LocalSource, inlet, transport_is_available
from tests.engines.http.served import run, until
from tests.support.models import CPU, load_decoder, make_trainer, request, save_model
from tests.support.ranks import sharded_trainer
from tests.weights.ends import (
    ONE_BUCKET,
    local_engines,
    opened,
    raw,
    saved_weights,
    send,
    train_a_step,
    update,
)

GROUPED = ["broadcast", "p2p"]
NORM = "model.norm.weight"


@pytest.fixture(params=["shared-memory", "disk", "disk-delta", *GROUPED])
def name(request):
    if not transport_is_available(request.param):
        pytest.skip("needs Linux")
    return request.param


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Its rows do not divide evenly among ranks."""
    return save_model(tmp_path_factory.mktemp("uneven"), vocab_size=273, intermediate_size=97)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({}, id="one device"),
        pytest.param({"ranks": 2}, id="two ranks", marks=pytest.mark.integration),
        pytest.param({"ranks": 4, "replicas": 2}, id="two replicas", marks=pytest.mark.integration),
    ],
)
def trainer(request, uneven, tmp_path_factory):
    if not request.param:
        yield make_trainer(uneven, CPU, torch.bfloat16, lr=1e-2)
        return
    logs = tmp_path_factory.mktemp("logs")
    with sharded_trainer(uneven, logs, CPU, torch.bfloat16, lr=1e-2, **request.param) as trainer:
        yield trainer


@pytest.fixture
def weights(tiny):
    return {
        name: weight + 0.125
        for name, weight in load_decoder(tiny, dtype=torch.bfloat16).named_weights().items()
    }


def test_engines_equal_the_trainer_after_each_update(name, trainer, uneven, tmp_path):
    count = 20 if len(trainer.source.places) == 2 else 3  # test_processes.py sends twenty from one device.

    async def scenario():
        async with local_engines(uneven, 3) as engines, opened(name, tmp_path, 2**16) as transport:
            earlier = {}
            for version in range(1, count + 1):
                if version != 2:  # Which sends unchanged weights.
                    train_a_step(trainer)
                expected = saved_weights(trainer)
                assert (raw(expected) == raw(earlier)) == (version == 2)
                for engine in engines:
                    engine.scramble()
                await update(transport, version, trainer.source, engines)
                assert all(engine.holds(expected) and engine.native.version == version for engine in engines)
                earlier = expected

    run(scenario())


@pytest.mark.parametrize("bucket_bytes", [1, ONE_BUCKET], ids=["a bucket each", "one bucket"])
@pytest.mark.parametrize("name", GROUPED)
def test_the_size_of_buckets_changes_their_number_and_no_weight(
    name, bucket_bytes, trainer, uneven, tmp_path, monkeypatch
):
    sizes, unpack = [], inlet.unpack
    monkeypatch.setattr(inlet, "unpack", lambda flat, specs: sizes.append(len(specs)) or unpack(flat, specs))
    senders = len(trainer.source.places) // trainer.source.replicas if name == "p2p" else 1

    async def scenario():
        async with local_engines(uneven) as [engine], opened(name, tmp_path, bucket_bytes) as transport:
            for version in (1, 2, 3):
                train_a_step(trainer)
                sizes.clear()
                await update(transport, version, trainer.source, [engine])
                assert engine.holds(saved_weights(trainer))
                assert set(sizes) == {1} if bucket_bytes == 1 else len(sizes) == senders

    run(scenario())


def test_an_engine_may_arrive_late_or_go(name, trainer, uneven, tmp_path):
    async def scenario():
        async with local_engines(uneven, 3) as engines, opened(name, tmp_path) as transport:
            train_a_step(trainer)
            delivery = await transport.publish(1, trainer.source)
            for arriving in (engines[:2], [], engines[2:]):
                await delivery.send(arriving)
            assert all(engine.holds(saved_weights(trainer)) for engine in engines)
            for version, staying in [(2, engines), (3, engines[1:])]:
                train_a_step(trainer)
                await update(transport, version, trainer.source, staying)
                assert all(engine.holds(saved_weights(trainer)) for engine in staying)
                if version == 2:
                    transport.forget(engines[0])

    run(scenario())


@pytest.mark.parametrize("name", GROUPED)
def test_a_failure_in_the_second_bucket_stops_sampling_until_a_retry(
    name, trainer, uneven, tmp_path, monkeypatch
):
    receiving, calls = inlet.Inlet.receiving, itertools.count(1)
    third = sum(spec.nbytes for spec in trainer.source.specs) * 2 // 5

    async def scenario():
        async with local_engines(uneven, 2) as engines, opened(name, tmp_path, third) as transport:
            await update(transport, 1, trainer.source, engines)
            victim, old = engines[0], saved_weights(trainer)

            def break_in_the_second(own, group_name, buckets, ranks, rows):
                member, operation = own._member, "receive" if ranks else "broadcast"
                move = getattr(member, operation)

                def close_then_move(*arguments):
                    if next(calls) == 2:
                        member.close()
                    move(*arguments)

                if victim.owns(rows[0]):
                    assert len(buckets) >= 3
                    setattr(member, operation, close_then_move)
                return receiving(own, group_name, buckets, ranks, rows)

            monkeypatch.setattr(inlet.Inlet, "receiving", break_in_the_second)
            train_a_step(trainer)
            outcomes = await send(transport, 2, trainer.source, engines)
            assert "nothing is sampled" in str(outcomes[0])
            assert not victim.holds(old)
            assert not victim.holds(new := saved_weights(trainer))
            waiting = await assert_samples_nothing(victim)

            behind = [
                e for e, outcome in zip(engines, outcomes, strict=True) if isinstance(outcome, ValueError)
            ]
            # Only engines that share a rank's broadcast share its fate.
            assert len(behind) == (2 if name == "broadcast" and len(trainer.source.places) == 1 else 1)
            await update(transport, 2, trainer.source, behind)
            assert all(engine.holds(new) for engine in engines)
            assert set((await waiting).sampled.versions) == {2}

    run(scenario())


def test_a_bit_that_is_flipped_in_the_engine_stops_sampling_until_a_retry(
    name, tiny, weights, tmp_path, monkeypatch
):
    prove, source = updates.prove, LocalSource(weights.items())

    async def scenario():
        async with local_engines(tiny) as [engine], opened(name, tmp_path) as transport:

            def flip_then_prove(*arguments):
                engine.decoder.named_weights()[NORM].view(torch.int16)[-1] ^= 1
                prove(*arguments)

            with monkeypatch.context() as patch:
                patch.setattr(updates, "prove", flip_then_prove)
                with pytest.raises(ValueError, match=f"nothing is sampled.*{NORM}.*does not match"):
                    raise (await send(transport, 1, source, [engine]))[0]
            waiting = await assert_samples_nothing(engine)
            await update(transport, 1, source, [engine])
            assert engine.holds(weights)
            assert set((await waiting).sampled.versions) == {1}

    run(scenario())


async def assert_samples_nothing(engine):
    waiting = asyncio.create_task(engine.client.generate(request([5, 6], max_new_tokens=1)))
    await until(lambda: engine.native.requests or waiting.done())
    for _ in range(3):  # Each takes more turns of the event loop than a pass does.
        await engine.client.check_health()
    assert not waiting.done()
    return waiting


def test_an_fp32_buffer_among_bf16_weights_keeps_its_bits(name, tiny, weights, tmp_path):
    def with_extras(weights, bias):
        # In the middle, and after an odd number of bf16 values.
        extras = [("scale", torch.full((3,), bias).bfloat16()), ("router.bias", torch.full((5,), bias))]
        return dict([*list(weights.items())[:5], *extras, *list(weights.items())[5:]])

    async def scenario():
        async with local_engines(tiny) as [engine], opened(name, tmp_path) as transport:
            own, sent = with_extras(engine.decoder.named_weights(), 0.0), with_extras(weights, 1.001)
            engine.decoder.named_weights = engine.decoder.published_weights = lambda: own
            await update(transport, 1, LocalSource(sent.items()), [engine])
            assert engine.holds(sent)
            assert own["router.bias"][0] == torch.tensor(1.001)

    run(scenario())


def test_weights_that_do_not_fit_are_refused_while_sampling_goes_on(name, tiny, weights, tmp_path):
    misfits = {
        f"missing, such as {NORM}": {key: weight for key, weight in weights.items() if key != NORM},
        "extra.weight is unknown": weights | {"extra.weight": torch.zeros(1)},
        "is torch.float32, not torch.bfloat16": weights | {NORM: weights[NORM].float()},
        f"row 63 of the weight {NORM} is missing": weights | {NORM: weights[NORM][:-1]},
    }

    async def scenario():
        async with local_engines(tiny) as [engine]:
            before = {key: weight.clone() for key, weight in engine.decoder.named_weights().items()}
            for complaint, misfit in misfits.items():
                async with opened(name, tmp_path) as transport:
                    with pytest.raises(ValueError, match=f"unchanged.*{complaint}"):
                        raise (await send(transport, 1, LocalSource(misfit.items()), [engine]))[0]
            assert engine.holds(before)
            assert set((await engine.client.generate(request([5]))).sampled.versions) == {0}

    run(scenario())


def test_nothing_is_left_open_by_updates_that_succeed_or_fail(name, tiny, weights, tmp_path):
    def resources():
        gc.collect()
        groups = [thread for thread in threading.enumerate() if thread.name == "group"]
        return psutil.Process().num_fds(), len(groups)

    async def scenario():
        source = LocalSource(weights.items())
        async with local_engines(tiny, 2) as engines, opened(name, tmp_path) as transport:
            for version in (1, 1, 2):  # The second is refused.
                await send(transport, version, source, engines)
            assert [engine.native.version for engine in engines] == [2, 2]

    run(scenario())  # Libraries open some for good.
    before = resources()
    run(scenario())
    assert resources() == before
    assert not list(tmp_path.iterdir())
