"""FP8 on real servers, of which only the compiled products are stood in for."""

import asyncio
import json
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from milepost import InputError
from milepost.assembly.fleets import FleetBuilder
from milepost.assembly.inputs import Inputs, read_datasets
from milepost.assembly.layout import Site
from milepost.config import load_config
from milepost.engines.sglang.server import SglangServer
from milepost.engines.sglang.witnesses import witness_of
from milepost.models.architecture import dtype_of
from milepost.observe import Progress
from milepost.runtime.machine import Machine
from milepost.runtime.workers import Slot
from milepost.trace import Span, Trace
from tests.engines.contract import PROMPT, in_loop
from tests.engines.sglang.test_updates import sending, write
from tests.support.models import CPU, load_reference, reference_logprobs, request
from tests.support.quantised import reference_rounding
from tests.support.runs import PROMPTS, write_config
from tests.support.sglang_servers import (
    ARGS,
    ENVIRONMENT,
    LAUNCHED,
    TWO_RANKS,
    require_isolation,
    save_in_blocks,
)

pytestmark = [pytest.mark.environment("sglang"), pytest.mark.long]


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    require_isolation()
    for name, value in (ENVIRONMENT | TWO_RANKS | {"FP8_AS_ON": "hopper"}).items():
        monkeypatch.setenv(name, value)


@asynccontextmanager
async def launched(model, options="", kept=()):
    """Yields a server that takes either transport, and its plan. Any warning would be of a weaker proof."""
    folder, slot = model.parent, Slot(Machine())
    settings = ["model.precision=bf16", "rollout.precision=fp8", f"model.keep_bf16={json.dumps(kept)}"]
    settings += [f"sglang.args={json.dumps(ARGS + options.split())}", "rollout.max_new_tokens=64"]
    config = load_config(write_config(folder, model, PROMPTS), [*LAUNCHED, *settings])
    inputs = Inputs(config, read_datasets(config, config.training_files), Progress(steps=0))
    builder = FleetBuilder(
        config, inputs, torch.bfloat16, {slot: 2**28}, 1, None, folder, folder / "weights", pytest.fail
    )
    fleet = builder.supervise(Site((slot,), "disk-delta"), "engine", 8)
    try:
        async with fleet._launchers[0]() as server:
            await server.room()
            yield server, inputs.architecture.quantisation
    finally:
        await fleet.__aexit__()


def weights_of(model):
    stored = load_file(model / "model.safetensors")
    return {name: tensor.to(dtype_of(name, torch.bfloat16), copy=True) for name, tensor in stored.items()}


def packed(weights, plan):
    return dict(plan.pack(weights.items(), torch.bfloat16, CPU))


def train_the_quantised(weights, plan):
    """Nothing else changes, and each block grows by a factor of its own."""
    for weight in (weights[name] for name in sorted(plan.unit_of)):
        factors = 0.8 + 0.4 * torch.rand(weight.shape[0] // 128, weight.shape[1] // 128)
        weight.mul_(factors.kron(torch.ones(128, 128))).add_(0.01 * torch.randn_like(weight))


def as_transformers(model, weights, rounded=()):
    """It reads them from `model`, of which a started server has no more need."""
    values = {n: reference_rounding(w, "fp8") if n in rounded else w.float() for n, w in weights.items()}
    (file := model / "model.safetensors").unlink()
    save_file(values, file)
    return load_reference(model)


@torch.no_grad()
def mean_gap(reference, traces):
    sampled = np.concatenate([trace.leaves[0].sampled.logprobs for trace in traces])
    return abs(reference_logprobs(reference, traces).numpy() - sampled).mean()


async def sample(server):
    requests = [request(PROMPT[: 20 + seed], seed, 32) for seed in range(8)]
    replies = await asyncio.gather(*map(server.client.generate, requests))
    return [
        Trace((Span(r.tokens, Span(q.prompt), r.sampled),)) for q, r in zip(requests, replies, strict=True)
    ]


async def assert_one_wrong_bit_is_caught(server, right, name, there, folder):
    """The server reads the wrong bit, and the witness has the right one."""
    wrong = right | {name: right[name].clone()}
    wrong[name].view(torch.uint8).view(-1)[-4] ^= 1
    with pytest.raises(ValueError, match=rf"1 of \d+ checksums differ, first that of .*{there}"):
        await server._load(9, write(wrong, folder), witness_of(right))
    assert "update" in server.client.holds


@pytest.mark.parametrize(
    ("family", "options", "kept", "matrix", "there"),
    [
        ("qwen3", "--tp-size=2", ["layers.0.mlp"], "k_proj", "qkv_proj"),
        ("qwen2", "", ["layers.0.self_attn", "layers.0.mlp.down_proj"], "down_proj", "down_proj"),
        ("llama", "--tp-size=2", ["layers.0.self_attn"], "o_proj", "o_proj"),
        ("mistral", "", ["layers.0.mlp"], "up_proj", "gate_up_proj"),
        ("qwen3_moe", "--tp-size=2", [], "experts.3.up_proj", "w13"),
        ("glm4_moe", "--tp-size=2", ["layers.1.mlp.experts"], "experts.3.down_proj", "w2"),
        ("mixtral", "", ["layers.0"], "experts.3.w1", "w13"),
        ("granitemoe", "", ["experts"], "v_proj", "qkv_proj"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@in_loop
async def test_samples_follow_the_codes_and_scales_which_are_proved(
    tmp_path, family, options, kept, matrix, there
):
    model = save_in_blocks(tmp_path / "model", family)
    weights = weights_of(model)
    async with launched(model, options, kept) as (server, plan):
        for version, way in enumerate(["broadcast", "disk-delta", "snapshot"]):
            earlier = as_transformers(model, weights, plan.unit_of)
            source = packed(weights, plan)
            if way == "snapshot":
                train_the_quantised(weights, plan)
                await server.take_folder(2 * version, write(weights, tmp_path / "snapshot"))
            else:
                async with sending(way, source, tmp_path, 2**19) as send:
                    assert await send(2 * version, server) > 0
                    train_the_quantised(weights, plan)
                    for name, tensor in packed(weights, plan).items():
                        source[name].copy_(tensor)
                    assert await send(2 * version + 1, server) > 0
            traces = await sample(server)
            rounded, plain = (
                mean_gap(as_transformers(model, weights, r), traces) for r in (plan.unit_of, ())
            )
            stale = mean_gap(earlier, traces)
            print(f"{family} by {way}: {rounded:.4f}, unrounded {plain:.4f}, earlier {stale:.4f}")
            assert rounded < plain
            assert 5 * rounded < stale

        right = packed(weights, plan)
        codes = max(name for name in right if name.endswith(f"{matrix}.weight"))
        await assert_one_wrong_bit_is_caught(server, right, codes, f"{there}.weight$", tmp_path / "codes")
        await assert_one_wrong_bit_is_caught(
            server, right, f"{codes}_scale_inv", f"{there}.weight_scale", tmp_path / "scales"
        )


@in_loop
async def test_experts_that_are_dealt_to_ranks_are_proved(tmp_path, monkeypatch):
    """On a CPU, such a server's first pass would end it."""
    monkeypatch.setattr(SglangServer, "_try_drawing", AsyncMock())
    model = save_in_blocks(tmp_path / "model", "qwen3_moe")
    weights = weights_of(model)
    async with launched(model, "--tp-size=2 --ep-size=2 --skip-server-warmup") as (server, plan):
        for version, transport in enumerate(["broadcast", "disk-delta"], 1):
            train_the_quantised(weights, plan)
            async with sending(transport, right := packed(weights, plan), tmp_path) as send:
                assert await send(version, server) > 0
        scales = "model.layers.1.mlp.experts.7.gate_proj.weight_scale_inv"
        await assert_one_wrong_bit_is_caught(server, right, scales, "w13_weight_scale", tmp_path / "scales")


@in_loop
async def test_a_server_that_rewrites_the_weights_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8_AS_ON", "mi300")
    with pytest.raises(InputError, match=r"does not hold .* as it was given.*FNUZ"):
        async with launched(save_in_blocks(tmp_path / "model")):
            pass
    assert not list(tmp_path.glob("weights/*"))
