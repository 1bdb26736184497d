"""The optimizer alone, on tensors of awkward sizes."""

import errno
import gc
import math
import os
import sys
import threading
import time

import pytest
import torch

from milepost import RunError
from milepost.config import TrainConfig
from milepost.trainers.placement import make_optimizer
from milepost.trainers.streaming.buckets import Buckets
from milepost.trainers.streaming.footprint import footprint
from milepost.trainers.streaming.ring import Ring
from milepost.trainers.streaming.stores import MemoryStore
from tests.support.models import CPU
from tests.support.streaming import assert_equal, open_files_in, placed, use_buckets_of

SHAPES = [(7,), (33, 61), (0, 5), (1,), (257,), (3, 5, 67), (64, 8), (15,), (1, 1031)]
SETTINGS = {"lr": 1e-2, "warmup_steps": 3, "weight_decay": 0.3}


def build(device=CPU, shapes=SHAPES, is_cast=True, **settings):
    generator = torch.Generator().manual_seed(0)
    masters = [torch.randn(shape, generator=generator).to(device) for shape in shapes]
    casts = [master.bfloat16() for master in masters] if is_cast else ()
    return make_optimizer(masters, TrainConfig(**SETTINGS | settings), 100, casts=casts), casts


def update(optimizer, times=1):
    for _ in range(times):
        generator = torch.Generator().manual_seed(optimizer.updates)
        for total in optimizer.gradients:
            total += torch.randn(total.shape, generator=generator).to(total.device)
        assert optimizer.step(3).applied
    return optimizer


def values(optimizer):
    return [[column.read(part).clone() for part in column.tensors] for column in optimizer.columns]


@pytest.mark.parametrize("is_cast", [True, False], ids=["with masters", "moments alone"])
@pytest.mark.parametrize(("state", "bucket"), [("host", 192), ("disk", 512), ("disk", 2**24)])
def test_streamed_state_has_resident_states_bits(tmp_path, monkeypatch, device, state, bucket, is_cast):
    use_buckets_of(monkeypatch, bucket)
    expected = values(update(build(device)[0], 5))
    streamed, casts = build(device, is_cast=is_cast, **placed(state, tmp_path))
    assert_equal(values(update(streamed, 5)), expected)
    if is_cast:
        assert_equal(casts, [master.bfloat16() for master in expected[0]])


def test_bf16_moments_do_not_depend_on_their_place_or_on_buckets(tmp_path, monkeypatch, device):
    results = []
    for state, bucket in [("device", 2**24), ("host", 192), ("disk", 512)]:
        use_buckets_of(monkeypatch, bucket)
        results.append(
            values(update(build(device, optimizer_moments="bf16", **placed(state, tmp_path))[0], 4))
        )
    assert_equal(results[1:], results[:1] * 2)

    (masters, *moments), (exact_masters, *exact) = results[0], values(update(build(device)[0], 4))
    assert_equal(moments, [[tensor.bfloat16().float() for tensor in column] for column in moments])
    assert not torch.equal(masters[1], exact_masters[1])
    torch.testing.assert_close(masters, exact_masters, rtol=0, atol=5e-4)
    torch.testing.assert_close(moments[1], exact[1], rtol=4 * 2**-7, atol=0, check_device=False)


@pytest.mark.parametrize("later", [0.0, 1.5], ids=["falling", "rising"])
def test_bf16_moments_follow_the_formula_where_nearest_rounding_would_stall(device, later):
    beta, updates, start = 0.999, 300, torch.ones(4096)
    settings = {"betas": (beta, beta), "max_grad_norm": 1e9, "optimizer_moments": "bf16"}
    optimizer, _ = build(device, [start.shape], **settings)
    moments = [(optimizer.means, -1.0, -later), (optimizer.squares, 1.0, later**2)]
    for column, first, target in moments:
        assert torch.tensor(first + (1 - beta) * (target - first)).bfloat16() == first
        column.write(column.tensors[0], first * start)
    for _ in range(updates):
        optimizer.gradients[0].fill_(-later)
        optimizer.step(1)
    for column, first, target in moments:
        errors = column.read(column.tensors[0]) - (target + (first - target) * beta**updates)
        # Each rounding adds at most half a step of independent noise. Bits that repeated would add more.
        spread = math.sqrt(updates) * 2**-8
        assert errors.std() < spread
        assert errors.mean().abs() < 4 * spread / math.sqrt(len(errors))


def tensor_bytes(holder):
    """Of all that it keeps alive."""
    storages, seen, pending = {}, set(), [holder]
    while pending:
        if isinstance(item := pending.pop(), torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = (
                0 if item.is_meta else item.untyped_storage().nbytes()
            )
        elif id(item) not in seen and not isinstance(item, type):
            seen.add(id(item))
            pending += gc.get_referents(item)
    return sum(storages.values())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("moments", "stored", "buffers"), [("fp32", 12, 60), ("bf16", 8, 56)])
@pytest.mark.parametrize("rows", [8, 32])
def test_on_disk_memory_follows_the_bucket_and_not_the_model(
    tmp_path, monkeypatch, rows, moments, stored, buffers
):
    use_buckets_of(monkeypatch, 1024)
    settings, parameters = placed("disk", tmp_path) | {"optimizer_moments": moments}, rows * 1024
    optimizer = update(build(shapes=[(rows, 1024)], **settings)[0])
    gradients_and_model = (4 + 2) * parameters
    assert tensor_bytes(optimizer) - gradients_and_model == buffers * 1024
    planned = footprint(parameters, TrainConfig(**settings), is_cast=True)
    assert planned.device + planned.host == buffers * 1024

    files = open_files_in(folder := settings["scratch_dir"])
    assert sum(file.st_size for file in files) == planned.disk == stored * parameters
    assert not list(folder.iterdir())
    del optimizer
    assert not open_files_in(folder)


@pytest.mark.parametrize("is_cast", [True, False])
@pytest.mark.parametrize(("state", "moments"), [("device", "bf16"), ("host", "fp32"), ("host", "bf16")])
def test_the_planned_memory_is_what_is_taken(monkeypatch, state, moments, is_cast):
    use_buckets_of(monkeypatch, 1024)
    settings = {"optimizer_state": state, "optimizer_moments": moments}
    optimizer, casts = build(shapes=[(8, 1024)], is_cast=is_cast, **settings)
    resident = 4 + 2 * is_cast + 4 * (state == "device" or not is_cast)
    planned = footprint(8192, TrainConfig(**settings), is_cast)
    assert tensor_bytes([optimizer, casts]) == resident * 8192 + planned.device + planned.host


def ring_of(monkeypatch, count):
    use_buckets_of(monkeypatch, 64)
    buckets = Buckets([torch.Size([count, 64])])
    store = MemoryStore(buckets, torch.float32, CPU, on_host=True)
    store.write(0, torch.arange(64.0 * count))
    return Ring([store], buckets, CPU), store


def test_the_next_bucket_is_read_and_the_last_written_while_one_is_computed(monkeypatch):
    (ring, store), together = ring_of(monkeypatch, 5), threading.Barrier(3, timeout=20)
    met = []

    def meeting(work, at):
        def meet_and_work(start, tensor):
            if start == 64 * at:
                met.append(together.wait())
            work(start, tensor)

        return meet_and_work

    store.read, store.write, compute = (
        meeting(store.read, 3),
        meeting(store.write, 1),
        meeting(lambda *_: 0, 2),
    )
    ring.walk(lambda bucket, values: compute(bucket.start, values))
    assert len(met) == 3


@pytest.mark.parametrize("slow", ["read", "write"])
def test_a_slow_transfer_keeps_its_buffer_until_it_ends(monkeypatch, slow):
    ring, store = ring_of(monkeypatch, 8)
    transfer = getattr(store, slow)
    setattr(store, slow, lambda *arguments: time.sleep(0.005) or transfer(*arguments))
    ring.walk(lambda _, values: values[0].neg_())
    MemoryStore.read(store, 0, result := torch.empty(512))
    assert_equal(result, -torch.arange(512.0))


def test_transfers_that_the_system_cuts_short_are_carried_on(tmp_path, monkeypatch):
    read, write = os.preadv, os.pwrite
    monkeypatch.setattr(os, "preadv", lambda file, buffers, at: read(file, [buffers[0][:1001]], at))
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: write(file, data[:999], at))
    assert_equal(values(update(build(**placed("disk", tmp_path))[0], 2)), values(update(build()[0], 2)))


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(
    ("call", "fault", "cause"),
    [
        ("preadv", lambda *_: 0, "be read: it stopped 2048 bytes short"),
        ("pwrite", lambda *_: 0, "be written: it stopped 2048 bytes short"),
        ("pwrite", failing(errno.ENOSPC), "be written: No space left"),
        ("fsync", failing(errno.EIO), "be written: Input/output error"),
    ],
)
def test_a_failed_transfer_names_the_folder_and_leaves_nothing_to_use_or_save(
    tmp_path, monkeypatch, call, fault, cause
):
    use_buckets_of(monkeypatch, 512)
    optimizer, _ = build(**placed("disk", tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(os, call, fault)
        with pytest.raises(
            RunError, match=rf"train\.scratch_dir: .*{tmp_path / 'scratch'} could not {cause}"
        ):
            update(optimizer)
    for use in (update, values):
        with pytest.raises(RunError, match="stopped half way"):
            use(optimizer)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_disks_space_is_reserved_at_the_start(tmp_path, monkeypatch):
    _held = build(**placed("disk", tmp_path))
    assert [512 * file.st_blocks >= file.st_size for file in open_files_in(tmp_path / "scratch")] == [
        True
    ] * 3
    monkeypatch.setattr(os, "posix_fallocate", failing(errno.ENOSPC))
    with pytest.raises(RunError, match=r"train\.scratch_dir: .*No space left"):
        build(**placed("disk", tmp_path))


def test_a_host_that_runs_out_of_memory_names_the_settings(monkeypatch):
    use_buckets_of(monkeypatch, 2**58)
    with pytest.raises(RunError, match=r"host ran out of memory.*optimizer_state.*optimizer_moments"):
        MemoryStore(Buckets([torch.Size([2**58])]), torch.float32, CPU, on_host=True)


def test_a_rank_that_holds_no_row_still_steps(tmp_path):
    assert update(build(shapes=[(0, 5)], is_cast=False, **placed("disk", tmp_path))[0]).updates == 1
