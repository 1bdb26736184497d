"""All that docs/combinations.md rules out is refused at start-up. Ray's are with its runs."""

import pytest

from tests.combinations.page import ALLOWED_IN_PART, REFUSED_PAIRS, REFUSED_THREES, name_of, named
from tests.combinations.refusals import assert_refused
from tests.combinations.setups import saved
from tests.support.sighted import save_sighted

VALUES_OF_ONE_SETTING = [named("PPO, SFT"), named("FSDP2 ranks, Megatron Core")]


@pytest.mark.parametrize("pair", [p for p in REFUSED_PAIRS if p not in VALUES_OF_ONE_SETTING], ids=name_of)
def test_a_pair_is_refused(pair, tmp_path, monkeypatch):
    assert_refused(pair, tmp_path, monkeypatch)


@pytest.mark.parametrize("three", [three for three in REFUSED_THREES if "Ray" not in three], ids=name_of)
def test_three_are_refused(three, tmp_path, monkeypatch):
    assert_refused(three, tmp_path, monkeypatch)


def beyond_the_allowed_part(features, folder):
    if "Images" in features:
        return f"model.path={save_sighted(folder / 'model', 'llava')}"
    if "Other models" in features:
        return f"model.path={saved('gpt2')}"
    return {
        named("Megatron Core, Low precision"): "model.precision=int4",
        named("SGLang, Low precision"): "model.precision=int4",
        named("SGLang, Low-precision rollout"): "rollout.precision=int4",
        named("SGLang, LoRA, Experts"): 'lora.targets=["experts"]',
        named("Distillation, Replay"): f"distill.teacher.other={saved('qwen3')}",
    }[features]


@pytest.mark.parametrize("features", [part for part in ALLOWED_IN_PART if "Ray" not in part], ids=name_of)
def test_what_is_allowed_in_part_is_otherwise_refused(features, tmp_path, monkeypatch):
    assert_refused(features, tmp_path, monkeypatch, beyond_the_allowed_part(features, tmp_path))
