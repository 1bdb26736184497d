"""Several adapters in one engine, against an engine for each."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from milepost.config import LoraConfig, RolloutConfig
from milepost.engines.native import NativeEngine
from tests.engines.test_native_engine import drawn
from tests.support.models import generate, load_decoder, make_engine, random_tokens, request, save_model


@pytest.mark.parametrize("family", ["qwen3", "glm4_moe"])
def test_a_mixed_batch_gives_each_adapter_the_bits_that_it_has_alone(tmp_path, device, dtype, family):
    base = load_decoder(save_model(tmp_path, family), device, dtype, dtype, LoraConfig(rank=4))
    engine = NativeEngine(base.copy(), RolloutConfig(max_running_requests=32), str, adapters=3)
    rng, models = np.random.default_rng(0), [base.copy() for _ in range(3)]
    prompts = [random_tokens(rng, length) for length in (1, 40, 33)]
    own = [request(prompts[n % 3], n, int(rng.integers(2, 12))) for n in range(6)]
    mixed = [replace(each, id=f"{n} {each.id}", adapter=n) for each in own for n in range(3)]
    for version, changed in enumerate([(0, 2), (1,)], start=1):
        for number in changed:
            for weight in (weights := models[number].published_weights()).values():
                weight.copy_(torch.from_numpy(rng.normal(0, 0.1, weight.shape)))
            asyncio.run(engine.update_weights(version, weights.items(), number))
        replies = generate(engine, mixed)
        alone = [drawn(generate(make_engine(model), own)) for model in models]
        assert [drawn(replies[number::3]) for number in range(3)] == alone
        assert alone[0] != alone[1] != alone[2]
    assert [reply.sampled.versions[0] for reply in replies[:3]] == [1, 2, 1]
    assert [reply.usage.cached_tokens for reply in replies[3:6]] == [32, 0, 32]
