"""A running server's options, as its `/server_info` tells them, against a run's adapter."""

import pytest

from milepost.engines.sglang.lora.suitability import adapter_faults
from milepost.engines.sglang.wire import ServerInfo
from tests.support.sglang_adapters import adapter_terms

ENOUGH = {"enable_lora": True, "max_lora_rank": 4, "lora_target_modules": ["k_proj", "o_proj"]}
REMEDY = (
    "Start it with --enable-lora --max-lora-rank 4 --lora-target-modules qkv_proj o_proj --max-device-loras 2"
)


def faults_with(model, **options):
    terms = adapter_terms(model, ("q_proj", "o_proj"))
    info = ServerInfo.model_construct(device="cuda", **ENOUGH | options)
    return list(adapter_faults(info, terms.lora, terms.shape))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"enable_lora": None, "max_lora_rank": None, "lora_target_modules": None}, "takes no adapter"),
        ({"max_lora_rank": 2}, "takes adapters of rank 2 at most, and lora.rank is 4"),
        ({"lora_target_modules": ["qkv_proj", "down_proj"]}, "takes no adapter on o_proj"),
    ],
)
def test_a_server_with_too_little_room_is_told_its_options(tiny, options, complaint):
    assert faults_with(tiny, **options) == [f"{complaint}. {REMEDY}"]


def test_several_tokenizer_workers_are_refused(tiny):
    assert faults_with(tiny, tokenizer_worker_num=1) == []
    assert "has --tokenizer-worker-num" in faults_with(tiny, tokenizer_worker_num=2)[0]


def test_room_for_all_matrices_suits_a_dense_model_but_no_mixture(tiny, tiny_mixture):
    assert faults_with(tiny, lora_target_modules=["all"]) == faults_with(tiny_mixture) == []
    (fault,) = faults_with(tiny_mixture, lora_target_modules=["all"])
    assert fault == f"runs its experts with the kernels for adapters, which are untried. {REMEDY}"
