"""What the parcel transports share, with the receiver in a second process."""

import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

import pytest
import torch

from milepost.errors import InputError
from milepost.weights import TransportError, transport_is_available
from milepost.weights.blocks import BLOCK_BYTES
from tests.weights import receiver_process as engine
from tests.weights.publishing import Publisher
from tests.weights.receiver_process import named_bits


@pytest.fixture(scope="module")
def remotely():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, warnings.filterwarnings, ("error", ".*not writable")) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result(timeout=300)


@pytest.fixture(params=["shared-memory", pytest.param("cuda-ipc", marks=pytest.mark.gpu), "disk"])
def transport(request, tmp_path, remotely):
    if request.param == "shared-memory" and not transport_is_available(request.param):
        pytest.skip("needs Linux")
    with closing(Publisher(request.param, tmp_path / "weights")) as transport:
        yield transport
        remotely(engine.restart)


def message(transport, version, weights):
    return transport.publish(version, weights).model_dump_json()


def pair(size=100):
    return [("first", torch.arange(size, dtype=torch.float32)), ("second", torch.ones(size))]


def test_every_kind_of_tensor_arrives_bit_for_bit(transport, remotely, device):
    torch.manual_seed(0)
    fused = torch.randn(7, 3, device=device).bfloat16()
    weights = {
        "part of a fused parameter": fused[1:4],
        "transposed": fused.T,
        "one element of a column": fused[:1, 1],
        "expanded": fused[0, 0].expand(5),
        "router bias": torch.full((4,), 1.001, device=device),
        "parameter": torch.nn.Parameter(torch.randn(2, 2, device=device)),
        "not finite": torch.tensor([float("nan"), -float("inf"), -0.0], device=device),
        "scalar": torch.tensor(3, device=device),
        "scalar on the host": torch.tensor(0.5, dtype=torch.float64),
        "mask": torch.tensor([True, False, True], device=device),
        "fp8": fused.to(torch.float8_e4m3fn),
        "several blocks": torch.randn(BLOCK_BYTES // 3000 + 1, 1001, device=device).T,
        "empty": torch.empty(3, 0, device=device),
    }.items()
    assert remotely(engine.receive, message(transport, 1, weights)) == named_bits(weights)


def test_a_version_may_hold_no_tensors(transport, remotely):
    assert remotely(engine.receive, message(transport, 1, [])) == []


def test_the_sender_may_change_its_tensors_once_they_are_published(transport, remotely, device):
    weight = torch.ones(1000, device=device)
    sent = message(transport, 1, [("weight", weight)])
    weight.zero_()
    assert remotely(engine.receive, sent) == named_bits([("weight", torch.ones(1000))])


def test_a_restarted_engine_receives_the_same_parcel(transport, remotely):
    sent = message(transport, 1, pair())
    for _ in range(2):
        assert remotely(engine.receive, sent) == remotely(engine.receive, sent) == named_bits(pair())
        remotely(engine.restart)


def test_versions_may_grow_and_shrink(transport, remotely):
    for version, size in enumerate([10, 500_000, 20]):
        assert remotely(engine.receive, message(transport, version, pair(size))) == named_bits(pair(size))


@pytest.mark.parametrize(
    "transport", ["shared-memory", pytest.param("cuda-ipc", marks=pytest.mark.gpu)], indirect=True
)
def test_memory_is_reused_by_sender_and_receiver(transport, remotely):
    first = transport.publish(1, pair())
    pointers = remotely(engine.pointers, first.model_dump_json())
    second = transport.publish(2, pair())
    assert second.address == first.address
    assert remotely(engine.pointers, second.model_dump_json()) == pointers


def test_a_repeated_name_is_an_error(transport):
    with pytest.raises(ValueError, match="first is repeated"):
        transport.publish(1, pair() + pair())


def test_a_corrupt_parcel_is_refused_and_a_retry_completes(transport, remotely):
    parcel = transport.publish(1, pair())
    if parcel.transport == "disk":
        with open(parcel.address.path, "r+b") as file:
            file.seek(parcel.manifest[-1].offset)
            file.write(b"oops")
    else:
        remotely(engine.flip_a_bit, parcel.model_dump_json(), "second")
    with pytest.raises(TransportError, match="second does not match its checksum"):
        remotely(engine.receive, parcel.model_dump_json())
    assert remotely(engine.receive, message(transport, 1, pair())) == named_bits(pair())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"offset": 2**30}, "truncated: second"),
        ({"shape": (2**30,)}, "truncated: second"),
        ({"offset": 256}, "corrupt: second"),
        ({"shape": (10, 10)}, "corrupt: second"),
        ({"dtype": "torch.int32"}, "corrupt: second"),
    ],
)
def test_a_manifest_that_misdescribes_the_buffer_is_refused(transport, remotely, change, cause):
    parcel = transport.publish(1, pair())
    first, second = parcel.manifest
    wrong = parcel.model_copy(update={"manifest": (first, second.model_copy(update=change))})
    with pytest.raises(TransportError, match=cause):
        remotely(engine.receive, wrong.model_dump_json())


@pytest.mark.parametrize("next_size", [100, 500_000], ids=["same bytes", "larger"])
def test_an_overwritten_parcel_is_refused(transport, remotely, next_size):
    stale = message(transport, 1, pair())
    remotely(engine.receive, stale)
    transport.publish(2, pair(next_size))
    with pytest.raises(TransportError, match=r"version 1 .* removed"):
        remotely(engine.receive, stale)


def test_a_parcel_is_refused_after_closing(transport, remotely):
    stale = message(transport, 1, pair())
    transport.close()
    with pytest.raises(TransportError, match="removed"):
        remotely(engine.receive, stale)


@pytest.mark.parametrize(
    ("name", "need"),
    [
        ("shared-memory", "a Python" if sys.platform == "linux" else "Linux"),
        ("cuda-ipc", "Linux and an NVIDIA"),
    ],
)
def test_a_transport_that_the_machine_lacks_is_refused_with_the_remedy(name, need, tmp_path, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert not transport_is_available(name)
    with pytest.raises(
        InputError, match=f'weights.transport is "{name}", which needs {need}.*Set it to "auto"'
    ):
        Publisher(name, tmp_path)
