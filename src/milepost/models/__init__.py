"""One model for engine and trainer: Milepost's own decoder, or else transformers' modules."""

from milepost.models.architecture import Architecture, Mixture
from milepost.models.decoder import Decoder
from milepost.models.head import (
    NO_ID,
    NOTHING_MORE,
    Distributions,
    TokenScores,
    Wanted,
    likeliest_ids,
    logprobs_of,
    score_tokens,
)
from milepost.models.model import Model
from milepost.models.network import NamedWeights
from milepost.models.pretrained import Pretrained

__all__ = [
    "NOTHING_MORE",
    "NO_ID",
    "Architecture",
    "Decoder",
    "Distributions",
    "Mixture",
    "Model",
    "NamedWeights",
    "Pretrained",
    "TokenScores",
    "Wanted",
    "likeliest_ids",
    "logprobs_of",
    "score_tokens",
]
