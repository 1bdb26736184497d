import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from milepost.config import TrainConfig
from milepost.trainers import DeviceTrainer
from milepost.trainers.dithering import dither
from milepost.weights.shards import Shard
from tests.support.models import load_decoder, make_trainer, save_state
from tests.support.quantised import reference_rounding
from tests.support.ranks import sharded_trainer
from tests.support.streaming import assert_equal

NAME = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def masters(tiny, device):
    """As they load from a bf16 checkpoint."""
    return load_decoder(tiny, device, torch.bfloat16, precision="int4").copy(torch.float32)


def test_a_trainers_model_stays_the_same_and_only_quantised_masters_move(masters):
    before = {name: weight.clone() for name, weight in masters.named_weights().items()}
    trainer = DeviceTrainer(masters, torch.bfloat16, TrainConfig(), 1)
    for name, master in trainer.state()[0].items():
        assert torch.equal(master.bfloat16(), before[name].bfloat16())
        assert torch.equal(master, before[name]) == ("_proj" not in name)


def test_codes_follow_a_step_that_is_far_below_bf16s(masters):
    start = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0)).mul(0.1).bfloat16().float()
    step, spread = 1e-5 * start.roll(1).sign(), start.clone()
    dither([Shard(NAME, 0, spread)], masters.architecture, torch.bfloat16)

    def followed(weights):
        before, after = (reference_rounding(own.bfloat16(), "int4") for own in (weights, weights + step))
        return ((after - before) * step).sum() / step.square().sum()

    assert followed(start) < 0.1
    assert 0.5 < followed(spread) < 2


def test_ranks_rows_get_the_values_of_the_whole_and_finer_weights_stay(masters):
    whole = masters.named_weights()[NAME]
    whole[0, :3] = torch.tensor([0.0, -0.0, 0.1])
    parts = whole.clone()
    dither([Shard(NAME, 0, whole)], masters.architecture, torch.bfloat16)
    dither([Shard(NAME, 0, parts[:5]), Shard(NAME, 5, parts[5:])], masters.architecture, torch.bfloat16)
    assert torch.equal(parts, whole)
    assert torch.equal(whole[0, :3].cpu(), torch.tensor([0.0, 0.0, 0.1]))


@pytest.mark.long
def test_two_ranks_start_from_one_devices_masters(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    weights = {name: weight.bfloat16() for name, weight in load_file(tiny / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    with sharded_trainer(folder, tmp_path, dtype=torch.bfloat16, precision="int4") as ranks:
        theirs = save_state(ranks, tmp_path / "state").read()[0]
    assert not torch.equal(theirs[NAME], weights[NAME].float())
    assert_equal(theirs, make_trainer(folder, dtype=torch.bfloat16, precision="int4").state()[0])
