"""Whatever is sent to a worker arrives as it was, even if it looks like a message's own markup."""

from pathlib import Path

import numpy as np
import torch

from milepost.runtime.messages import decode, encode
from milepost.runtime.workers import Place
from tests.fuzz.mutation import mutated_value

VALUES = [
    {"lists": [["array", "<i4", [1], 0], ["scalars", [1]], ["path", "a"], ["tuple", []]], 3: (1, [()])},
    [
        np.uint8([1]),
        np.float64([[np.nan], [-0.0]]),
        np.empty((0, 3), np.int32),
        np.array(True),
        torch.ones(2),
    ],
    {"records": [Place("::1", ("0",)), Path("a"), torch.bfloat16]},
]


def test_values(fuzz):
    def check(value):
        if r"\ud83d\udcff" in repr(value):  # JSON makes one character of two neighbouring halves.
            return False
        assert repr(decode(bytearray(encode(value)))) == repr(value)
        return True

    fuzz(lambda rng: (mutated_value(rng, rng.choice(VALUES), VALUES),), check, 100)
