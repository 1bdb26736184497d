"""Whether a server uses all of an adapter. SGLang has no checksums of one, and skips what it cannot place.

A run's own adapter changes nothing at first, so the trial uses probes: adapters with large random factors.
"""

import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from milepost.engines.protocol import Engine, Request, Sampling
from milepost.engines.sglang.lora.layout import AdapterLayout, layer_of
from milepost.models import Architecture
from milepost.models.lora.layers import UP
from milepost.trace import Floats

LoadProbe = Callable[[Sequence[str]], Awaitable[None]]
"""Gives the engine the `probe_factors` of these matrices."""
_TOKENS = 32
_GAIN = 4.0
"""The size of what a probe adds to a product, over that of the product's input."""
_MARGIN = 3.0
"""How many times larger than another a distance must be, to be more than rounding."""
_LEAST_EFFECT = 1e-5


def probe_factors(layout: AdapterLayout, matrices: Sequence[str]) -> dict[str, Tensor]:
    """An adapter that upsets these matrices alone. Given none, it has the run's form and changes nothing."""
    generator, adapter = torch.Generator().manual_seed(0), layout.adapter
    gain = _GAIN * adapter.rank / adapter.alpha if matrices else 0.0
    return {
        name: torch.randn(shape, generator=generator) * shape[1] ** -0.5 * (gain if name.endswith(UP) else 1)
        for matrix in matrices or layout.trained
        for name, shape in layout.factor_shapes(matrix).items()
    }


async def fault_in_adapting(
    engine: Engine, load: LoadProbe, layout: AdapterLayout, shape: Architecture
) -> str | None:
    """It continues a sentence about the server."""
    count = min(_TOKENS, shape.context_tokens)
    tokens = np.random.default_rng(0).integers(shape.vocab_size, size=count, dtype=np.int32)

    async def scores_under(matrices: Sequence[str]) -> Floats:
        await load(matrices)
        return await engine.score(tokens, 1)

    plain = await scores_under(())
    noise = _distance(await scores_under(()), plain)
    for part, matrices in _parts(layout).items():
        if _distance(await scores_under(matrices), plain) <= max(_MARGIN * noise, _LEAST_EFFECT):
            return (
                f"ignores an adapter on {part}: a large one changed no score. "
                'Leave that out of lora.targets, or set rollout.backend to "native".'
            )
    if await _draws_from_the_base(engine, load, layout.trained[-1], count):
        return (
            "uses an adapter for a prompt, but not for the tokens that it draws. "
            'Start it with another --lora-backend, or set rollout.backend to "native".'
        )
    return None


async def _draws_from_the_base(engine: Engine, load: LoadProbe, last_matrix: str, count: int) -> bool:
    """Decoding has kernels of its own. A probe on the last matrix leaves the prompt's cache much as it is."""
    prompt = np.zeros(1, np.int32)
    await load([last_matrix])
    reply = await engine.generate(Request("trial", prompt, 0, Sampling(count - 1)))
    tokens = np.append(prompt, reply.tokens)
    adapted = await engine.score(tokens, 1)
    await load(())
    plain = await engine.score(tokens, 1)
    # The first token comes of the prefill.
    to_adapted, to_plain = (_distance(reply.sampled.logprobs[1:], each[1:]) for each in (adapted, plain))
    return to_adapted > max(_MARGIN * to_plain, _LEAST_EFFECT)


def _parts(layout: AdapterLayout) -> dict[str, list[str]]:
    """Each kind of matrix, and each layer. One probe for every matrix would take minutes on a large model."""
    kinds, layers = defaultdict(list), defaultdict(list)
    for matrix in layout.trained:
        kinds[re.sub(r"\.\d+\.", ".*.", matrix)].append(matrix)
        layers[f"layer {layer_of(matrix)}"].append(matrix)
    return kinds | layers


def _distance(ones: Floats, others: Floats) -> float:
    return float(np.abs(ones - others).sum()) / max(len(ones), 1)
