"""Plans against the tensors and files of real runs of tiny models."""

import gc
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

import milepost
from milepost.assembly import assemble
from milepost.assembly.layout import PROCESS_BYTES
from milepost.assembly.summary import describe_bytes
from milepost.config import TaskConfig, load_runs
from milepost.planning import Machines, Planner
from milepost.weights.checksum import fp32_checksums
from tests.support.runs import write_lines
from tests.support.streaming import use_buckets_of

BF16, LORA = "model.precision=bf16", "lora.rank=8"
SFT = ["algorithm.name=sft", "data.apply_chat_template=false"]
FREE_BYTES = 400 * 2**20
"""Too few for a cache that holds every episode."""


@pytest.fixture
def config(config):
    write_lines(config.parent / "prompts.jsonl", [{"prompt": "one", "answer": "two"}])
    return config


def plan(config, *overrides):
    configs = load_runs(config, overrides)
    model = next(iter(configs.values())).model
    return Planner(configs).forecast(Machines.of(model, host_gib=(FREE_BYTES + PROCESS_BYTES) / 2**30))


@pytest.fixture
def new_tensor_bytes(monkeypatch):
    """Runs get a machine of FREE_BYTES, from which every tensor that they make is taken."""

    def count():
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
        storages = (tensor.untyped_storage() for tensor in tensors if not tensor.is_meta)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    unplayed = SimpleNamespace(config=TaskConfig())  # A real task would start reward workers.
    for module in ("hardware", "trainers.device"):
        monkeypatch.setattr(f"milepost.{module}.free_bytes", lambda _: FREE_BYTES - count())
    monkeypatch.setattr("milepost.engines.native.runner._SEGMENT_BYTES", 64)
    monkeypatch.setattr("milepost.assembly.plan.open_tasks", lambda *_: defaultdict(lambda: unplayed))
    use_buckets_of(monkeypatch, 64)
    fp32_checksums([("any", torch.ones(1))], torch.device("cpu"))  # Its table stays for the process's life.
    gc.freeze()  # Which hides all that exists by now.
    yield count
    gc.unfreeze()


@pytest.mark.parametrize(
    "settings",
    [
        [],
        [BF16, "algorithm.name=ppo", "algorithm.kl_coef=0.1"],
        [BF16, "train.optimizer_state=host", "train.optimizer_moments=bf16", "train.freeze_experts=true"],
        [BF16, "rollout.precision=int4"],
        [BF16, "distill.teacher={model}"],
        [BF16, LORA, "adapters.a.run.seed=1", "adapters.b.run.seed=2"],
        [BF16, *SFT],
    ],
    ids=["fp32", "critic and reference", "frozen and streamed", "int4", "teacher", "adapters", "sft"],
)
def test_planned_state_is_that_of_the_runs_tensors(config, tiny_mixture, settings, new_tensor_bytes):
    overrides = [f"model.path={tiny_mixture}", *(each.format(model=tiny_mixture) for each in settings)]
    overrides += ["rollout.kv_cache_tokens=64"]
    forecast = plan(config, *overrides)
    (device,), packing = forecast.devices.values(), forecast.first.shape.packing
    # Room to unpack in is taken only during a product.
    working = packing.working_bytes(torch.bfloat16) if packing else 0
    planned = device.training.total - device.training.activations - PROCESS_BYTES - working

    with assemble(load_runs(config, overrides)) as _runs:
        assert planned == pytest.approx(new_tensor_bytes(), rel=0.03)


def test_cache_and_micro_batches_are_sized_as_a_run_sizes_them(config, new_tensor_bytes):
    overrides = ["rollout.prompts_per_step=64", "rollout.max_new_tokens=400"]
    forecast = plan(config, *overrides)
    with assemble(load_runs(config, overrides)) as (run,):
        cache_tokens = run.fleet._engine.cache_tokens
        assert cache_tokens < 512 * 400
        assert forecast.engines[0].cache_tokens == pytest.approx(cache_tokens, rel=0.005)
        assert forecast.micro_batches.budget == pytest.approx(run.trainer.budget, rel=0.005)
        assert forecast.first.shape.context_tokens == run.trainer.model.architecture.context_tokens


@pytest.mark.parametrize("settings", [["train.freeze_experts=true", "train.optimizer_moments=bf16"], [LORA]])
def test_checkpoints_and_versions_have_their_planned_size(config, tiny_mixture, settings, capsys):
    overrides = [f"model.path={tiny_mixture}", BF16, *SFT, "run.steps=1", *settings]
    forecast, run = plan(config, *overrides), milepost.train(config, overrides)

    def tensor_bytes(folder):
        files = [path.read_bytes() for path in (run / folder).rglob("*.safetensors")]
        return sum(len(file) - 8 - int.from_bytes(file[:8], "little") for file in files)

    assert forecast.storage.checkpoint_bytes == pytest.approx(tensor_bytes("checkpoints"), rel=0.02)
    assert forecast.first.update_bytes == pytest.approx(tensor_bytes("final"), rel=0.02)
    (device,) = forecast.devices.values()
    printed = capsys.readouterr()
    assert f"gradients {describe_bytes(device.training.gradients)}, " in printed.out + printed.err
