"""Checkpoints laid out as DeepSeek's and Qwen's FP8 releases are."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from milepost import InputError
from milepost.config import ModelConfig
from milepost.models import Pretrained
from milepost.verification import verify
from tests.support.models import all_logits, load_decoder, load_reference, random_tokens, save_model

TOKENS = random_tokens(np.random.default_rng(0), 24)
SECTION = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
DOWN = "model.layers.0.mlp.down_proj.weight"


def save_fp8(folder, change=dict, **settings):
    """The scales lie in another file than their codes."""
    save_model(folder, hidden_size=256, intermediate_size=128, head_dim=64, **settings)
    weights, scales = load_file(file := folder / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        blocks = weights[name].unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        weights[name] = (blocks / scale).to(torch.float8_e4m3fn).view(weights[name].shape)
        scales[f"{name}_scale_inv"] = scale[:, 0, :, 0].contiguous()
    file.unlink()
    files = {"codes.safetensors": weights, "scales.safetensors": change(scales)}
    for name, tensors in files.items():
        save_file(tensors, folder / name, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: file for file in files for name in files[file]}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": SECTION}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    return save_fp8(tmp_path_factory.mktemp("fp8"))


def test_it_is_the_model_that_transformers_loads(fp8):
    expected = load_reference(fp8)(torch.tensor(TOKENS)[None].long()).logits[0]
    torch.testing.assert_close(all_logits(load_decoder(fp8), TOKENS), expected, atol=2e-4, rtol=0)


def test_an_fp8_engine_holds_the_published_codes(fp8, dtype):
    held = load_decoder(fp8, dtype=dtype, precision="fp8").for_engine().named_weights()
    published = load_file(fp8 / "codes.safetensors")
    for name, scales in load_file(fp8 / "scales.safetensors").items():
        codes = name.removesuffix("_scale_inv")
        assert torch.equal(held[codes].view(torch.uint8), published[codes].view(torch.uint8))
        torch.testing.assert_close(held[name], scales, rtol=torch.finfo(dtype).eps, atol=0)


def test_its_successor_does_not_claim_to_be_in_fp8(fp8, tmp_path):
    Pretrained(str(fp8)).write_description((), torch.bfloat16, tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.parametrize(
    "settings", [{}, {"family": "qwen3_moe", "moe_intermediate_size": 128}], ids=["dense", "mixture"]
)
def test_verify_passes_one(tmp_path, settings):
    report = verify(ModelConfig(path=str(save_fp8(tmp_path, **settings)), device="cpu"), False)
    assert not report.failed, str(report)


def test_transformers_modules_take_one_too(tmp_path):
    model = load_decoder(save_fp8(tmp_path, hidden_act="gelu"))
    assert torch.equal(model.named_weights()[DOWN], load_reference(tmp_path).get_parameter(DOWN))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scales: {n: s for n, s in scales.items() if not n.startswith(DOWN)}, "_scale_inv is missing"),
        (lambda scales: scales | {f"{DOWN}_scale_inv": torch.ones(1, 2)}, "not one scale for each block"),
    ],
)
def test_scales_that_do_not_fit_are_named(tmp_path, change, message):
    with pytest.raises(InputError, match=f"{DOWN}.*{message}"):
        load_decoder(save_fp8(tmp_path, change))
