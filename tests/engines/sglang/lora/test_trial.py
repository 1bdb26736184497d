"""The trial, on native engines with each fault injected. Real servers pass it in every other test."""

import asyncio
import dataclasses

import numpy as np
import pytest
import torch

from milepost.config import LoraConfig
from milepost.engines.sglang.lora.trial import fault_in_adapting, probe_factors
from milepost.models.network import copy_weights
from tests.support.models import load_decoder, make_engine
from tests.support.sglang_adapters import ALPHA, RANK, adapter_terms


class Faulty:
    def __init__(self, folder, skips=None, draws_from_the_base=False, noise=0.0):
        self.terms, self._skips, self._noise = adapter_terms(folder), skips, noise
        self._model = load_decoder(folder, frozen_as=torch.float32, lora=LoraConfig(rank=RANK, alpha=ALPHA))
        self._base = make_engine(self._model) if draws_from_the_base else None
        self._rng = np.random.default_rng(0)

    @torch.no_grad()
    def _hold(self, factors):
        held = self._model.published_weights()
        kept = {
            name: factor for name, factor in factors.items() if not self._skips or self._skips not in name
        }
        copy_weights(((name, kept.get(name, 0 * factor)) for name, factor in held.items()), held)

    async def load(self, matrices):
        self._hold(probe_factors(self.terms.lora, matrices))
        self._engine = make_engine(self._model)

    async def score(self, tokens, first):
        return self._rounded(await self._engine.score(tokens, first))

    async def generate(self, request):
        reply = await (self._base or self._engine).generate(request)
        sampled = dataclasses.replace(reply.sampled, logprobs=self._rounded(reply.sampled.logprobs))
        return dataclasses.replace(reply, sampled=sampled)

    def _rounded(self, logprobs):
        return logprobs + self._rng.normal(0, self._noise, len(logprobs)).astype(np.float32)


def fault_in(engine):
    return asyncio.run(fault_in_adapting(engine, engine.load, engine.terms.lora, engine.terms.shape))


@pytest.mark.parametrize("noise", [0.0, 0.02], ids=["repeatable", "noisy"])
class TestTrial:
    def test_a_sound_engine_passes(self, tiny, noise):
        assert fault_in(Faulty(tiny, noise=noise)) is None

    @pytest.mark.parametrize(
        ("skips", "part"),
        [("lora", "model.layers.*.self_attn.q_proj"), ("up_proj", "*.mlp.up_proj"), ("layers.1.", "layer 1")],
    )
    def test_a_skipped_part_is_named(self, tiny, noise, skips, part):
        assert f"{part}: a large one changed no score" in fault_in(Faulty(tiny, skips, noise=noise))

    def test_an_engine_that_draws_from_the_base_is_found(self, tiny, noise):
        assert "not for the tokens that it draws" in fault_in(Faulty(tiny, None, True, noise))
