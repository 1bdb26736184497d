"""The arithmetic, at the sizes of published models."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from milepost import InputError
from milepost.config import TrainConfig
from milepost.models.families import read_architecture
from milepost.models.general.architecture import describe
from milepost.models.general.blueprint import Blueprint
from milepost.models.latent import read_latent
from milepost.trainers.batching import rounds_of
from milepost.trainers.megatron.layout import check_layout, size_of_stage, stages_of
from tests.trainers.contract import TRACES

GLM = Blueprint(AutoConfig.for_model("glm_moe_dsa", index_topk_freq=4, index_skip_topk_offset=3), False)
MIXTRAL = read_architecture(AutoConfig.for_model("mixtral"))


@pytest.fixture(scope="module")
def glm():
    return read_latent(describe(GLM))


def test_the_stages_hold_all_of_transformers_matrices(glm):
    matrices = sum(weight.numel() for weight in GLM.hollow(torch.float32).parameters() if weight.ndim > 1)
    assert sum(sum(size_of_stage(glm, layers)) for layers in stages_of(glm, 4)) == matrices
    assert round(matrices / 1e9) == 743


def test_each_stage_begins_at_an_indexer(glm):
    assert [len(layers) for layers in stages_of(glm, 4)] == [22, 20, 20, 16]
    for count in range(1, 22):
        stages = stages_of(glm, count)
        assert [layer for layers in stages for layer in layers] == list(range(78))
        assert {GLM.config.indexer_types[layers[0]] for layers in stages} == {"full"}


def test_a_large_head_leaves_the_last_stage_fewer_layers():
    assert [len(layers) for layers in stages_of(MIXTRAL, 2)] == [16, 16]
    assert [len(layers) for layers in stages_of(replace(MIXTRAL, vocab_size=800_000), 2)] == [20, 12]


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"tensor_ranks": 3}, "train.tensor_ranks is 3, which does not divide the model's 8 key heads."),
        ({"tensor_ranks": 2, "sequence_ranks": 3}, "16 query heads and 4 key heads cannot be dealt"),
        ({"expert_ranks": 6}, "train.expert_ranks is 6, which does not divide the model's 8 experts."),
    ],
)
def test_a_layout_that_does_not_divide_is_refused_with_those_that_do(settings, fault):
    with pytest.raises(InputError) as refusal:
        check_layout(MIXTRAL, TrainConfig(ranks=6, **settings))
    assert fault in str(refusal.value)
    assert str(refusal.value).splitlines()[1:] == [
        "With train.ranks = 6, these layouts fit:",
        "  pipeline_ranks 1; tensor_ranks x sequence_ranks 1 x 1, 1 x 2, 2 x 1; expert_ranks 1, 2",
        "  pipeline_ranks 2; tensor_ranks x sequence_ranks 1 x 1; expert_ranks 1",
        "  pipeline_ranks 3; tensor_ranks x sequence_ranks 1 x 1, 1 x 2, 2 x 1; expert_ranks 1, 2",
        "  pipeline_ranks 6; tensor_ranks x sequence_ranks 1 x 1; expert_ranks 1",
    ]


def test_more_stages_than_indexers_are_refused(glm):
    with pytest.raises(InputError, match="has 21 layers with an indexer") as refusal:
        check_layout(glm, TrainConfig(ranks=32, pipeline_ranks=32))
    assert "pipeline_ranks 16;" in str(refusal.value)
    assert "pipeline_ranks 32;" not in str(refusal.value)


def test_a_pipeline_gets_enough_micro_batches_to_keep_its_stages_busy():
    counts = [
        len(rounds_of(TRACES, TrainConfig(ranks=n, pipeline_ranks=n), MIXTRAL, 10**6, 1)) for n in (1, 2, 3)
    ]
    assert counts == [1, 4, 8]
