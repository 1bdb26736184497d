"""GPUs that are described to PyTorch's queries. None of these has run Milepost."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import milepost
from milepost import InputError, accelerators, hardware
from milepost.config import ModelConfig

AUTO = ModelConfig(path="org/name")


@pytest.fixture
def install(monkeypatch):
    def install(name, major, hip=None):
        found = SimpleNamespace(name=name, major=major, minor=0, multi_processor_count=100)
        found.shared_memory_per_block = 2**16
        if not hip:
            found.shared_memory_per_block_optin = 2**17
        answers = {
            "is_available": True,
            "current_device": 0,
            "device_count": 2,
            "get_device_properties": found,
        }
        for query, answer in answers.items():
            monkeypatch.setattr(torch.cuda, query, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch.version, "hip", hip)
        accelerators.gpu_of.cache_clear()
        return accelerators.gpu_of(torch.device("cuda", 0))

    yield install
    accelerators.gpu_of.cache_clear()


def test_hopper_goes_without_nothing(install):
    assert not install("H100", 9).has_block_scaled_products
    assert hardware.describe_limits(AUTO) is None


def test_ampere_is_used_and_told_what_it_lacks(install):
    install("A100", 8)
    assert hardware.choose_device(AUTO).type == "cuda"
    assert re.fullmatch(r"Turned off on the A100.*bulk copies.*kernels\.", hardware.describe_limits(AUTO))


def test_a_gpu_that_is_too_old_is_passed_over_unless_it_is_asked_for(install):
    install("T4", 7)
    assert hardware.choose_device(AUTO).type == "cpu"
    assert re.fullmatch(r"The GPU is not used, because .* this is a T4\.", hardware.describe_limits(AUTO))
    assert hardware.describe_limits(ModelConfig(path="org/name", device="cpu")) is None
    with pytest.raises(InputError, match="need an Ampere GPU"):
        hardware.choose_device(ModelConfig(path="org/name", device="cuda"))


def test_amds_numbers_are_not_taken_for_hoppers(install, monkeypatch):
    gpu = install("MI300X", 9, hip="7.0")
    assert (gpu.has_hopper_instructions, gpu.shared_memory_bytes) == (False, 2**16)
    assert hardware.choose_device(AUTO).type == "cuda"
    assert "cuda-ipc" in hardware.describe_limits(AUTO)
    assert not accelerators.has_cuda_ipc()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "5,3")
    assert accelerators.visible_gpus() == ("5", "3")
    assert accelerators.showing(["3"]) == {"HIP_VISIBLE_DEVICES": "3", "CUDA_VISIBLE_DEVICES": "3"}


def test_no_other_module_asks_whose_gpu_it_is():
    asking = re.compile(r'torch\.version\.|get_device_capability|_VISIBLE_DEVICES"|libcuda')
    root = Path(milepost.__file__).parent
    assert {file.parent for file in root.rglob("*.py") if asking.search(file.read_text())} == {
        root / "accelerators"
    }


@pytest.mark.long
@pytest.mark.parametrize("name", ["A10", "H100", "B200", "MI300X"])
def test_the_kernels_compile_for_it_and_fit_its_shared_memory(name):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-m", "tests.support.compile_for", name], env=environment, check=True)
