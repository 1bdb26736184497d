"""How a checkpoint knows the model that its run started from, wherever that now lies."""

import hashlib
from collections.abc import Mapping

import torch

from milepost.models import Pretrained
from milepost.observe.text import json_line
from milepost.weights.checksum import fp32_checksums


def model_fingerprint(model: Pretrained, checksums: Mapping[str, int]) -> str:
    """Takes the `fp32_checksums` of its weights, which ranks may have shared between them."""
    sums = {**checksums, **fp32_checksums(model.tower_weights.items(), torch.device("cpu"))}
    lines = map(json_line, [dict(sorted(sums.items())), *model.processor_files])
    return hashlib.blake2b(b"".join(lines), digest_size=16).hexdigest()
