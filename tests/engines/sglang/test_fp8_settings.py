"""What is refused in FP8, and the folders that servers are given, with no server."""

import asyncio
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import milepost
from milepost import InputError
from milepost.assembly.fleets import FleetBuilder
from milepost.assembly.inputs import Inputs, read_datasets
from milepost.assembly.layout import Site
from milepost.config import load_config
from milepost.config.sglang import split_options
from milepost.engines.sglang.suitability import faults
from milepost.engines.sglang.wire import ServerInfo
from milepost.engines.sglang.witnesses import map_folder
from milepost.models import shard_files
from milepost.observe import Progress
from milepost.runtime.machine import Machine
from milepost.runtime.workers import Slot
from tests.engines.sglang.test_updates import write
from tests.models.quantisation.test_fp8_checkpoints import DOWN, save_fp8
from tests.support.models import make_trainer, save_model
from tests.support.quantised import same_bits
from tests.support.runs import PROMPTS, write_config

FP8 = "rollout.precision=fp8"
SLOT = Slot(Machine())
SIZES = {"hidden_size": 128, "head_dim": 128, "num_hidden_layers": 1, "tie_word_embeddings": False}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    return save_model(folder, "qwen3_moe", **SIZES, moe_intermediate_size=128, num_experts=4)


@pytest.fixture
def builder(mixture, tmp_path):
    def builder(*overrides, model=mixture, args=""):
        settings = ["rollout.backend=sglang", f"sglang.args={json.dumps(args.split())}", *overrides]
        config = load_config(write_config(tmp_path, model, PROMPTS), settings)
        inputs = Inputs(config, read_datasets(config, config.training_files), Progress(steps=0))
        room, weights = {SLOT: 2**30}, tmp_path / "weights"
        return FleetBuilder(config, inputs, torch.bfloat16, room, 1, None, tmp_path, weights, print)

    return builder


def fleet_of(builder):
    """With one of its servers, which is not started, and the folder that it would start from."""

    async def make():
        return fleet._launchers[0]()

    fleet = builder.supervise(Site((SLOT,)), "engine", 8)
    server = asyncio.run(make())
    (path,) = dict(split_options(server._command.options))["model-path"]
    return fleet, server, Path(path)


def test_fleets_share_a_folder_of_the_trainers_tensors_until_the_last_ends(builder, mixture, monkeypatch):
    monkeypatch.setattr(shard_files, "FILE_BYTES", 2**17)
    shared = builder(FP8)
    (abandoned := shared.weights / f"milepost-mirror-{'0' * 16}").mkdir(parents=True)
    (first, _, folder), (second, _, same) = fleet_of(shared), fleet_of(shared)
    assert (same, abandoned.exists()) == (folder, False)
    assert len(list(folder.glob("*.safetensors"))) > 1
    sent = dict(make_trainer(mixture, dtype=torch.bfloat16, precision="fp8").source.tensors())
    assert (written := map_folder(folder)).keys() == sent.keys()
    assert all(same_bits(written[name], tensor) for name, tensor in sent.items() if tensor.ndim > 1)
    section = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert section["modules_to_not_convert"] == ["lm_head", "model.layers.0.mlp.gate"]

    asyncio.run(first.__aexit__())
    assert folder.exists()
    asyncio.run(second.__aexit__())
    assert not list(shared.weights.iterdir())


def test_a_snapshot_is_packed_once_and_replaces_the_last(builder, mixture, tmp_path):
    _, server, start = fleet_of(builder(FP8))
    staging, weights = server._terms.staging, load_file(mixture / "model.safetensors")
    doubled = write({name: 2 * weight for name, weight in weights.items()}, tmp_path / "doubled")
    scales = "model.layers.0.self_attn.o_proj.weight_scale_inv"
    folder = staging.as_served(1, doubled)
    (doubled / "model.safetensors").unlink()
    assert torch.equal(map_folder(staging.as_served(1, doubled))[scales], 2 * map_folder(start)[scales])
    assert staging.as_served(2, mixture) == folder
    assert torch.equal(map_folder(folder)[scales], map_folder(start)[scales])


def test_an_fp8_checkpoint_is_multiplied_out_unless_the_run_is_in_fp8(builder, tmp_path):
    model = save_fp8(tmp_path / "fp8", num_hidden_layers=1)
    published = map_folder(model)
    _fleet, _, plain = fleet_of(builder(model=model))
    assert "quantization_config" not in json.loads((plain / "config.json").read_text())
    values = published[DOWN].float() * published[f"{DOWN}_scale_inv"].kron(torch.ones(128, 128))
    assert torch.equal(map_folder(plain)[DOWN], values.bfloat16())
    _fleet, _, packed = fleet_of(builder(FP8, model=model))
    assert same_bits(map_folder(packed)[DOWN], published[DOWN])
    with pytest.raises(InputError, match=r"is in FP8.*Remove sglang\.urls"):
        builder('sglang.urls=["http://127.0.0.1:1"]', model=model)


@pytest.mark.parametrize(
    ("args", "override", "message"),
    [
        ("--tp 2", "run.seed=0", r'experts\.0\.down_proj is 128 x 128, cut into 2.*--ep-size.*add "experts"'),
        ("--tp 8", 'model.keep_bf16=["experts"]', r'o_proj is 128 x 512, cut into 8.*add "self_attn"'),
        ("--pp-size 2", "run.seed=0", "more servers"),
        ("--tp 2 --attn-dp-size 2", "run.seed=0", "more servers"),
        ("", 'sglang.urls=["http://127.0.0.1:1"]', r"Remove it, or sglang\.urls"),
    ],
)
def test_what_cannot_be_served_or_proved_is_refused_with_the_inputs(builder, args, override, message):
    with pytest.raises(InputError, match=message):
        builder(FP8, override, args=args)


def test_ranks_may_share_a_key_head_and_be_dealt_whole_experts(builder):
    assert builder(FP8, args="--tp 4 --ep 4").inputs.needs_staging


def test_a_matrix_with_a_part_of_a_block_is_refused(builder, tiny):
    with pytest.raises(InputError, match=r'down_proj is 64 x 96.*"native", or add "mlp" to model\.keep_bf16'):
        builder(FP8, model=tiny)


def test_fp32_is_refused_and_nothing_is_left(mixture, tmp_path):
    settings = [FP8, "rollout.backend=sglang", 'sglang.command=["false"]']
    with pytest.raises(InputError, match=r'Set model\.precision to "bf16"'):
        milepost.train(write_config(tmp_path, mixture, PROMPTS), settings)
    assert not (tmp_path / "run").exists()


def test_a_machine_that_does_not_see_the_folder_is_named(builder, monkeypatch):
    monkeypatch.setattr(Machine, "has", lambda *_: False)
    with pytest.raises(InputError, match=r"weights\.dir: the machine .* does not see"):
        fleet_of(builder(FP8))


def test_options_that_would_weaken_the_proof_are_refused(builder):
    _, server, _ = fleet_of(builder(FP8))
    sizes = dict.fromkeys(["tp_size", "pp_size", "dp_size", "attn_dp_size", "ep_size", "page_size"], 1)
    limits = dict.fromkeys(["max_total_num_tokens", "max_req_input_len", "sampling_mask_max_tokens"], 512)
    usual = sizes | limits | {"version": "1.0.1", "device": "cuda", "dtype": "bfloat16"}
    usual |= {"speculative_algorithm": None, "internal_states": [], "moe_runner_backend": "triton"}

    def found(**options):
        return " ".join(faults(ServerInfo.model_validate(usual | options), server._terms))

    assert found() == found(quantization="fp8") == ""
    assert "because it runs with --quantization" in found(quantization="w8a8_fp8")
    assert "because it runs with --enable-eplb" in found(enable_eplb=True)
    assert "its experts with flashinfer_trtllm" in found(moe_runner_backend="flashinfer_trtllm")
