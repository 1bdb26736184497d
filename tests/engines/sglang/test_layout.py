"""Real servers show that one and two ranks are as expected. These are the cases that need more."""

import asyncio
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from milepost.engines.sglang.layout import Slicing, digests_of, parameters_of
from milepost.engines.sglang.witnesses import TrainerWitness, digests_in
from milepost.models import Pretrained
from milepost.runtime.messages import decode, encode
from milepost.weights import Sender
from milepost.weights.shards import WholeWeights
from tests.support.models import save_model

QKV = [f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkv"]


def sha(*tensors):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def digests(weights, ranks, dtype=torch.float32):
    (parameter,) = parameters_of(weights)
    return digests_of(parameter, [weights[name] for name in parameter.sources], Slicing(ranks, 2, dtype))


def test_neighbouring_ranks_share_a_key_head():
    q, k, v = torch.randn(8, 3), torch.randn(4, 3), torch.randn(4, 3)
    expected = [
        sha(q[2 * rank : 2 * rank + 2], k[at : at + 2], v[at : at + 2])
        for rank, at in enumerate([0, 0, 2, 2])
    ]
    assert digests(dict(zip(reversed(QKV), (v, k, q), strict=True)), ranks=4) == expected


def test_an_output_projection_is_cut_by_columns_and_its_bias_not_at_all():
    weight, bias = torch.randn(3, 4), torch.randn(4)
    assert digests({"mlp.down_proj.weight": weight}, 2) == [sha(weight[:, :2]), sha(weight[:, 2:])]
    assert digests({"mlp.down_proj.bias": bias}, 2) == [sha(bias)] * 2


@pytest.mark.parametrize(("ranks", "rows"), [(1, 128), (4, 32), (3, 64)])
def test_the_vocabulary_is_padded_with_zeros(ranks, rows):
    padded = torch.cat([head := torch.randn(70, 2), torch.zeros(ranks * rows - 70, 2)])
    assert digests({"lm_head.weight": head}, ranks) == list(map(sha, padded.split(rows)))


def test_weights_are_hashed_in_the_servers_dtype():
    norm = torch.randn(5)
    assert digests({"model.norm.weight": norm}, 1, torch.bfloat16) == [sha(norm.bfloat16().view(torch.int16))]


def test_fp8_codes_keep_their_bits_and_their_scales_are_sliced_with_them():
    codes, scales = torch.randn(128, 256).to(torch.float8_e4m3fn), torch.randn(1, 2)
    weights = {"mlp.down_proj.weight": codes, "mlp.down_proj.weight_scale_inv": scales}
    assert digests_in(weights, tuple(parameters_of(weights)), Slicing(2, 2, torch.bfloat16)) == {
        "mlp.down_proj.weight": list(map(sha, codes.view(torch.uint8).chunk(2, 1))),
        "mlp.down_proj.weight_scale_inv": list(map(sha, scales.chunk(2, 1))),
    }


def first_mixture(folder, family, slicing):
    """Its weights and SGLang's digests, by their names within the block."""
    model = Pretrained(str(save_model(folder, family)))
    weights, mixture = dict(model.weights()), model.architecture.mixture
    parameters = parameters_of(weights, mixture)
    assert sorted(name for parameter in parameters for name in parameter.sources) == sorted(weights)
    block = f"model.layers.{mixture.layers[0]}.{mixture.names.router.split('.')[0]}."
    return (
        {name.removeprefix(block): value for name, value in table.items()}
        for table in (weights, digests_in(weights, tuple(parameters), slicing))
    )


def test_experts_are_dealt_in_numerical_order_to_runs_of_ranks_that_slice_them(tmp_path):
    weights, held = first_mixture(tmp_path, "glm4_moe", Slicing(4, 2, torch.float32, expert_ranks=2))
    gates, ups, downs = (
        torch.stack([weights[f"experts.{n}.{part}_proj.weight"] for n in range(12)])
        for part in ("gate", "up", "down")
    )
    places = [(slice(first, first + 6), slice(row, row + 16)) for first in (0, 6) for row in (0, 16)]
    assert held["experts.w13_weight"] == [sha(torch.cat([gates[at], ups[at]], 1)) for at in places]
    assert held["experts.w2_weight"] == [sha(downs[experts, :, rows]) for experts, rows in places]


def test_a_stack_of_experts_is_sliced_within_each_gate_and_each_up(tmp_path):
    weights, held = first_mixture(tmp_path, "granitemoe", Slicing(2, 2, torch.float32))
    halves = weights["input_linear.weight"].view(6, 2, 2, 48, 64)
    assert held["experts.w13_weight"] == [sha(halves[:, :, rank]) for rank in (0, 1)]
    assert held["experts.w2_weight"] == list(map(sha, weights["output_linear.weight"].chunk(2, 2)))
    assert held["gate.weight"] == [sha(weights["router.layer.weight"])] * 2


def test_only_glms_router_is_fp32_at_any_precision(tmp_path):
    slicing = Slicing(1, 2, torch.bfloat16)
    weights, held = first_mixture(tmp_path / "glm", "glm4_moe", slicing)
    for name in ("gate.weight", "gate.e_score_correction_bias"):
        assert held[name] == [sha(weights[name])]
    weights, held = first_mixture(tmp_path / "mixtral", "mixtral", slicing)
    assert held["gate.weight"] == [sha(weights["gate.weight"].bfloat16().view(torch.int16))]


def test_a_trainers_ranks_share_the_hashing_and_answer_each_question_once():
    weights = {name: torch.randn(4, 2) for name in [*QKV, *(f"model.{n}.norm.weight" for n in range(4))]}
    parameters, slicing = tuple(parameters_of(weights)), Slicing(2, 2, torch.float32)
    together, calls = threading.Barrier(3, timeout=30), []

    class Collective(WholeWeights):
        def gather(self, names):
            together.wait()
            return super().gather(names)

    class Ranks:
        places = range(3)

        async def on_ranks(self, work, *arguments):
            calls.append(sent := decode(bytearray(encode(arguments))))
            with ThreadPoolExecutor(3) as pool:
                return list(pool.map(lambda n: work(Sender(Collective(weights.items()), n), *sent), range(3)))

    async def ask():
        witness, ranks = TrainerWitness(), Ranks()
        return [await witness.digests(version, ranks, parameters, slicing) for version in (1, 1, 2)]

    assert asyncio.run(ask()) == [digests_in(weights, parameters, slicing)] * 3
    assert len(calls) == 2
