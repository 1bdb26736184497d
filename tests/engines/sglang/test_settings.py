"""From a config to a server's command line, with no server."""

import asyncio
import json
import re
import sys

import pytest
import torch

import milepost
from milepost.assembly.fleets import FleetBuilder
from milepost.assembly.inputs import Inputs, read_datasets
from milepost.assembly.layout import Site
from milepost.assembly.sglang import check_for_sglang
from milepost.config import load_config
from milepost.config.sglang import split_options
from milepost.engines.process import EngineProcess
from milepost.observe import Progress
from milepost.runtime.machine import Machine
from milepost.runtime.workers import Slot
from tests.support.runs import PROMPTS, write_config
from tests.support.sglang_servers import save_mixture
from tests.support.zoo import save_shrunken

TOKEN_BYTES = 2 * 2 * 2 * 32 * 4
"""Of the tiny model's cache: keys and values, layers, key heads, their size, and fp32."""


@pytest.fixture
def config(tiny, tmp_path):
    file = write_config(tmp_path, tiny, PROMPTS)

    def config(*overrides, args="", **sglang):
        words = sglang | ({"args": args.split()} if args else {})
        section = [f"sglang.{key}={json.dumps(value)}" for key, value in words.items()]
        return load_config(file, ["rollout.backend=sglang", *section, *overrides])

    return config


def first_server(config, transport="broadcast", gpus=(), cache_bytes=2**30):
    slot, path = Slot(Machine(), gpus), config.run.dir
    inputs = Inputs(config, read_datasets(config, config.training_files), Progress(steps=0))
    check_for_sglang(config, inputs, torch.float32)
    builder = FleetBuilder(config, inputs, torch.float32, {slot: cache_bytes}, 1, None, path, path, print)

    async def make():
        return builder.supervise(Site((slot,), transport), "engine", 1000)._launchers[0]()

    return asyncio.run(make())


def options_of(*arguments, **settings):
    options = split_options(first_server(*arguments, **settings)._command.options)
    return {name: " ".join(values) for name, values in options}


@pytest.mark.parametrize(
    ("args", "gpus"),
    [
        ("", 1),
        ("--tp-size 2", 2),
        ("--tp=4 --dp 2", 8),
        ("--tensor-parallel-size=2 --pipeline-parallel-size 3 --data-parallel-size 2", 12),
        ("--tp-size 8 --ep 4 --attn-dp-size 2", 8),
        ("--tp-size 2 --sleep-on-idle --tp-size 4 --max-running-requests-cap 5", 4),
    ],
)
def test_gpus_follow_the_parallel_sizes(config, args, gpus):
    assert config(args=args).sglang.gpus_per_engine == gpus


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--dtype=half", "Set model.precision"),
        ("--model x", "Set model.path"),
        ("--context-len 5", "Set rollout.max_context_tokens"),
        ("--port 1", "Milepost sets it"),
        ("--nnodes 2", "set sglang.urls"),
        ("--enable-dp-attention", "--attn-dp-size"),
        ("--speculative-accept-threshold-acc 0.5", "distribution that is trained"),
        ("--hicache-storage-backend file", "outlive the weights"),
        ("--tp-size two", "one whole number"),
        ("--tp-size 0", "one whole number"),
        ("--ep-size 2", "multiple of --ep-size"),
        ("tp-size 2", "start with an option"),
    ],
)
def test_arguments_that_are_ours_or_unsound_are_refused(config, args, message):
    with pytest.raises(milepost.InputError, match=f"sglang.args.*{message}"):
        config(args=args)


@pytest.mark.parametrize(
    "settings",
    [
        {"urls": ["http://user:SECRET@host:1"]},
        {"urls": ["host:1/?key=SECRET"]},
        {"args": "--dtype half --api-key SECRET"},
        {"command": ["sglang", "serve", "--admin-api-key=SECRET"]},
        {"router_command": ["smg", "launch", "--api-key", "SECRET"]},
    ],
)
def test_a_secret_is_refused_and_not_repeated(config, settings):
    with pytest.raises(milepost.InputError, match="SGLANG_ADMIN_API_KEY") as caught:
        config(**settings)
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("urls", "override", "message"),
    [
        (["host:30000"], "run.seed=0", "must look like"),
        (["http://host:port"], "run.seed=0", "must look like"),
        (["http://a:1", "http://a:1/"], "run.seed=0", "each server once"),
        (["http://a:1"], 'sglang.args=["--tp=2"]', "sglang.args has no effect"),
        (["http://a:1"], 'sglang.command=["x"]', "sglang.command has no effect"),
        (["http://a:1"], "rollout.engines=2", "rollout.engines has no effect"),
        (["http://a:1"], "rollout.gpus=[0]", "rollout.gpus has no effect"),
        (["http://a:1"], "rollout.backend=native", "unless rollout.backend"),
    ],
)
def test_bad_urls_and_their_conflicts_are_refused(config, urls, override, message):
    with pytest.raises(milepost.InputError, match=message):
        config(override, urls=urls)


@pytest.mark.parametrize(
    ("args", "transport", "override", "remedy"),
    [
        ("--dp 2", "broadcast", "run.seed=0", '"disk-delta"'),
        ("--pp-size 2", "broadcast", "run.seed=0", '"disk-delta"'),
        ("--speculative-algo eagle3", "disk-delta", "run.seed=0", '"broadcast"'),
        ("--speculative-algorithm EAGLE --dp 2", "disk-delta", "run.seed=0", "several servers"),
        ("--speculative-algorithm NGRAM", "disk-delta", "rollout.top_p=0.9", "Remove rollout.top_p"),
        ("", "broadcast", f"rollout.stop_strings={json.dumps(list(map(str, range(33))))}", "Shorten"),
    ],
)
def test_what_sglang_cannot_do_is_refused_before_it_starts(config, args, transport, override, remedy):
    with pytest.raises(milepost.InputError, match=remedy):
        first_server(config(override, args=args), transport)


def test_the_runs_settings_reach_the_server(config, tiny):
    settings = ["rollout.max_running_requests=10", "rollout.kv_cache_tokens=4096", "rollout.take_turns=true"]
    options = options_of(config(*settings, args="--tp 2 --dp 2 --sleep-on-idle"), None, (0, 1, 2, 3))
    expected = {"model-path": str(tiny), "device": "cuda", "dtype": "float32", "tp-size": "2"}
    assert options.items() >= (expected | {"max-running-requests": "5", "max-total-tokens": "2048"}).items()
    assert {"enable-memory-saver", "sleep-on-idle"} <= options.keys()
    assert "enable-memory-saver" not in options_of(config(*settings))


def test_only_servers_whose_routes_are_replayed_record_them(config, tmp_path):
    option, model = "enable-return-routed-experts", f"model.path={save_mixture(tmp_path / 'model')}"
    assert {option, "disable-shared-experts-fusion"} <= options_of(config(model)).keys()
    assert option not in options_of(config(model, "train.replay_routing=false"))
    assert option not in options_of(config(model), None)
    assert option not in options_of(config())


@pytest.mark.parametrize(
    ("family", "settings", "complaint"),
    [
        ("qwen3_moe", {"tie_word_embeddings": True}, "head unloaded"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "has dense ones"),
        ("mixtral", {"sliding_window": 8}, "Lower rollout.max_context_tokens to 8"),
        ("mixtral", {"head_dim": 32}, "head_dim"),
        ("granitemoe", {"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_mixture_that_sglang_would_misread_is_refused(config, tmp_path, family, settings, complaint):
    model = save_mixture(tmp_path / "model", family, **settings)
    with pytest.raises(milepost.InputError, match=complaint):
        first_server(config(f"model.path={model}"))


def test_a_server_gets_room_for_the_runs_adapter_and_no_more(config):
    lora = config("lora.rank=12", 'lora.targets=["v_proj", "k_proj", "down_proj"]')
    expected = {"enable-lora": "", "max-lora-rank": "12", "lora-target-modules": "qkv_proj down_proj"}
    for transport in ("disk-delta", None):
        assert options_of(lora, transport).items() >= (expected | {"lora-backend": "torch_native"}).items()
    assert "lora-backend" not in options_of(lora, "disk-delta", (0,))
    assert not [name for name in options_of(config()) if "lora" in name]


@pytest.mark.parametrize(
    ("args", "override", "remedy"),
    [
        ("--dp 2", "run.seed=0", "several servers"),
        ("--tp 2 --attn-dp-size 2", "run.seed=0", "several servers"),
        ("", "rollout.kv_on_update=keep", '"recompute"'),
    ],
)
def test_what_sglang_cannot_do_with_an_adapter_is_refused(config, args, override, remedy):
    with pytest.raises(milepost.InputError, match=f"adapters.*{remedy}"):
        first_server(config("lora.rank=4", override, args=args), "disk-delta")


@pytest.mark.parametrize("targets", ["lora.rank=4", 'lora.targets=["experts"]', 'lora.targets=["up_proj"]'])
def test_a_mixtures_adapter_is_refused_beyond_attention_with_targets_that_work(config, tmp_path, targets):
    model = f"model.path={save_mixture(tmp_path / 'model')}"
    with pytest.raises(milepost.InputError, match=r"no adapter on model\.layers\.\d\.mlp") as caught:
        first_server(config(model, targets), "disk-delta")
    (remedy,) = re.findall(r"Set lora\.targets to (\[.*\])", str(caught.value))
    options = options_of(config(model, f"lora.targets={remedy}"), "disk-delta")
    assert options["lora-target-modules"] == "qkv_proj o_proj"


def test_an_adapter_is_refused_on_a_family_that_was_not_seen_to_take_one(config, tmp_path):
    model = f"model.path={save_shrunken(tmp_path / 'model', 'gpt2')}"
    with pytest.raises(milepost.InputError, match=r'adapter to this gpt2 model.*"native"'):
        first_server(config(model, "lora.rank=4"), "disk-delta")


@pytest.mark.parametrize(("ranks", "tokens"), [(1, 1024), (2, 2048), (4, 2048)])
def test_the_cache_takes_its_share_of_each_gpu(config, ranks, tokens):
    options = options_of(
        config(args=f"--tp {ranks}"), gpus=tuple(range(ranks)), cache_bytes=1024 * TOKEN_BYTES
    )
    assert options["max-total-tokens"] == str(tokens)


def test_a_memory_fraction_of_the_users_own_prevails(config):
    assert "max-total-tokens" not in options_of(config(args="--mem-fraction-static 0.3"))


def test_evaluations_own_servers_have_no_draft_model_to_overwrite(config):
    args = "--speculative-algorithm EAGLE3 --speculative-draft-model-path=draft --page-size 16"
    dedicated = config("eval.data=prompts.jsonl", "eval.mode=dedicated", args=args)
    assert options_of(dedicated)["speculative-draft-model-path"] == "draft"
    options = options_of(dedicated, None)
    assert (options["page-size"], [name for name in options if "speculative" in name]) == ("16", [])
    assert isinstance(first_server(config(urls=["http://127.0.0.1:1"]), None), EngineProcess)


def test_a_router_that_does_not_start_ends_the_run(config):
    with pytest.raises(milepost.RunError, match=r"sglang\.router_command did not start.*exit status 3"):
        milepost.train(config(command=["sh"], router_command=[sys.executable, "-c", "exit(3)"]))
