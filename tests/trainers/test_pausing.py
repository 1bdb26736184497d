import pytest
import torch

from milepost import RunError
from milepost.trainers.held import Held
from tests.support.models import make_trainer
from tests.support.streaming import assert_equal, use_buckets_of
from tests.trainers.streaming.test_placements import SETTINGS, train


@pytest.mark.parametrize(
    ("settings", "bytes_each"),
    [
        ({}, 4),
        ({"paused_state": "host"}, 20),
        ({"paused_state": "disk", "optimizer_moments": "bf16"}, 16),
        ({"paused_state": "disk", "optimizer_state": "host"}, 8),
    ],
    ids=str,
)
def test_a_sleeping_trainer_frees_what_it_says_and_trains_on_alike(
    tiny, tmp_path, device, settings, bytes_each, monkeypatch
):
    use_buckets_of(monkeypatch, 8192)
    monkeypatch.setattr("milepost.trainers.device.free_bytes", lambda _: 2**34)
    settings = SETTINGS | settings | {"scratch_dir": tmp_path if "disk" in settings.values() else None}
    steady, paused = (
        train(make_trainer(tiny, device, torch.bfloat16, True, **settings), 1) for _ in range(2)
    )
    shape, weight = paused.model.architecture, paused.model.norm
    assert paused.lent_bytes == pytest.approx(bytes_each * shape.parameters, rel=0.02)
    planned = Held.evenly(shape, paused._config, torch.bfloat16, False).paused(paused._config, True)
    assert (planned.disk or planned.host) == (bytes_each - 4) * shape.parameters

    before = torch.cuda.memory_allocated() if device.type == "cuda" else None
    for _ in range(2):
        paused.sleep()
    assert not any(total.untyped_storage().nbytes() for total in paused.optimizer.gradients)
    assert bool(weight.untyped_storage().nbytes()) == ("paused_state" not in settings)
    assert before is None or before - torch.cuda.memory_allocated() >= paused.lent_bytes
    with pytest.raises(RunError, match="has not come back"):
        paused.snapshot(whole_state=True, copy=True)

    paused.wake()
    assert_equal(train(paused, 1).state(), train(steady, 1).state())
    assert_equal(paused._reference.named_weights(), steady._reference.named_weights())
