"""The cluster recipes, against arithmetic that is written out from the models' published sizes."""

import pytest

from benchmarks.workloads import QWEN3_30B_A3B
from milepost.config import load_runs
from milepost.planning import Machines, Planner, advise
from tests.support.runs import REPOSITORY
from tests.support.zoo import save_config

GIB = 2**30


class Recipe:
    def __init__(self, name, model):
        self._file, self._model = REPOSITORY / f"examples/cluster/{name}.toml", model
        self.planner = Planner(self.load())

    def load(self, overrides=()):
        return load_runs(self._file, [f"model.path={self._model}", *overrides])

    def on(self, gpu, *overrides, **options):
        configs = self.load(overrides)
        return self.planner.forecast(Machines.of(configs[""].model, gpu, **options), configs)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Recipe("qwen3-30b-a3b", save_config(tmp_path_factory.mktemp("qwen"), "qwen3_moe", **QWEN3_30B_A3B))


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    return Recipe("glm-5.2", save_config(folder, "glm_moe_dsa", index_topk_freq=4, index_skip_topk_offset=3))


def failures(forecast):
    return [check.what.split()[0].rstrip(",") for check in forecast.checks if check.lacking_bytes]


def test_qwen_fits_eight_h100s_that_take_turns(qwen):
    forecast = qwen.on("H100")
    experts = 48 * 128 * 3 * 768 * 2048
    rest = 2048 * (2 * 151936 + 48 * (2 * (32 + 4) * 128 + 128))
    own = rest + experts // 8

    assert forecast.fits
    assert [dict(device.roles) for device in forecast.devices.values()] == [{"trainer": 1, "engine": 1}] * 8
    for device in forecast.devices.values():
        assert device.training.weights == 2 * own + 2 * (rest + experts) // 4
        assert (device.training.gradients, device.training.cache) == (4 * own, 0)
        assert (device.sampling.gradients, device.sampling.activations) == (0, 0)
        # Each of a server's four GPUs has one of the four key heads.
        assert device.sampling.cache == forecast.engines[0].cache_tokens * 48 * 2 * 128 * 2
        assert 60 * GIB < device.sampling.total < 79 * GIB
    assert forecast.first.update_bytes == 2 * (rest + experts)
    assert forecast.storage.checkpoint_bytes == 12 * (rest + experts)
    assert forecast.storage.host_bytes == pytest.approx(12 * (rest + experts), rel=0.05)


def test_glm_fits_sixty_four_gb300s(glm):
    forecast, parameters = glm.on("GB300"), 744e9
    outline, devices = forecast.first, forecast.devices
    ranks = [device for device in devices.values() if "engine" not in device.roles]

    assert forecast.fits
    assert (len(devices), len(ranks), len({slot.place.address for slot in outline.layout.trainer})) == (
        64,
        32,
        8,
    )
    assert [role for device in ranks for role in device.roles] == [f"stage {1 + n // 8}" for n in range(32)]
    assert (outline.step_episodes, outline.running_episodes, outline.shape.context_tokens) == (64, 128, 65536)
    assert forecast.micro_batches.largest.rows == 65536 // (2 * 4)
    # Each expert lies on one rank, and most of the rest on four.
    experts = 75 * 256 * 3 * 2048 * 6144
    held = sum(device.training.gradients for device in ranks) / 4
    assert held == pytest.approx(experts + 4 * (parameters - experts), rel=0.04)
    assert outline.update_bytes == pytest.approx(2 * parameters, rel=0.002)
    assert forecast.storage.scratch_bytes == pytest.approx(12 * parameters / 8, rel=0.07)
    for engine in forecast.engines:  # Every GPU has the whole latent, and the indexer's key in FP8.
        assert engine.memory.weights == pytest.approx(2 * parameters / 8, rel=0.002)
        assert engine.memory.cache == engine.cache_tokens * 78 * ((512 + 64) * 2 + 128 + 4)


def test_what_does_not_fit_is_told_apart(glm, qwen):
    assert failures(glm.on("GB200")) == ["micro-batches"]
    assert failures(glm.on("GB300", "train.recompute_activations=false")) == ["micro-batches"]
    assert failures(glm.on("GB300", host_gib=128)) == ["host"]
    assert failures(glm.on("GB300", server_gpus=4)) == ["weights", "caches"]
    assert failures(qwen.on("H100", "rollout.kv_cache_tokens=4000000")) == ["caches"]
    assert failures(qwen.on("H100", "train.optimizer_state=device"))[0] == "weights"


@pytest.mark.parametrize(("name", "gpu"), [("qwen", "A100-40GB"), ("glm", "GB200")])
def test_on_smaller_gpus_the_advice_fits_and_has_nothing_to_spare(request, name, gpu):
    recipe = request.getfixturevalue(name)
    forecast = recipe.on(gpu)
    advice = advise(recipe.planner, forecast, recipe.load)

    assert not forecast.fits
    assert any(len(each.forecast.devices) > len(forecast.devices) for each in advice)
    assert any("train.freeze_experts=true" in each.arguments for each in advice)
    for arguments, _ in advice:
        assert recipe.on(gpu, *arguments).fits
        assert not recipe.on(gpu, *arguments[:-1]).fits
