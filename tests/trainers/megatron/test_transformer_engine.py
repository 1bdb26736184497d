"""Only the choice. The library itself needs a GPU."""

import os

import pytest
import torch

from milepost import InputError
from milepost.accelerators import Gpu
from milepost.config import TrainConfig
from milepost.trainers.megatron import transformer_engine

GPU, SCALES = torch.device("cuda"), "NVTE_FP8_BLOCK_SCALING_FP32_SCALES"


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    monkeypatch.setattr(transformer_engine, "find_spec", str)
    monkeypatch.setenv(SCALES, "0")


def test_it_is_used_on_a_gpu_unless_it_is_turned_off():
    assert transformer_engine.is_used(TrainConfig(), GPU)
    assert not transformer_engine.is_used(TrainConfig(transformer_engine=False), GPU)
    assert not transformer_engine.is_used(TrainConfig(), torch.device("cpu"))


def test_fp8_gets_the_engines_scales_or_is_refused(monkeypatch):
    for generation in (8, 10):
        monkeypatch.setattr(transformer_engine, "gpu_of", lambda _, n=generation: Gpu(capability=(n, 0)))
        with pytest.raises(InputError, match="needs Hopper GPUs"):
            transformer_engine.prepare_fp8(TrainConfig(), GPU)
    monkeypatch.setattr(transformer_engine, "gpu_of", lambda _: Gpu(capability=(9, 0)))
    transformer_engine.prepare_fp8(TrainConfig(), GPU)
    assert os.environ[SCALES] == "1"
